"""MLFLOW_REGISTRY_URI: a SQLite file, a second MLflow server, and MLflow's client for Unity Catalog."""

import os
import sys
import uuid
from pathlib import Path

import mlflow.pyfunc
import pytest
from mlflow import MlflowClient

from helpers import free_port, serving, tiny_task
from kfvision.errors import InputError, KfvisionError
from kfvision.gc.needs import registered_trainings
from kfvision.inference.decision import Decision
from kfvision.launch.kubernetes.doctor import run_checks
from kfvision.registry import client as connection
from kfvision.registry.artifacts import check_artifacts
from kfvision.registry.client import connect
from kfvision.registry.overrule import promote, rollback
from kfvision.registry.runs import TrainingRun
from kfvision.registry.versions import DamagedVersion, Registry, open_model
from kfvision.steps.snapshot import snapshot
from kfvision.steps.versions import models
from kfvision.workspace import Workspace
from mlflow_proxy import proxy_to
from release_steps import FORCED, GOOD, POOR, register, release, verdict_on
from unity_catalog import TOKEN, running_catalog

pytestmark = pytest.mark.slow


@pytest.fixture
def name():
    return f"main.vision.pets_{uuid.uuid4().hex[:6]}"


@pytest.fixture
def workspace(tmp_path):
    return Workspace.create(str(tmp_path / "ws"))


@pytest.fixture
def use(monkeypatch, tmp_path):
    def set_both(tracking, registry):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking)
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return set_both


@pytest.fixture
def database(tmp_path):
    def make(name):
        (tmp_path / name).write_bytes(connection.empty_database())
        return f"sqlite:///{tmp_path / name}"

    return make


@pytest.fixture
def catalog(monkeypatch):
    with running_catalog() as running:
        monkeypatch.setenv("DATABRICKS_HOST", running.address)
        monkeypatch.setenv("DATABRICKS_TOKEN", TOKEN)
        monkeypatch.setenv("DATABRICKS_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")  # it would look for other logins on this machine
        yield running


@pytest.fixture
def second_server(tmp_path):
    port, settings = free_port(), os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    (tmp_path / "second.db").write_bytes(connection.empty_database())
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", "sqlite:///second.db"]
    with serving(command, port, "/health", cwd=tmp_path, env=settings) as server:
        yield server.address


def doctor_on_mlflow(workspace):
    return run_checks(None, workspace.store.uri, "")[-1]


def add_version(workspace, name, training):
    """Its model is one small file."""
    (folder := Path(training, "data/bundle")).mkdir(parents=True)
    (folder / "note").write_text(training)
    signature = """{inputs: '[{"type": "binary"}]', outputs: '[{"type": "any"}]'}"""
    Path(training, "MLmodel").write_text(f"flavors: {{}}\nsignature: {signature}")
    with connect(workspace) as client:
        run = TrainingRun(client, workspace, name, training)
        return Registry(client, name).add_version(run.log_model(Path(training)), run.id, {"training": training})


def note_of(workspace, name, version):
    with connect(workspace) as client, Registry(client, name).download(version) as path:
        return Path(path, "data/bundle/note").read_text()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["second_server", "catalog"])
def test_a_models_whole_life_is_in_the_registry_and_its_runs_are_not(
    kind, request, mlflow_server, use, new_dataset, name, shapes, tmp_path
):
    started = request.getfixturevalue(kind)
    use(mlflow_server, registry_uri := "databricks-uc" if kind == "catalog" else started)
    dataset, elsewhere = new_dataset(), str(tmp_path / "another machine")
    assert doctor_on_mlflow(dataset.workspace).ok
    assert release(dataset, name, *FORCED) == (1, True)
    assert release(dataset, name, *GOOD, "decide.precision=0.5") == (2, True)
    assert release(dataset, name, *POOR) == (1, False)

    registry = MlflowClient(mlflow_server, registry_uri)
    champion = registry.get_model_version_by_alias(name, "champion")
    assert int(champion.version) == 2 and "Promoted by the gate" in champion.description
    assert registry.get_run(champion.run_id).info.run_name == f"{name} version 2"
    assert not MlflowClient(mlflow_server, mlflow_server).search_registered_models(f"name = '{name}'")
    assert len(registered_trainings(dataset.workspace)) == 2

    loaded = mlflow.pyfunc.load_model(f"models:/{name}@champion", suppress_warnings=True)
    (answer,) = loaded.predict({"image": [min((shapes / "red").iterdir())]})
    assert answer["label"] == "red" and answer["accepted"] and loaded.metadata.get_output_schema()

    # Unity Catalog keeps the threshold that the version was made with, and the run says so.
    kept = 0.5 if kind == "catalog" else 0.6
    assert register(verdict_on(dataset, name, *GOOD, "decide.precision=0.6")).summary["decision"]["precision"] == kept
    with open_model(f"models:/{name}@champion", elsewhere) as bundle:
        assert Decision.of(bundle).threshold.precision == kept

    def states():
        return [one["state"] for one in models(name, elsewhere).summary["models"]]

    assert rollback(name, elsewhere, reason="It is slow. " * 99).model["version"] == 1
    assert states() == ["champion", "rolled back"]
    promote(f"models:/{name}/2", elsewhere)
    assert states() == ["replaced", "champion"]


