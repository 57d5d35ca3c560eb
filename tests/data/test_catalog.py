"""A night's reads do not grow with the nights before it, and the catalog that sees to that hides nothing."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from batch_loading import stored_files
from file_damage import cut, flip
from helpers import manifest, prepared, read_files, tiny_task
from kfvision.data.duplicates.pictures import stored_pictures
from kfvision.data.prepared import ingest, shards
from kfvision.data.prepared.shards import CATALOG
from kfvision.data.source.index import SourceIndex
from kfvision.errors import InputError
from kfvision.gate.retraining import remember_dataset, weigh_changes
from kfvision.gc.collect import collect
from kfvision.steps.commit import commit
from kfvision.steps.prepare import prepare
from kfvision.steps.snapshot import snapshot
from kfvision.storage import Entry
from kfvision.storage.folder import FolderStore
from kfvision.storage.sync import sync
from kfvision.workspace import Workspace
from simulated_nights import Nights

ROLLING, GROWING = Nights(40, 10, keeps_all=False), Nights(40, 10, keeps_all=True)


@pytest.fixture(autouse=True)
def short_history(monkeypatch):
    """So that a dozen nights are as a thousand."""
    monkeypatch.setattr(shards, "_ALWAYS_LISTED", 4)


@pytest.fixture
def touched(monkeypatch):
    """The paths that are read or listed."""
    paths, read, walk = [], FolderStore.read, FolderStore.walk

    def counted_walk(store, *given):
        for entry in walk(store, *given):
            paths.append(store.uri_of(entry.key))
            yield entry

    monkeypatch.setattr(FolderStore, "read", lambda store, key: paths.append(store.uri_of(key)) or read(store, key))
    monkeypatch.setattr(FolderStore, "walk", counted_walk)
    return paths


def after(count, folder, nights=ROLLING):
    """The data, the workspace and the last night's dataset."""
    data, workspace = folder / "data", folder / "ws"
    nights.simulate(data, workspace, count - 1)
    return data, workspace, nights.live(data, workspace, count - 1)[0]


@pytest.fixture(scope="module")
def twelve_nights(tmp_path_factory):
    return after(12, tmp_path_factory.mktemp("nights"))[1].parent


@pytest.fixture
def old(twelve_nights, tmp_path):
    shutil.copytree(twelve_nights, tmp_path, dirs_exist_ok=True)
    return tmp_path / "data", tmp_path / "ws", prepared(tiny_task(), tmp_path / "data", tmp_path / "ws")[0]


def samples(dataset):
    splits = dataset.splits("train", "val", "test")
    return [stored_files(split) for split in splits], list(dataset.test_originals())


def first_shard(dataset):
    row = manifest(dataset)[0]
    return dataset.workspace.shards(dataset.form.id).local_path(row["shard"]), row["offset"]


def test_simulated_nights_leave_what_real_ones_do(tmp_path):
    def left_in(workspace):
        files = read_files(workspace)
        shards = {key: content for key, content in files.items() if key.startswith("shards/") and CATALOG not in key}
        others = (Path(key) for key in files.keys() - shards.keys() if not key.startswith("sources/"))
        return shards, Counter((path.parts[0], path.name) for path in others)

    for night in range(6):
        real = ROLLING.live(tmp_path / "data", tmp_path / "ws", night)[0]
    data, workspace, simulated = after(6, tmp_path / "simulated")
    assert read_files(data) == read_files(tmp_path / "data") and manifest(simulated) == manifest(real)
    assert left_in(workspace) == left_in(tmp_path / "ws")


def test_a_night_reads_and_lists_as_much_after_forty_nights_as_after_twelve(tmp_path, touched):
    def counted(work):
        touched.clear()
        work()
        # A source's index is rewritten every few nights, and has a test of its own.
        return Counter(Path(path).relative_to(tmp_path).parts[1:3] for path in touched if "/sources/" not in path)

    def costs(count):
        data, workspace, dataset = after(count, tmp_path / str(count))
        remember_dataset(recipe := tiny_task("retrain.min_changed=50").recipe, dataset)
        keys = [row["key"] for row in manifest(dataset)]
        return [
            counted(lambda: prepared(tiny_task(), data, workspace)),
            counted(lambda: weigh_changes(recipe, ROLLING.live(data, workspace, count)[0])["skipped"]),
            counted(lambda: stored_pictures(dataset.workspace, keys, dataset.form.id)),
        ]

    assert costs(40) == costs(12)


