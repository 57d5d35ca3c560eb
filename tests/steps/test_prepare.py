import hashlib
import io
import os
import shutil
import tarfile
import unicodedata

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from batch_loading import stored_files
from helpers import DALI, encoded, manifest, needs_dali, prepared, texture, tiny_task, write_shapes
from kfvision.data.prepared import ingest
from kfvision.data.source.splits import SplitRule
from kfvision.errors import InputError, Stopped


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture
def prepare(tmp_path):
    return lambda data, *overrides, workspace="ws", **more: prepared(
        tiny_task(*overrides), data, tmp_path / workspace, **more
    )


def sides(dataset):
    return {row["key"]: row["split"] for row in manifest(dataset)}


@pytest.mark.parametrize("decoder", ["pillow", DALI])
@pytest.mark.parametrize("encoding", ["raw", "compressed"])
def test_plain_tar_finds_each_shrunk_file_under_its_hash(tmp_path, prepare, decoder, encoding):
    for number in range(12):
        (tmp_path / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        texture(number, 320, 240).save(tmp_path / f"data/{number % 2}/{number}.png")
    overrides = "data.size=120", "data.test_share=0.4", f"data.decoder={decoder}", f"data.encoding={encoding}"
    dataset, _ = prepare(tmp_path / "data", *overrides)
    (shard,) = (tmp_path / "ws/shards" / dataset.form.id).glob("*.tar")
    with tarfile.open(shard) as tar:
        members = {member.name.partition(".")[0]: tar.extractfile(member).read() for member in tar}
    assert len(members) == 12
    for path in (tmp_path / "data").glob("*/*"):
        stored = Image.open(io.BytesIO(members[hashlib.sha256(path.read_bytes()).hexdigest()]))
        expected = Image.open(path).resize((160, 120), Image.Resampling.BILINEAR)
        reference = expected if encoding == "raw" else Image.open(io.BytesIO(encoded(expected, "JPEG", quality=90)))
        ours, allowed = (np.abs(np.asarray(image, int) - np.asarray(expected)).mean() for image in (stored, reference))
        assert ours < allowed + 0.5
    for original in dataset.test_originals():
        assert original.content == (tmp_path / "data" / original.path).read_bytes()


@needs_dali
def test_dalis_webdataset_reader_opens_a_shard(data, prepare, tmp_path):
    from nvidia.dali import Pipeline, fn

    dataset, _ = prepare(data)
    shards = [str(path) for path in (tmp_path / "ws/shards" / dataset.form.id).glob("*.tar")]
    with Pipeline(120, 1, device_id=None) as pipeline:
        files = fn.readers.webdataset(paths=shards, ext=["png"], missing_component_behavior="error")
        pipeline.set_outputs(fn.decoders.image(files))
    assert sorted(shape[:2] for shape in pipeline.run()[0].shape()) == sorted(
        (row["height"], row["width"]) for row in manifest(dataset)
    )


def test_only_what_changed_is_decoded_and_no_sample_changes_sides(data, prepare, monkeypatch):
    first, summary = prepare(data)
    assert summary["processed"] == 120 and summary["class_counts"] == {"blue": 40, "green": 40, "red": 40}
    with monkeypatch.context() as patch:
        patch.setattr(ingest, "read_file", None)
        assert prepare(data)[1] == summary | {"processed": 0}

    (data / "red/0.png").rename(data / "red/renamed.png")
    assert prepare(data)[1] == summary | {"processed": 0}

    (data / "red/1.png").rename(data / "blue/relabelled.png")
    relabelled = prepare(data)[1]
    assert relabelled["processed"] == 0 and relabelled["id"] != first.id and relabelled["class_counts"]["blue"] == 41

    write_shapes(data, 5, first_seed=100)
    (data / "green/2.png").unlink()
    grown, summary = prepare(data)
    assert summary["processed"] == 15 and sum(summary["splits"].values()) == 134
    assert len(sides(first).items() & sides(grown).items()) == 119
    assert prepare(data, workspace="fresh")[0].id == grown.id


def test_an_edit_that_keeps_size_and_mtime_is_seen(data, prepare):
    before, path = prepare(data)[0], data / "red/0.png"
    info = path.stat()
    path.write_bytes(encoded(texture(999, 48, 48), compress_level=0))
    os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))
    after, summary = prepare(data)
    assert path.stat().st_size == info.st_size and summary["processed"] == 1 and after.id != before.id


def test_parts_give_the_dataset_of_one_part(data, prepare, tmp_path):
    whole, in_parts = prepare(data)[1], prepare(data, workspace="parts", max_parts=3)[1]
    assert whole == in_parts and len(list(tmp_path.glob("parts/snapshots/*/part-*.json"))) == 3


