"""Trainings of no steps pass the gate and are registered, and gc keeps what their next night needs."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
from safetensors.torch import save_file

from file_damage import flip
from helpers import prepared, read_files, tiny_task, train_here, write_files, write_shapes
from kfvision.gc.collect import collect
from kfvision.registry.client import connect
from kfvision.steps.evaluate import evaluate
from kfvision.workspace import Workspace
from release_steps import FORCED, run_steps

VIT, OPTIONS = "vit_tiny_patch16_224", {"depth": 1, "embed_dim": 24}


def probe_from(weights, *more):
    keys = [f"model.name={VIT}", f"model.options={OPTIONS}", f"model.pretrained={weights}", "data.size=48"]
    return tiny_task(*keys, "model.probe=true", "train.epochs=0", *more)


def age(workspace):
    for path in workspace.rglob("*"):
        os.utime(path, (path.stat().st_mtime - 30 * 86400,) * 2)


def new_weights(path):
    save_file(timm.create_model(VIT, img_size=48, num_classes=0, **OPTIONS).state_dict(), path)


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A ResNet as champion, a probe that is not registered, and then a probe on other weights that is."""
    home = tmp_path_factory.mktemp("probes")
    data, workspace, weights = write_shapes(home / "data", 20), home / "ws", home / "vit.safetensors"
    run_steps(tiny_task(*FORCED), data, workspace)
    new_weights(weights)
    dataset = prepared(probe_from(weights), data, workspace)[0]
    earlier = train_here(probe_from(weights), dataset).folder
    evaluate(earlier.bundle.uri, dataset.store.uri)
    time.sleep(0.01)
    new_weights(weights)
    last = run_steps(probe_from(weights), data, workspace)
    for code in list(workspace.glob("mlflow/artifacts/**/model/code")):  # hundreds of files, which only slow each copy
        shutil.rmtree(code)
    age(workspace)
    return SimpleNamespace(workspace=workspace, data=data, weights=weights, earlier=earlier.read_result(), last=last)


@pytest.fixture
def workspace(history, tmp_path):
    return shutil.copytree(history.workspace, tmp_path / "ws")


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_probe_meets_a_champion_of_another_architecture_and_size(history, workspace):
    last = history.last
    assert last["training"]["steps"] == 0 and last["gate"]["champion"] == 1
    assert last["gate"]["comparison"]["samples"] == last["dataset"]["splits"]["test"]
    assert "The model is the probe" in Path(last["report"]).read_text()
    with connect(Workspace.create(str(workspace))) as client:
        metrics = client.get_run(client.get_model_version("digits", "2").run_id).data.metrics
    assert metrics["test_top1"] == last["metrics"]["top1"]
    assert metrics["val_top1"] == last["training"]["val_metrics"]["top1"]


def test_the_last_features_and_the_versions_predictions_stay(history, workspace, monkeypatch):
    unused = workspace / "features" / history.earlier["probe"]["features"]
    mine = {"0" * 20 + ".parquet": b"PAR1 of my own", "notes.txt": b"mine"}
    write_files(unused, mine)
    age(unused)
    assert not {"features", "predictions"} & collect(str(workspace), 100).freed.keys()
    assert {"features", "predictions", "checkpoints"} <= collect(str(workspace), 14).freed.keys()
    assert read_files(unused) == mine and len(names(workspace / "predictions")) == 2

    task = probe_from(history.weights, "train.seed=1")
    dataset = prepared(task, history.data, workspace)[0]
    assert train_here(task, dataset).folder.read_result()["probe"]["computed"] == 0
    assert not names(workspace / "evaluations")
    monkeypatch.setattr("kfvision.inference.predictor.Predictor", None)  # no model is loaded
    assert evaluate("models:/digits/1", dataset.store.uri).summary["metrics"]
    assert evaluate("models:/digits/2", dataset.store.uri).summary["metrics"] == history.last["metrics"]


def test_a_version_keeps_its_predictions_without_the_registry(workspace):
    (workspace / "mlflow/mlflow.db").unlink()
    collect(str(workspace), 0)
    assert len(names(workspace / "predictions")) == 2


def test_damaged_records_keep_what_they_might_have_named(history, workspace):
    flip(workspace / "trainings" / history.last["training"]["id"] / "result.json", 60, 0)
    for record in workspace.glob("predictions/*/model.json"):
        flip(record, 60, 0)
    done = collect(str(workspace), 0)
    assert not {"features", "predictions"} & done.freed.keys() and "all features stay" in done.doubts[0]
