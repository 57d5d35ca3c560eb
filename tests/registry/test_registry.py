"""The gate and register steps, on real MLflow."""

import gc
import logging
import os
import shutil
import sys
import threading
from pathlib import Path

import mlflow
import pytest
import torch

from helpers import COLOURS, free_port, prepared, serving, start_run, tiny_task, train_here, write_shapes
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError, KfvisionError
from kfvision.inference.predictor import Predictor
from kfvision.registry.client import connect
from kfvision.registry.database import empty_database
from kfvision.registry.overrule import promote
from kfvision.registry.runs import TrainingRun
from kfvision.registry.versions import Registry, open_model
from kfvision.steps.commit import commit
from kfvision.steps.evaluate import evaluate
from kfvision.steps.gate import gate
from kfvision.steps.prepare import prepare
from kfvision.steps.snapshot import snapshot
from kfvision.steps.train import train
from kfvision.workspace import Workspace
from release_steps import FORCED, GOOD, POOR, champion_and_count, register, release, verdict_on


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("registry") / "my wörk 100%25?#'"


@pytest.fixture(scope="module")
def dataset(shapes, workspace):
    return prepared(tiny_task(), shapes, workspace)[0]


def test_by_default_only_a_better_model_becomes_champion(dataset, workspace):
    name = "my 猫.v2"
    assert release(dataset, name, *POOR) == (1, False)
    promote(f"models:/{name}/1", str(workspace))
    assert release(dataset, name, *GOOD) == (2, True)
    assert release(dataset, name, *POOR, "train.seed=1") == (3, False)
    assert release(dataset, name, *GOOD, "train.attempt=1") == (4, False)
    assert [release(dataset, name, *again) for again in (GOOD, POOR)] == [(2, True), (1, False)]
    assert champion_and_count(dataset, name) == (2, 4)
    assert release(dataset, name, *POOR, "gate.policy=always") == (1, True)
    assert champion_and_count(dataset, name) == (1, 4)
    with open_model(f"models:/{name}/2", str(workspace)) as bundle:
        assert bundle.recipe["train"]["epochs"] == 10
    assert [path.name for path in workspace.parent.iterdir()] == [workspace.name]


def test_the_champion_is_scored_again_on_todays_data_with_its_own_classes_and_size(
    dataset, shapes, workspace, tmp_path
):
    release(dataset, "grown", *GOOD)
    data = write_shapes(shutil.copytree(shapes, tmp_path / "data"), 40, 500, {"<b>amber": (250, 250, 0)})
    grown, _ = prepared(tiny_task("data.size=40"), data, workspace)
    known = sum(original.label in COLOURS for original in grown.test_originals())
    summary = register(verdict_on(grown, "grown", "train.epochs=15", "data.size=40")).summary
    assert summary["gate"]["promoted"] and summary["gate"]["comparison"]["samples"] == known
    assert summary["gate"]["changes"]["added"] == 40 and list(summary["gate"]["comparison"]["new_classes"]) == [
        "<b>amber"
    ]
    page = Path(summary["report"]).read_text()
    assert "&lt;b&gt;amber" in page and "<b>amber" not in page


def test_of_two_runs_gated_at_once_the_worse_does_not_end_as_champion(dataset):
    good, poor = verdict_on(dataset, "race", *GOOD), verdict_on(dataset, "race", *POOR)
    assert [register(verdict).summary["gate"]["promoted"] for verdict in (good, poor, good)] == [True, False, True]
    assert champion_and_count(dataset, "race") == (1, 2)


def test_a_register_step_that_died_half_way_is_finished_by_its_retry(dataset, monkeypatch):
    verdict = verdict_on(dataset, "retried", *FORCED)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Registry, "set_alias", lambda *_: 1 / 0)
        register(verdict)
    register(verdict)
    assert champion_and_count(dataset, "retried") == (1, 1)