@pytest.mark.parametrize("interrupt", [Stopped, KeyboardInterrupt])
def test_a_stopped_prepare_keeps_what_it_decoded(data, prepare, monkeypatch, interrupt):
    def stop(*_):
        raise interrupt

    with monkeypatch.context() as patch, pytest.raises(interrupt):
        patch.setattr(ingest, "_CHUNK_FILES", 50)
        patch.setattr("kfvision.progress.Bar.advance", stop)
        prepare(data)
    assert prepare(data)[1]["processed"] == 70


def test_bad_files_are_quarantined_up_to_the_limit(data, prepare):
    jpeg = encoded(texture(0), "JPEG")
    bad = {"red/cut.jpg": jpeg[:900], "red/empty.jpg": b"", "blue/page.jpg": b"<html>", "blue/phone.HEIC": b"x" * 50}
    for path, content in bad.items():
        (data / path).write_bytes(content)
    (data / "green/gone.png").symlink_to("nowhere")
    summary = prepare(data)[1]
    reasons = {file["path"]: file["reason"] for file in summary["quarantined"]}
    assert reasons.keys() == {*bad, "green/gone.png"} and sum(summary["splits"].values()) == 120
    assert "truncated" in reasons["red/cut.jpg"] and "No such file" in reasons["green/gone.png"]
    assert prepare(data)[1] == summary | {"processed": 0}
    prepare(data, "data.max_bad=0.04")
    with pytest.raises(InputError, match=r"5 of the 125 files .* data.max_bad is 0.039(?s:.*)red/cut.jpg"):
        prepare(data, "data.max_bad=0.039")
    assert all((data / path).read_bytes() == content for path, content in bad.items())


def test_clutter_is_neither_a_sample_nor_a_class(data, prepare):
    clean = prepare(data)[0]
    for path in (".ipynb_checkpoints/a.png", "__MACOSX/red/a.png", "red/._0.png", "red/.DS_Store", "stray.png"):
        (data / path).parent.mkdir(parents=True, exist_ok=True)
        (data / path).write_bytes(encoded(texture(7)))
    (data / "red/notes.txt").write_text("BMW photos")
    (data / "red/loop").symlink_to(data)
    (data / "red/1.png").rename(data / "red/no suffix")
    (data / "blue/deeper").mkdir()
    (data / "blue/1.png").rename(data / "blue/deeper" / os.fsdecode(b"caf\xe9.JPEG"))
    for _ in range(2):  # the second time, the workspace lies among the class folders
        dataset, summary = prepare(data, workspace="data/results")
        assert dataset.id == clean.id and summary["ignored"] == 6


def test_class_names_are_matched_in_nfc(data, prepare):
    (data / "red").rename(data / unicodedata.normalize("NFD", "rosé"))
    assert prepare(data)[0].classes == ["blue", "green", "ros\xe9"]


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["train", "val", "test"], {"train": {"train"}, "val": {"val"}, "test": {"test"}}),
        (["Training", "Validation"], {"Training": {"train", "val"}, "Validation": {"test"}}),
        (["seg_train", "seg_test"], {"seg_train": {"train", "val"}, "seg_test": {"test"}}),
        (["train_dir", "x-ray-test"], {"train_dir": {"train", "val"}, "x-ray-test": {"test"}}),
        (["TrainImages", "eval", "holdout"], {"TrainImages": {"train"}, "eval": {"val"}, "holdout": {"test"}}),
        (["train"], {"train": {"train", "val", "test"}}),
    ],
)
def test_given_splits_are_kept_and_missing_ones_carved(tmp_path, prepare, folders, expected):
    for number, folder in enumerate(folders):
        write_shapes(tmp_path / "data" / folder, 15, first_seed=100 * number)
    rows = manifest(prepare(tmp_path / "data")[0])
    assert {top: {row["split"] for row in rows if row["path"].split("/")[0] == top} for top in folders} == expected


