"""gc takes no file of a user's and nothing that a model needs, whatever the names, the damage or the registry."""

import io
import json
import os
import random
import shlex
import shutil
import tarfile
import threading
import time
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save
from typer.testing import CliRunner

from batch_loading import stored_files
from file_damage import flip
from helpers import SMALL_NET, prepared, read_files, tiny_task, train_here, write_files, write_shapes
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import KfvisionError
from kfvision.gc.collect import collect
from kfvision.registry.client import connect
from kfvision.registry.database import empty_database
from kfvision.steps.evaluate import evaluate
from kfvision.steps.gate import gate
from kfvision.steps.register import register
from kfvision.storage import open_store
from kfvision.storage.folder import FolderStore
from kfvision.storage.sync import sync
from kfvision.workspace import Workspace
from kfvision_pipelines.cli.main import app
from stored_workspace import STORED

pytestmark = pytest.mark.slow

DATABASE = "mlflow/mlflow.db"
FAILED_RUN = b"Pipeline \x1b[95m'kfvision'\x1b[0m finished with status \x1b[91mFAILURE\x1b[0m. Inner task failed: x."


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A workspace with a registered training, a finished one, a stopped one, and an archive that was only prepared."""
    home = tmp_path_factory.mktemp("history")
    workspace, found = home / "ws", {}

    def trained(name, first_seed, *overrides, stop_after=None):
        task = tiny_task(SMALL_NET, "train.max_steps=2", "gate.policy=always", *overrides)
        dataset = prepared(task, write_shapes(home / name, 10, first_seed), workspace)[0]
        folder = train_here(task, dataset, stop_after).folder
        found[name] = SimpleNamespace(id=folder.store.name, dataset=dataset.id)
        return task.recipe, folder.bundle.uri, dataset.store.uri

    recipe, bundle, dataset = trained("registered", 0)
    verdict = gate(recipe, bundle, dataset, evaluate(bundle, dataset).uri)
    older_database = (workspace / DATABASE).read_bytes()
    register(verdict.uri)
    for code in list(workspace.glob("mlflow/artifacts/**/model/code")):  # hundreds of files, which only slow each copy
        shutil.rmtree(code)
    trained("finished", 100, "log.tensorboard=true")
    trained("stopped", 200, f"model.pretrained={bundle}", stop_after=1)
    archive = shutil.make_archive(home / "photos", "gztar", write_shapes(home / "photos", 10, 300))
    found["prepared"] = SimpleNamespace(dataset=prepared(tiny_task(), archive, workspace)[0].id)
    write_files(workspace, {"logs/20260101T000000-7.log": FAILED_RUN})
    age(workspace)
    return SimpleNamespace(workspace=workspace, older_database=older_database, **found)


@pytest.fixture
def workspace(history, tmp_path):
    return shutil.copytree(history.workspace, tmp_path / "ws")


@pytest.fixture(scope="module")
def garbage(history, tmp_path_factory):
    """What goes from that workspace when nothing is amiss."""
    copy = shutil.copytree(history.workspace, tmp_path_factory.mktemp("garbage") / "ws")
    collect(str(copy), 14)
    return read_files(history.workspace).keys() - read_files(copy).keys()


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - 30 * 86400,) * 2, follow_symlinks=False)


def gc(workspace, *words, status=0):
    done = CliRunner().invoke(app, ["gc", "--workspace", str(workspace), *words], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stderr if status else done.stdout


def needed_by(workspace, training):
    """Its bundle's files, and every sample that its dataset can give."""
    dataset = Dataset.open(f"{workspace}/datasets/{training.dataset}")
    pixels = [stored_files(split) for split in dataset.splits("train", "val", "test")]
    folder = open_store(f"{workspace}/trainings/{training.id}")
    keys = "result.json", "bundle/bundle.json", "bundle/weights.safetensors", "bundle/trained_keys.safetensors"
    return [folder.read(key) for key in keys], pixels, list(dataset.test_originals())


def results(workspace, kind):
    return {path.name for path in (workspace / kind).iterdir()}