def test_a_registered_training_becomes_champion_when_there_is_none(dataset):
    release(dataset, "vacant", *FORCED)
    with connect(dataset.workspace) as client:
        client.delete_registered_model_alias("vacant", "champion")
    assert release(dataset, "vacant", *FORCED) == (1, True) and champion_and_count(dataset, "vacant") == (1, 1)


def test_the_report_and_the_run_tell_of_this_call(dataset, shapes, workspace, tmp_path):
    release(dataset, "first name", *POOR)
    verdict = verdict_on(dataset, "second name", *POOR)
    register(verdict)
    (shutil.copytree(shapes, tmp_path / "data") / "red/junk.png").write_text("junk")
    listed = snapshot(tiny_task(), str(tmp_path / "data"), str(workspace), for_training=False)
    prepare(listed.parts[0])
    commit(listed.uri)
    assert "red/junk.png" in Path(register(verdict, listed.uri).summary["report"]).read_text()
    with connect(dataset.workspace) as client:
        assert client.get_run(client.get_model_version("second name", "1").run_id).data.params["name"] == "second name"


def test_a_training_from_the_champion_is_found_again_after_the_champion_has_moved(dataset):
    release(dataset, "tuned", *FORCED)
    task = tiny_task("model.pretrained=models:/tuned@champion", "train.max_steps=2", name="tuned")
    first, parent = start_run(task, dataset), train_here(tiny_task(*POOR), dataset)
    torch.testing.assert_close(first.learner.model.state_dict(), parent.learner.model.state_dict(), atol=0, rtol=0)
    assert release(dataset, "tuned", *GOOD) == (2, True)
    assert start_run(task, dataset).job.start == first.job.start
    fresh = tiny_task("model.pretrained=models:/tuned@champion", "train.max_steps=2", "train.attempt=1", name="tuned")
    assert start_run(fresh, dataset).job.start.sha256 != first.job.start.sha256


def test_a_moved_workspace_finds_its_models_and_writes_nothing_to_its_old_place(new_dataset, tmp_path):
    old = new_dataset()
    release(old, "moved", *FORCED)
    moved = Dataset.open(f"{Path(old.workspace.store.uri).rename(tmp_path / 'new place')}/datasets/{old.id}")
    assert release(moved, "moved", *GOOD) == (2, True) and not Path(old.workspace.store.uri).exists()


def test_a_model_that_is_not_there_or_not_whole_is_named(dataset, workspace, tmp_path):
    release(dataset, "there", *POOR)
    for reference, expected in {
        "models:/there/9": "not in the registry",
        "models:/there@nobody": "not in the registry",
        "models:/elsewhere@champion": "its models: .*there",
        "models:/there": "Write models:/NAME@champion",
        str(tmp_path): "has no bundle.json",
    }.items():
        with pytest.raises(InputError, match=expected), open_model(reference, str(workspace)):
            pass
    with open_model("models:/there/1", str(workspace)) as bundle:
        bundle.store.write("weights.safetensors", bundle.store.read("weights.safetensors")[:-4] + b"1234")
        with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
            Predictor(bundle)