@pytest.mark.parametrize(
    ("folders", "classes", "test_folders"),
    [
        ("seg_train/seg_train/{} seg_test/seg_test/{} seg_pred/seg_pred", "ab", "seg_test/"),
        ("{}/train {}/test", "ab", "/test/"),
        ("train/{} test/{} unlabelled", "ab", "test/"),
        ("bullet_train/{} freight_train/{} car/{}", ["bullet_train", "car", "freight_train"], None),
    ],
)
def test_layouts_as_they_are_downloaded(tmp_path, prepare, folders, classes, test_folders):
    paths = [f"{folder.format(name)}/{name}{n}.png" for folder in folders.split() for name in "ab" for n in range(9)]
    for number, path in enumerate(paths):
        (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        texture(number, 24, 24).save(tmp_path / "data" / path)
    dataset, _ = prepare(tmp_path / "data")
    assert dataset.classes == list(classes)
    if test_folders:
        assert all((row["split"] == "test") == (test_folders in row["path"]) for row in manifest(dataset))


def test_a_folder_without_images_is_named(data, prepare, capsys):
    (data / "empty").mkdir()
    (data / "raw").mkdir()
    (data / "raw/1.CR3").write_bytes(b"camera")
    prepare(data)
    assert "Ignored folders that hold no image: empty, raw." in capsys.readouterr().err


def test_train_may_be_a_class(data, prepare):
    (data / "red").rename(data / "train")
    assert prepare(data)[0].classes == ["blue", "green", "train"]


def test_copies_are_one_sample_and_never_leak(tmp_path, prepare):
    data = tmp_path / "data"
    write_shapes(data / "train", 10)
    write_shapes(data / "test", 3, first_seed=50)
    write_shapes(data / "val", 3, first_seed=60)
    shutil.copy(data / "test/red/50.png", data / "train/red/leak.png")
    shutil.copy(data / "train/red/1.png", data / "train/red/twin.png")
    shutil.copy(data / "train/red/2.png", data / "train/blue/disputed.png")
    summary = prepare(data)[1]
    assert summary["leaks"] == [{"path": "train/red/leak.png", "same_as": "test/red/50.png"}]
    assert summary["duplicates"] == [{"path": "train/red/twin.png", "same_as": "train/red/1.png"}]
    assert summary["conflicts"] == [{"paths": ["train/blue/disputed.png", "train/red/2.png"]}]
    assert summary["splits"] == {"train": 29, "val": 9, "test": 9}

    (data / "train/green/0.png").rename(data / "test/green/0.png")
    dataset, summary = prepare(data)
    assert summary["processed"] == 0 and len(list(dataset.test_originals())) == 10


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["112.png"], "no class folder"),
        (["train/1.png", "test/2.png"], "no class folder"),
        (["all/2023/1.png", "all/2024/2.png"], "If the class folders lie in 'all'"),
        (["test/cat/1.png", "test/dog/2.png"], "none to train on"),
        (["train/steam/1.png", "car/2.png"], "'train' looks like a split and 'car' like a class"),
        (
            [f"{folder}/{n}.png" for folder in ("train/a", "train/b", "test/0", "test/1") for n in range(9)],
            "none of those",
        ),
        (["cat/1.txt"], "no image"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, prepare, paths, expected):
    for number, path in enumerate(paths):
        (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / path).write_bytes(b"text" if path.endswith("txt") else encoded(texture(number)))
    with pytest.raises(InputError, match=expected):
        prepare(tmp_path / "data")


def test_a_damaged_shard_is_named_and_its_remedy_works(data, prepare, tmp_path):
    dataset = prepare(data)[0]
    (row,) = dataset.split("train").rows([0])
    shard = tmp_path / "ws/shards" / dataset.form.id / row.position.shard
    content = bytearray(shard.read_bytes())
    content[row.position.offset + 100] ^= 1
    shard.write_bytes(content)
    with pytest.raises(InputError, match=shard.name):
        stored_files(dataset.split("train"), [row])

    shard.unlink()
    (data / "red/0.png").rename(data / "red/z.png")  # the new shard has another order, and so another name
    split = prepare(data)[0].split("train")
    assert Image.open(io.BytesIO(stored_files(split, split.rows([0]))[0])).height == 32


def test_a_later_format_is_refused_by_name(data, prepare):
    dataset = prepare(data)[0]
    record = dataset.store.local_path("dataset.json")
    record.write_text(record.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(InputError, match=r"dataset\.json has dataset format 2.*Upgrade"):
        prepare(data)


def test_carved_splits_have_their_shares():
    rule = SplitRule(frozenset(), val_share=0.1, test_share=0.2)
    splits = [rule.split_of(hashlib.sha256(b"%d" % number).digest(), None) for number in range(20_000)]
    assert (splits.count("val"), splits.count("test")) == pytest.approx((2000, 4000), abs=200)


@settings(derandomize=True, database=None)
@given(st.binary(min_size=32, max_size=32), st.floats(0, 0.49), st.floats(0, 0.49))
def test_the_val_share_never_moves_a_test_sample(key, one_share, another):
    is_test = [SplitRule(frozenset(), share, 0.3).split_of(key, None) == "test" for share in (one_share, another)]
    assert is_test[0] == is_test[1]


def test_a_workspace_from_before_orientations_and_frames_opens_and_decodes_nothing(shapes, tmp_path):
    dataset, _ = prepared(tiny_task(), shapes, tmp_path)
    expected = dataset.split("train").rows([0, 1])
    for path in [*tmp_path.glob("shards/*/*.parquet"), *tmp_path.glob("datasets/*/manifest.parquet")]:
        table = pq.read_table(path)
        table = table.drop_columns([name for name in ("orientation", "frames") if name in table.column_names])
        stamp = {key: value.replace(b"2", b"1") for key, value in table.schema.metadata.items()}
        pq.write_table(table.replace_schema_metadata(stamp), path)
    again, summary = prepared(tiny_task(), shapes, tmp_path)
    assert (again.id, summary["processed"], again.split("train").rows([0, 1])) == (dataset.id, 0, expected)
    assert len(again.first_test_originals(2)) == 2