def test_a_version_is_read_from_its_run_and_an_outage_is_not_taken_for_damage(
    mlflow_server, use, database, workspace, name
):
    use(mlflow_server, registry := database("registry.db"))
    version = add_version(workspace, name, "first")
    assert note_of(workspace, name, version) == "first" and registered_trainings(workspace) == {"first": ""}
    assert MlflowClient(registry, registry).get_model_version(name, "1").tags["kfvision.training"] == "first"
    assert not MlflowClient(mlflow_server, mlflow_server).search_registered_models(f"name = '{name}'")

    with proxy_to(mlflow_server, lambda _, path: 503 if "mlflow-artifacts" in path else None) as proxy:
        use(proxy, registry)
        with pytest.raises(KfvisionError, match="MLFLOW_REGISTRY_URI and the servers") as outage:
            note_of(workspace, name, version)
    assert not isinstance(outage.value, DamagedVersion)
    use(database("other.db"), registry)
    with pytest.raises(DamagedVersion, match="Set MLFLOW_TRACKING_URI to the one that it was registered from"):
        note_of(workspace, name, version)


def test_runs_may_stay_in_the_workspaces_own_database(use, database, workspace, name):
    use(f"sqlite:///{workspace.store.uri}/mlflow/mlflow.db", database("registry.db"))
    assert note_of(workspace, name, add_version(workspace, name, "first")) == "first"
    assert registered_trainings(workspace) == {"first": ""}
    use("", "")
    assert registered_trainings(workspace) == {}


def test_unity_catalog_leaves_a_local_runs_files_and_hides_what_is_not_ours_or_not_whole(
    catalog, use, database, workspace, name, tmp_path
):
    use(database("runs.db"), "databricks-uc")
    with connect(workspace) as client:
        client.create_registered_model("main.theirs.model")
        assert Registry(client, name).version_of("first") is None and Registry(client, name).champion() is None
    first, second, _ = (add_version(workspace, name, training) for training in ("first", "second", "cut"))
    catalog.models[name]["versions"]["3"]["status"] = "PENDING_REGISTRATION"
    assert len(list(tmp_path.glob("runs.db-artifacts/*/artifacts/model/MLmodel"))) == 3
    assert note_of(workspace, name, second) == "second"
    with connect(workspace) as client:
        registry = Registry(client, name)
        assert registry.version_of("second") == second and registry.version_of("cut") is None
        assert registry.newer_than(1) == [second]
        registry.tag(first, {"gate.reason": " a" * 500})
        assert registry.get(number="1").tags["gate.reason"] == ("a " * 128).strip()
    assert registered_trainings(workspace).keys() == {"first", "second"}


def test_unity_catalog_refuses_a_short_name_and_a_wrong_login_before_training(
    catalog, use, database, workspace, shapes, name, monkeypatch
):
    use(database("runs.db"), "databricks-uc")
    with pytest.raises(InputError, match=r"named 'pets'\. Name it CATALOG\.SCHEMA\.MODEL"):
        snapshot(tiny_task(name="pets"), str(shapes), workspace.store.uri)
    monkeypatch.setenv("DATABRICKS_TOKEN", "hunter2")
    with pytest.raises(InputError, match="DATABRICKS_TOKEN") as refusal:
        snapshot(tiny_task(name=name), str(shapes), workspace.store.uri)
    assert "hunter2" not in str(refusal.value)


def test_on_databricks_experiments_are_in_a_folder_and_models_in_unity_catalog(
    catalog, mlflow_server, use, workspace, name, monkeypatch
):
    use("databricks", "")
    with connect(workspace) as client:
        client.create_registered_model(name)
    assert list(catalog.models) == [name]
    monkeypatch.setenv("DATABRICKS_HOST", mlflow_server)  # the calls about runs are the same
    with pytest.raises(InputError, match="Set KFVISION_EXPERIMENT_FOLDER"):
        check_artifacts(workspace, name)
    monkeypatch.setenv("KFVISION_EXPERIMENT_FOLDER", "/Users/me/")
    with connect(workspace) as client:
        run = TrainingRun(client, workspace, name, "first")
    server = MlflowClient(mlflow_server, mlflow_server)
    assert server.get_experiment(server.get_run(run.id).info.experiment_id).name == f"/Users/me/{name}"


@pytest.mark.parametrize(
    ("has_tracking", "registry", "message"),
    [
        (False, "databricks-uc", "MLFLOW_TRACKING_URI is not"),
        (True, "databricks", "no aliases"),
        (True, "uc:http://me:hunter2@127.0.0.1:1", "no aliases"),
        (True, "databricks_uc", "names no registry"),
        (True, "sqlite://", "MLFLOW_REGISTRY_URI names no SQLite file"),
        (True, "htp://me:hunter2@127.0.0.1:1", "Check MLFLOW_REGISTRY_URI"),
    ],
)
def test_a_registry_that_cannot_work_is_refused_before_training(
    use, database, workspace, shapes, has_tracking, registry, message
):
    use(database("runs.db") if has_tracking else "", registry)
    with pytest.raises(InputError, match=message) as refusal:
        snapshot(tiny_task(), str(shapes), workspace.store.uri)
    assert "hunter2" not in str(refusal.value)


def test_a_registry_that_is_down_stops_no_training_and_shows_no_secret(use, database, workspace, shapes, capsys):
    use(database("runs.db"), f"http://me:hunter2@127.0.0.1:{(port := free_port())}/?password=hunter3")
    assert snapshot(tiny_task(), str(shapes), workspace.store.uri).parts
    with pytest.raises(KfvisionError, match="MLFLOW_REGISTRY_URI") as failure:
        registered_trainings(workspace)
    check = doctor_on_mlflow(workspace)
    assert not check.ok and str(port) in check.message
    assert "hunter" not in f"{check.message} {failure.value} {capsys.readouterr()}"