@pytest.mark.faults
def test_a_server_that_was_down_gets_everything_once_it_is_back(shapes, tmp_path, monkeypatch):
    port, task = free_port(), tiny_task("gate.policy=always", name="remote")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:hunter2@127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    dataset, _ = prepared(task, shapes, tmp_path / "ws")
    trained = train(task, dataset.store.uri, gpus_per_node=0)
    arguments = task.recipe, trained.uri, dataset.store.uri, evaluate(trained.uri, dataset.store.uri).uri
    with pytest.raises(KfvisionError, match="Check MLFLOW_TRACKING_URI") as error:
        gate(*arguments)
    assert "hunter2" not in str(error.value)

    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    with serving([*command, "--backend-store-uri", "sqlite:///server.db"], port, "/health", cwd=tmp_path):
        assert register(gate(*arguments).uri).uri == "models:/remote/1"
        with open_model("models:/remote@champion", str(tmp_path / "elsewhere")) as bundle:
            assert bundle.weights_sha256 == trained.summary["training"]["weights_sha256"]
        with connect(dataset.workspace) as client:
            losses = client.get_metric_history(client.get_model_version("remote", "1").run_id, "loss")
        assert losses[-1].step == trained.summary["training"]["steps"]
    assert not (tmp_path / "ws/mlflow/mlflow.db").exists()
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_run_takes_any_metric_names_and_parameters_and_a_changed_value(dataset):
    names = ["val_tench, Tinca", "val_a(b)", "val_a[b]", "val_a_b_", "val_" + "x" * 300]
    names += [f"val_the_average_precision_of_class_{number}" for number in range(950)]
    classes = [f"class {number}" for number in range(1000)]
    with connect(dataset.workspace) as client:
        for workers, steps in ((2, [1]), (3, [1, 2])):
            run = TrainingRun(client, dataset.workspace, "names", "0" * 20)
            run.log_recipe({"classes": classes, "workers": workers})
            run.log_curves({"step": step, "loss": step} | dict.fromkeys(names, 0.5) for step in steps)
        logged = client.get_run(run.id).data
        assert [point.step for point in client.get_metric_history(run.id, "loss")] == [1, 2]
    assert len(logged.metrics) == len(names) + 1 and logged.params["workers"] == "2"
    assert logged.params["classes"].startswith('["class 0", "class 1"')


def test_a_workspace_that_is_made_again_at_the_same_place_has_an_empty_registry(tmp_path):
    for _ in range(2):
        with connect(Workspace.create(str(tmp_path / "ws"))) as client:
            assert not client.search_registered_models()
            client.create_registered_model("pets")
        shutil.rmtree(tmp_path / "ws")


def test_registering_leaves_the_callers_own_mlflow_and_process_as_they_were(new_dataset, tmp_path, monkeypatch):
    def state():
        loggers = [logging.getLogger(name) for name in ("mlflow", "alembic", "urllib3.connectionpool")]
        return (
            (mlflow.get_tracking_uri(), mlflow.get_registry_uri()),
            (mlflow.active_run().info.run_id, mlflow.get_active_model_id()),
            [(one.level, [handler.filters[:] for handler in one.handlers]) for one in loggers],
            sys.path[:],
        )

    dataset, theirs = new_dataset(), tmp_path / "theirs.db"
    task = tiny_task(*FORCED, name="beside")
    bundle = train_here(task, dataset).folder.bundle.uri
    theirs.write_bytes(empty_database())
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # looking for a user's code adds the current folder
    mlflow.set_tracking_uri(f"sqlite:///{theirs}")
    del os.environ["MLFLOW_TRACKING_URI"]  # that call sets it, and kfvision would go by it
    try:
        with mlflow.start_run() as run, mlflow.set_active_model(name="theirs"):
            before, variables, threads = state(), set(os.environ.items()), set(threading.enumerate())
            scores = evaluate(bundle, dataset.store.uri, task.recipe).uri
            assert register(gate(task.recipe, bundle, dataset.store.uri, scores).uri).uri == "models:/beside/1"
            assert state() == before and not variables ^ set(os.environ.items())
            assert not mlflow.get_run(run.info.run_id).data.metrics
    finally:
        mlflow.set_tracking_uri(None)
    gc.collect()  # MLflow's threads end once their repository is freed
    for thread in set(threading.enumerate()) - threads:
        thread.join(2)
    assert not [thread.name for thread in set(threading.enumerate()) - threads]
    open_files = [os.path.realpath(link) for link in Path("/proc/self/fd").glob("*")]
    assert not [file for file in open_files if file.startswith(dataset.workspace.store.uri)]
    with connect(dataset.workspace) as client:
        (loss,) = client.get_metric_history(client.get_model_version("beside", "1").run_id, "loss")
    assert loss.model_id is None