def test_so_it_does_in_a_bucket(tmp_path, s3_root, proxy):
    def requests(count):
        ROLLING.simulate(tmp_path / f"{count}/data", tmp_path / f"{count}/ws", count - 1)
        sync(str(tmp_path / str(count)), f"{s3_root}/{count}", exclude=["gc.lock"])
        data, workspace, found = f"{s3_root}/{count}/data", f"{s3_root}/{count}/ws", []
        ROLLING.live(data, workspace, count - 1)
        for has_new in (False, True):
            if has_new:
                ROLLING.change(data, count)
            proxy.requests.clear()
            prepared(tiny_task(), data, workspace)
            found.append(Counter(request.method for request in proxy.requests))
            assert not [one for one in proxy.requests if "list-type" in one.path and "shards" in one.path]
        return found

    assert requests(30) == requests(12)


def test_the_index_of_a_source_stays_in_a_few_pieces(tmp_path):
    for night in range(9):
        GROWING.live(tmp_path / "data", tmp_path / "ws", night)
        assert len(list(tmp_path.glob("ws/sources/*/*.parquet"))) <= 5


def test_a_sources_index_is_read_whole_while_another_run_rewrites_it(tmp_path, monkeypatch):
    index, entries = SourceIndex(Workspace.create(str(tmp_path)), "data"), [Entry(str(n), 1, "") for n in range(6)]
    for entry in entries:
        index.add([(entry, bytes(32))])
    read = FolderStore.read

    def after_a_rewrite(store, key):
        monkeypatch.setattr(FolderStore, "read", read)
        index.keys_of(entries, lambda _: None)
        return read(store, key)

    monkeypatch.setattr(FolderStore, "read", after_a_rewrite)
    assert sorted(index.keys_of(entries, lambda _: None)) == entries


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
def test_without_a_sound_catalog_no_source_file_is_read(old, damage, monkeypatch):
    data, workspace, dataset = old
    expected, paths = manifest(dataset), list(workspace.glob(f"shards/*/{CATALOG}"))
    for path in paths:
        damage(path)
    monkeypatch.setattr(ingest, "read_file", None)
    assert manifest(prepared(tiny_task(), data, workspace)[0]) == expected
    assert len(paths) == 2 and all(len(shards._read_catalog(FolderStore(path.parent))) for path in paths)


@pytest.mark.parametrize("with_its_index", [False, True])
def test_a_damaged_sample_is_stored_anew(old, with_its_index, monkeypatch):
    data, workspace, dataset = old
    expected, (shard, offset) = samples(dataset), first_shard(dataset)
    flip(shard, offset + 9)
    if with_its_index:
        monkeypatch.setattr(shards, "_stamp", lambda index, _: index.key)  # a disk's decay changes no signature
        (shard.parent / CATALOG).unlink()
        prepared(tiny_task(), data, workspace)
        flip(shard.with_suffix(".parquet"))
    with pytest.raises(InputError, match="Run again"):
        samples(dataset)
    again, summary = prepared(tiny_task(), data, workspace)
    assert samples(again) == expected and summary["processed"] == (10 if with_its_index else 1)
    assert {path.suffix for path in shard.parent.iterdir()} == {".tar", ".parquet", ".catalog"}


@pytest.mark.parametrize("as_in_a_bucket", [False, True])
def test_a_deleted_shard_is_stored_anew(old, as_in_a_bucket, monkeypatch):
    data, workspace, dataset = old
    expected = samples(dataset)
    first_shard(dataset)[0].unlink()
    if as_in_a_bucket:
        monkeypatch.setattr(shards.Catalog, "_lacks_a_shard", lambda *_: False)
        with pytest.raises(InputError, match="Run again"):
            samples(prepared(tiny_task(), data, workspace)[0])
    assert samples(prepared(tiny_task(), data, workspace)[0]) == expected


def test_what_gc_has_deleted_is_not_built_on_and_the_catalog_goes_last(old, monkeypatch):
    data, workspace, dataset = old
    monkeypatch.setattr(shards.Catalog, "_lacks_a_shard", lambda *_: False)  # as in a bucket
    prepared(tiny_task(), data, workspace, ends=False)  # which keeps today's dataset
    assert "shards" in collect(str(workspace), 0).freed
    shutil.rmtree(data)
    first, summary = ROLLING.live(data, workspace, 0)
    assert summary["processed"] == 40 and samples(first) and samples(dataset)
    shutil.rmtree(workspace / "snapshots")
    collect(str(workspace), 0)
    assert not read_files(workspace / "shards") and not read_files(workspace / "sources")


def test_a_run_whose_shards_another_has_left_out_of_the_catalog_loses_nothing(old):
    data, workspace, _ = old
    ROLLING.change(data, 12)
    listed = snapshot(tiny_task(), str(data), str(workspace), for_training=False)
    before = {path: path.read_bytes() for path in workspace.glob(f"shards/*/{CATALOG}")}
    prepare(*listed.parts)
    for path, content in before.items():
        path.write_bytes(content)
    assert commit(listed.uri).summary["dataset"]["id"] == prepared(tiny_task(), data, data.with_name("fresh"))[0].id