@contextmanager
def server_that_answers(status, body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def registry(request, history, workspace, monkeypatch):
    """Puts the registry into the state that is named."""
    state, database = request.param, workspace / DATABASE
    if state in ("refusing", "hiding"):
        answer = (403, {"error_code": "PERMISSION_DENIED"}) if state == "refusing" else (200, {})
        with server_that_answers(*answer) as address:
            monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
            yield state
        return
    if state == "missing":
        database.unlink()
    elif state == "by another name":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    elif state != "whole":
        contents = {"empty": empty_database(), "older": history.older_database, "cut": database.read_bytes()[:5000]}
        database.write_bytes(contents[state])
    yield state


def foreign_contents():
    """Sound files of the formats that we use too, and some that no parser likes."""
    table, archive = io.BytesIO(), io.BytesIO()
    pq.write_table(pa.table({"key": [b"k" * 32], "offset": [512]}), table)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("a" * 64 + ".jpg"))
    return [
        *(table.getvalue(), archive.getvalue(), save({"w": np.ones(3, np.float32)})),
        *(b'{"id": "mine", "state": "running"}', b"[1]", b"7", b"[" * 5000, b"name: mine\n", b"a: [", b"\xff\xfe\0"),
        *(b"<!doctype html><title>Thesis</title></html>", b"PAR1 notes", b"\x08" + bytes(7) + b"{}      "),
    ]


def plant(workspace, outside, seed):
    """A user's files and links, mostly with names that we give too. Gives the contents by path."""
    chance, ours, contents = random.Random(seed), read_files(workspace), foreign_contents()

    def digits(count):
        return f"{chance.getrandbits(4 * count):0{count}x}"

    def name_like(key):
        stamp = "20260101T000000"
        return chance.choice(
            [
                *[Path(key).name] * 4,
                *("alive", "ended", "lock", "now", "workers.log", "photo.jpg", "blob-1", "0.json", "\udce9 é\n.txt"),
                *(f"{digits(20)}.{end}" for end in ("tar", "parquet", "yaml", "json")),
                *(f"{digits(32)}.parquet", f".{digits(32)}.partial", f"{stamp}-1.log", f"registered-{digits(20)}"),
                *("step-000000009.safetensors", "part-9.json", "000000001000.json", "events.out.tfevents.1"),
            ]
        )

    def folder_like(key):
        kind, *rest = Path(key).parent.parts or [".clock"]
        result = chance.choice([digits(20), digits(64), "originals", f"20260101T000000-{digits(8)}"])
        elsewhere = Path(chance.choice(sorted(ours))).parent
        return chance.choice([Path(kind, *rest), Path(kind, result, *rest[1:]), elsewhere, elsewhere / result])

    planted = {}
    for key in sorted(ours) * 5:
        path = workspace / folder_like(key) / name_like(key)
        if os.path.lexists(path) or path == workspace / DATABASE or any(map(Path.is_file, path.parents)):
            continue
        planted[path] = chance.choice([*contents, chance.randbytes(chance.randrange(1, 3000))])
        if chance.random() < 0.1:  # a link, to a file that is ours by its content
            planted[path] = ours[key]
            target = write_files(outside, {str(len(planted)): ours[key]}) / str(len(planted))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target)
        else:
            write_files(path.parent, {path.name: planted[path]})
    for key in sorted(ours):  # a copy that the user has put aside
        planted[workspace / f"{key}.mine"] = ours[key]
        write_files(workspace, {f"{key}.mine": ours[key]})
    return planted


@pytest.mark.parametrize("registry", ["whole", "missing", "empty", "refusing"], indirect=True)
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 25))])
def test_a_users_files_of_any_names_stay_and_so_does_all_that_a_model_needs(
    history, workspace, garbage, registry, seed, tmp_path
):
    ours, theirs = read_files(workspace).keys(), plant(workspace, tmp_path / "outside", f"{seed} {registry}")
    age(tmp_path)
    with pytest.raises(KfvisionError, match="MLflow at") if registry == "refusing" else nullcontext():
        collect(str(workspace), [14, 0][seed % 2])

    assert len(theirs) > 200 and [path for path in theirs if not path.exists()] == []
    assert [path for path, content in theirs.items() if path.read_bytes() != content] == []
    for training in (history.registered, history.finished):
        assert needed_by(workspace, training) == needed_by(history.workspace, training)
    gone = {key for key in ours if not (workspace / key).exists()}
    if registry == "refusing":
        assert not gone
    else:
        assert gone <= garbage and f"datasets/{history.prepared.dataset}/manifest.parquet" in gone
        assert {"shards", "sources", "snapshots", "trainings", "reports"} <= {key.partition("/")[0] for key in gone}


