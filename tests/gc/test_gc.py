import os
import shutil
import threading
import time

import pytest

from batch_loading import stored_files
from helpers import SMALL_NET, free_port, manifest, prepared, read_files, tiny_task, train_here, write_shapes
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError, KfvisionError
from kfvision.gc import collect as collecting
from kfvision.gc.collect import collect
from kfvision.steps.commit import commit
from kfvision.steps.evaluate import evaluate
from kfvision.steps.gate import gate
from kfvision.steps.register import register
from kfvision.steps.snapshot import snapshot


@pytest.fixture
def data(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "ws"


def age(workspace, days=30):
    for path in workspace.rglob("*"):
        os.utime(path, (path.stat().st_mtime - days * 86400,) * 2)


def samples(dataset):
    dataset = Dataset(dataset.store)
    pixels = [stored_files(split) for split in dataset.splits("train", "val", "test")]
    return pixels, list(dataset.test_originals())


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_registered_model_keeps_its_training_and_dataset(data, workspace, monkeypatch, tmp_path):
    task = tiny_task(SMALL_NET, "train.max_steps=2")
    dataset = prepared(task, data, workspace)[0]
    kept = train_here(task, dataset).folder
    scores = evaluate(kept.bundle.uri, dataset.store.uri)
    register(gate(task.recipe, kept.bundle.uri, dataset.store.uri, scores.uri).uri)
    other = tiny_task(SMALL_NET, "train.max_steps=2", "data.size=24", f"model.pretrained={kept.bundle.uri}")
    other_dataset = prepared(other, write_shapes(tmp_path / "other", 20, first_seed=70), workspace)[0]
    train_here(other, other_dataset, stop_after=1)
    before, everything = samples(dataset), read_files(workspace)
    assert collect(str(workspace), 14).freed == {}

    age(workspace)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(KfvisionError, match="MLflow at"):
        collect(str(workspace), 14)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    planned = collect(str(workspace), 14, dry_run=True).freed
    assert read_files(workspace) == everything
    assert collect(str(workspace), 14).freed == planned and {"weights", "shards", "checkpoints"} <= planned.keys()
    assert sum(map(len, everything.values())) - sum(map(len, read_files(workspace).values())) == sum(planned.values())
    assert names(workspace / "trainings") == {kept.store.name} and names(workspace / "datasets") == {dataset.id}
    assert samples(dataset) == before and kept.read_result()
    assert evaluate("models:/digits@champion", dataset.store.uri).summary == scores.summary


@pytest.mark.parametrize("killed_in", [None, "manifests", "deleting"])
def test_a_shard_of_which_little_is_read_is_rewritten(data, workspace, monkeypatch, killed_in):
    prepared(tiny_task(), data, workspace)
    age(workspace)
    for path in sorted(data.glob("*/*"))[::2] + sorted(data.glob("*/*"))[1::4]:
        path.unlink()
    dataset = prepared(tiny_task(), data, workspace)[0]
    before, size = samples(dataset), sum(map(len, read_files(workspace / "shards").values()))
    if killed_in:
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(
                *((Dataset, "move_samples") if killed_in == "manifests" else (collecting._Collector, "_delete")), None
            )
            patch.setattr(collecting._Collector, "_delete_old", lambda *_: None)
            collect(str(workspace), 14)
        assert samples(dataset) == before
    collect(str(workspace), 14)
    assert samples(dataset) == before and sum(map(len, read_files(workspace / "shards").values())) < size / 2
    again, summary = prepared(tiny_task(), data, workspace)
    assert (again.id, summary["processed"]) == (dataset.id, 0)


def test_a_shard_is_not_rewritten_if_a_sample_that_is_read_is_damaged(data, workspace):
    prepared(tiny_task(), data, workspace)
    age(workspace)
    for path in sorted(data.glob("*/*"))[::2] + sorted(data.glob("*/*"))[1::4]:
        path.unlink()
    dataset = prepared(tiny_task(), data, workspace)[0]
    row, pool = manifest(dataset)[0], workspace / "shards" / dataset.form.id
    shard = bytearray((pool / row["shard"]).read_bytes())
    shard[row["offset"]] ^= 1
    (pool / row["shard"]).write_bytes(shard)
    age(pool)
    before = read_files(pool)
    assert "datasets" in collect(str(workspace), 14).freed and read_files(pool) == before


def test_it_takes_nothing_from_a_run_between_any_two_steps(data, workspace):
    task = tiny_task(SMALL_NET, "train.max_steps=2")
    train_here(task, prepared(task, data, workspace)[0])
    age(workspace)
    listed = snapshot(task, str(data), str(workspace))
    assert not listed.parts and collect(str(workspace), 0).unfinished
    dataset = Dataset.open(commit(listed.uri).uri)
    collect(str(workspace), 0)
    (folder,) = workspace.glob("trainings/*")
    scores = evaluate(str(folder / "bundle"), dataset.store.uri)
    collect(str(workspace), 0)
    verdict = gate(task.recipe, str(folder / "bundle"), dataset.store.uri, scores.uri)
    collect(str(workspace), 0)
    assert register(verdict.uri, listed.uri).summary["gate"]["promoted"]
    assert not collect(str(workspace), 0).unfinished and samples(dataset)


def test_a_run_that_starts_during_it_waits_and_prepares_what_went(data, workspace, monkeypatch):
    before, has_decided = samples(prepared(tiny_task(), data, workspace)[0]), threading.Event()
    find_needs = collecting.find_needs

    def slowly(*given):
        needs = find_needs(*given)
        has_decided.set()
        time.sleep(1)
        return needs

    monkeypatch.setattr(collecting, "find_needs", slowly)
    (thread := threading.Thread(target=collect, args=(str(workspace), 0))).start()
    has_decided.wait()
    dataset, summary = prepared(tiny_task(), data, workspace)
    thread.join()
    assert summary["processed"] == 120 and samples(dataset) == before


def test_a_run_that_died_counts_as_over_after_a_day(data, workspace):
    prepared(tiny_task(), data, workspace, ends=False)
    age(workspace, 0.9)
    assert "datasets" not in collect(str(workspace), 0).freed
    age(workspace, 0.2)
    assert "datasets" in collect(str(workspace), 0).freed and not read_files(workspace / "shards")


def test_a_folder_that_is_no_workspace_is_left_alone(data):
    with pytest.raises(InputError, match="is no kfvision workspace"):
        collect(str(data), 0)


def test_a_run_keeps_its_snapshot_for_as_long_as_it_trains(data, workspace):
    task = tiny_task(SMALL_NET, "train.max_steps=4")
    dataset = prepared(task, data, workspace, ends=False)[0]
    age(workspace)
    train_here(task, dataset, stop_after=2)
    assert "snapshots" not in collect(str(workspace), 0).freed