def test_the_photos_of_a_project_folder_that_is_also_the_workspace_stay(tmp_path):
    photos = write_shapes(tmp_path / "datasets/originals", 10)
    theirs = {"reports/originals/q3.txt": b"1", f"logs/{'a' * 64}/a": b"2", ".clock/now": b"3", ".clock/then": b"4"}
    before = read_files(photos)
    prepared(tiny_task(), photos, write_files(tmp_path, theirs))
    os.utime(tmp_path / ".clock/then", (time.time() + 99 * 86400,) * 2)
    assert collect(str(tmp_path), 14).freed == {}
    assert {"datasets", "shards"} <= collect(str(tmp_path), 0).freed.keys()
    assert read_files(photos) == before and theirs.items() <= read_files(tmp_path).items()


def test_all_that_is_ours_and_unused_goes(history, workspace):
    gc(workspace, "--training", history.finished.id)
    model = history.registered
    assert results(workspace, "trainings") == {model.id} and results(workspace, "datasets") == {model.dataset}
    assert len(read_files(workspace / "shards")) == 4 and not (workspace / f"trainings/{model.id}/checkpoints").exists()
    for kind in ("snapshots", "sources", "weights/copies", "evaluations", "verdicts", "reports", "logs", "recipes"):
        assert not results(workspace, kind), kind
    assert len(results(history.workspace, "previews")) == 4 and not results(workspace, "previews")
    assert needed_by(workspace, model) == needed_by(history.workspace, model)


def test_all_that_the_first_release_wrote_goes_too_and_its_model_only_by_name(tmp_path):
    with tarfile.open(STORED / "0.1.0/workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    age(workspace := tmp_path / "workspace")
    finished = json.loads((tmp_path / "answers.json").read_text())["finished"]["id"]
    gc(workspace)
    assert results(workspace, "trainings") == {finished}
    assert len(read_files(workspace / "trainings" / finished / "bundle")) == 3
    gc(workspace, "--training", finished)
    left = {key for key in read_files(workspace) if not key.startswith("weights/resolved/")}
    assert left <= {".kfvision-workspace.json", "gc.lock"}


@pytest.mark.parametrize("registry", ["missing", "empty", "older", "hiding", "by another name"], indirect=True)
def test_a_version_stays_whatever_the_registry_shows_even_when_it_is_named(history, workspace, garbage, registry):
    before = read_files(workspace)
    gc(workspace)
    assert before.keys() - read_files(workspace).keys() == garbage
    assert "registered" in gc(workspace, "--training", history.registered.id, status=2)
    assert needed_by(workspace, history.registered) == needed_by(history.workspace, history.registered)


@pytest.mark.parametrize("registry", ["cut", "refusing"], indirect=True)
def test_nothing_goes_while_the_registry_cannot_be_read(history, workspace, registry):
    before = read_files(workspace)
    message = gc(workspace, "--training", history.finished.id, status=1)
    assert (str(workspace / DATABASE) if registry == "cut" else "MLflow at") in message
    assert read_files(workspace) == before


def test_a_version_without_its_mark_or_its_training_keeps_its_dataset(history, workspace):
    folder = workspace / "trainings" / history.registered.id
    next(folder.glob("registered-*")).unlink()
    assert "is a registered version" in gc(workspace, "--training", history.registered.id, status=2)
    shutil.rmtree(folder)
    gc(workspace)
    assert list(Dataset.open(str(workspace / "datasets" / history.registered.dataset)).test_originals())


def test_a_registered_training_is_freed_by_following_the_refusals(history, workspace):
    words = "--training", history.registered.id
    assert "delete that version in MLflow" in gc(workspace, *words, status=2)
    with connect(Workspace(open_store(str(workspace)))) as client:
        client.delete_model_version("digits", "1")
    Path(gc(workspace, *words, status=2).rpartition("delete ")[2].partition(" and run")[0]).unlink()
    gc(workspace, *words)
    assert results(workspace, "trainings") == {history.finished.id}


def test_it_prints_the_command_that_frees_a_model_that_it_kept(history, workspace):
    folder = workspace / "trainings" / history.finished.id
    (kept,) = json.loads(gc(workspace, "--json"))["gc"]["unregistered"]
    assert kept == {"id": folder.name, "name": "digits", "bytes": sum(map(len, read_files(folder).values()))}
    (folder / "job.json").touch()  # its age does not matter
    program, *words = shlex.split(gc(workspace).rpartition("To free it: ")[2])
    assert program == "kfvision" and CliRunner().invoke(app, words).exit_code == 0 and not folder.exists()


def test_one_training_that_must_stay_stops_it_before_anything_goes(history, workspace):
    before, finished = read_files(workspace), ("--training", history.finished.id)
    assert "no such training" in gc(workspace, *finished, "--training", "../mlflow", status=2)
    assert "not finished" in gc(workspace, *finished, "--training", history.stopped.id, status=2)
    assert read_files(workspace) == before
    prepared(tiny_task(), history.workspace.parent / "finished", workspace, ends=False)
    assert "unfinished run" in gc(workspace, *finished, status=1)


def test_a_dry_run_lists_what_then_goes_and_changes_nothing(history, workspace):
    def state():
        return read_files(workspace), {path: path.stat().st_mtime_ns for path in (workspace, *workspace.rglob("*"))}

    before = state()
    text, planned = gc(workspace, "--dry-run"), json.loads(gc(workspace, "--dry-run", "--json"))["gc"]
    assert state() == before
    done = json.loads(gc(workspace, "--json"))["gc"]
    gone = {str(workspace / key) for key in before[0].keys() - read_files(workspace).keys()}
    assert planned == done | {"dry_run": True} and set(planned["paths"]) == gone
    assert gone and gone == {line.removeprefix("delete  ") for line in text.splitlines() if line.startswith("delete")}


@pytest.mark.faults
@pytest.mark.parametrize("registry", ["missing"], indirect=True)
def test_no_damaged_file_makes_it_fail_or_delete_more(workspace, garbage, registry):
    chance, files = random.Random(0), read_files(workspace)
    for key in (key for key, content in sorted(files.items()) if content and key[0] != "." and key[:6] != "mlflow"):
        path, content, times = workspace / key, files[key], (time.time() - 30 * 86400,) * 2
        at = chance.randrange(len(content))
        flipped = content[:at] + bytes([content[at] ^ 1 << chance.randrange(8)]) + content[at + 1 :]
        for written in (chance.choice([flipped, content[:at], b"{}"]), content):
            path.write_bytes(written)
            os.utime(path, times)
            if written != content:
                planned = {os.path.relpath(one, workspace) for one in collect(str(workspace), 14, dry_run=True).paths}
                assert planned <= garbage and (written != b"{}" or key not in planned), key


@pytest.mark.parametrize("key", ["trainings/{id}/job.json", "datasets/{dataset}/manifest.parquet"])
def test_it_names_a_damaged_file_that_holds_the_shards_back(history, workspace, key):
    path, shards = workspace / key.format(**vars(history.finished)), read_files(workspace / "shards")
    content = path.read_bytes()
    path.write_bytes(content[:100])
    assert str(path.parent) in gc(workspace) and read_files(workspace / "shards") == shards
    path.write_bytes(content)
    assert "shards" in collect(str(workspace), 14).freed


@pytest.mark.parametrize("name", ["weights", "trained_keys"])
def test_a_damaged_model_keeps_the_checkpoints_that_can_make_it_again(history, workspace, name):
    folder = workspace / "trainings" / history.finished.id
    flip(folder / f"bundle/{name}.safetensors", -1)
    age(workspace)
    gc(workspace)
    assert read_files(folder / "checkpoints")


@pytest.mark.parametrize(
    "moved", ["trainings", "trainings/{id}", "trainings/{id}/bundle", "datasets/{dataset}", "shards"]
)
def test_what_was_moved_behind_a_link_stays_and_keeps_what_it_needs(history, workspace, tmp_path, moved):
    link, disk = workspace / moved.format(**vars(history.finished)), tmp_path / "disk"
    link.rename(disk)
    link.symlink_to(disk)
    before = read_files(disk)
    assert "datasets" in collect(str(workspace), 14).freed and read_files(disk) == before
    assert needed_by(workspace, history.finished) == needed_by(history.workspace, history.finished)


@pytest.mark.parametrize("moved", ["trainings", "trainings/{id}", "datasets", "datasets/{dataset}"])
def test_what_lies_on_a_disk_that_is_not_mounted_keeps_what_it_needs(history, workspace, tmp_path, moved):
    link = workspace / moved.format(**vars(history.finished))
    link.rename(tmp_path / "unmounted")
    link.symlink_to(tmp_path / "disk")
    assert f"{link} is a link to nothing" in gc(workspace, status=2)
    (tmp_path / "unmounted").rename(tmp_path / "disk")
    assert needed_by(workspace, history.finished) == needed_by(history.workspace, history.finished)


def test_a_users_copy_of_a_result_under_another_id_stays(history, workspace):
    report = next((workspace / "reports").glob("*/report.html"))
    copies = [
        shutil.copytree(workspace / "trainings" / history.stopped.id, workspace / "trainings" / ("0" * 20)),
        shutil.copytree(workspace / "datasets" / history.prepared.dataset, workspace / "datasets" / ("0" * 20)),
        shutil.copytree(next((workspace / "weights/copies").iterdir()), workspace / "weights/copies" / ("0" * 64)),
        write_files(workspace / "reports" / ("0" * 20), {"report.html": report.read_bytes()}),
    ]
    bundle = workspace / "trainings" / history.finished.id / "bundle"
    copies.append(shutil.copytree(bundle, workspace / "trainings" / ("1" * 20) / "bundle"))
    shard = next((workspace / "shards/originals").glob("*.tar"))
    pair = {f"{'0' * 20}{end}": shard.with_suffix(end).read_bytes() for end in (".tar", ".parquet")}
    copies.append(write_files(workspace / "shards" / ("0" * 20), pair))
    before = list(map(read_files, copies))
    assert "datasets" in collect(str(workspace), 0).freed
    assert list(map(read_files, copies)) == before


def test_a_shard_that_a_killed_run_left_without_its_index_goes(tmp_path):
    prepared(tiny_task(), write_shapes(tmp_path / "photos", 10), tmp_path / "ws")
    for index in tmp_path.glob("ws/shards/*/*.parquet"):
        index.unlink()
    collect(str(tmp_path / "ws"), 0)
    assert not read_files(tmp_path / "ws/shards")


def test_in_a_bucket_the_same_files_go(history, workspace, garbage, s3_root, monkeypatch):
    theirs = {f"{key}.mine": b"1" for key in garbage} | {f"shards/originals/{'0' * 20}.tar": b"2", ".clock/now": b"3"}
    sync(str(write_files(workspace, theirs)), s3_root, exclude=["gc.lock"])
    before = {entry.key for entry in open_store(s3_root).walk()}
    with server_that_answers(200, {}) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        collect(s3_root, 0)
    assert before - {entry.key for entry in open_store(s3_root).walk()} == garbage
    assert needed_by(s3_root, history.registered) == needed_by(history.workspace, history.registered)


def test_a_shard_from_which_a_damaged_sample_was_dropped_goes_once_it_is_unused(tmp_path):
    photos, workspace = write_shapes(tmp_path / "photos", 10), tmp_path / "ws"
    split = prepared(tiny_task(), photos, workspace)[0].split("train")
    (row,) = split.rows([4])
    flip(next(workspace.glob(f"shards/*/{row.position.shard}")), row.position.offset + 9)
    with pytest.raises(KfvisionError, match="Run again"):
        stored_files(split, [row])
    assert prepared(tiny_task(), photos, workspace)[1]["processed"] == 1
    collect(str(workspace), 0)
    assert not read_files(workspace / "shards")


@pytest.mark.parametrize("unlisted", ["{dataset}", "result.json bundle"])
def test_what_a_listing_of_the_workspace_leaves_out_is_not_taken_for_gone(history, workspace, unlisted):
    names, walk = set(unlisted.format(**vars(history.finished)).split()), FolderStore.walk

    def short_walk(*arguments):
        return (entry for entry in walk(*arguments) if names.isdisjoint(entry.key.split("/")))

    with patch.object(FolderStore, "walk", short_walk), pytest.raises(KfvisionError, match="incomplete"):
        collect(str(workspace), 14)
    assert needed_by(workspace, history.finished) == needed_by(history.workspace, history.finished)
