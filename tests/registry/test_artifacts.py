"""Where a model's files go when the registry is a database."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import pytest
from mlflow.artifacts import download_artifacts, load_dict

from helpers import free_port, python_says, read_files, tiny_task, write_files
from kfvision.errors import InputError, KfvisionError
from kfvision.gc.needs import registered_trainings
from kfvision.launch.kubernetes.doctor import run_checks
from kfvision.registry.client import connect, has_registry
from kfvision.registry.database import empty_database
from kfvision.registry.runs import TrainingRun
from kfvision.steps.snapshot import snapshot
from kfvision.workspace import Workspace


@pytest.fixture(autouse=True)
def current_folder(tmp_path, monkeypatch):
    """It must stay empty."""
    (folder := tmp_path / "current").mkdir()
    monkeypatch.chdir(folder)
    yield folder
    assert not list(folder.iterdir())


@pytest.fixture
def home(tmp_path):
    return tmp_path / "my wörk"


@pytest.fixture
def workspace(home):
    return Workspace.create(str(home))


def store_version(workspace, name, training="1"):
    """As the register step does. Gives the folder that the version names."""
    with connect(workspace) as client:
        run = TrainingRun(client, workspace, name, training)
        run.log_documents({"model/it.json": {"training": training}})
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        source = client.create_model_version(name, f"{run.artifact_uri}/model", run.id).source
    return Path(unquote(source.removeprefix("file://")))


def training_in(workspace, name, version):
    with connect(workspace) as client:
        return load_dict(client.get_model_version_download_uri(name, str(version)) + "/it.json")["training"]


def name_another_database(path, monkeypatch):
    write_files(path.parent, {path.name: empty_database()})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{path}")


SPELLINGS = [
    "sqlite:///{home}/mlflow/mlflow.db",
    "sqlite:///../{home.name}/mlflow/./mlflow.db",
    "sqlite+pysqlite:///{home.parent}/link/mlflow/mlflow.db?timeout=30",
    "sqlite:///file:{home}/mlflow/mlflow.db?uri=true",
]


@pytest.mark.parametrize(("spelling", "name"), [*((one, "pets") for one in SPELLINGS), ("", "Default")])
def test_the_workspaces_models_lie_in_it_and_move_with_it(workspace, home, tmp_path, monkeypatch, spelling, name):
    (link := tmp_path / "link").symlink_to(home)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", spelling.format(home=home))
    assert not has_registry(workspace)
    assert store_version(workspace, name).is_relative_to(home)

    moved = Workspace.create(str(new_home := home.rename(tmp_path / "moved")))
    link.unlink()
    link.symlink_to(new_home)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", spelling.format(home=new_home))
    assert store_version(moved, name, "2").is_relative_to(new_home) and not home.exists()
    assert [training_in(moved, name, version) for version in (1, 2)] == ["1", "2"]


@pytest.mark.parametrize("name", ["pets", "Default"])
def test_another_sqlite_file_keeps_its_models_beside_it(workspace, home, tmp_path, monkeypatch, name):
    name_another_database(tmp_path / "team/runs.db", monkeypatch)
    assert store_version(workspace, name).is_relative_to(tmp_path / "team/runs.db-artifacts")
    shutil.rmtree(home)
    assert training_in(Workspace.create(str(tmp_path / "second")), name, 1) == "1"


def test_another_workspaces_database_keeps_its_models_in_that_workspace(workspace, home, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow/mlflow.db")
    second = Workspace.create(str(tmp_path / "second"))
    write_files(home, {"mlflow/mlflow.db": empty_database()})
    assert store_version(second, "pets").is_relative_to(home / "mlflow/artifacts")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home.rename(tmp_path / 'moved')}/mlflow/mlflow.db")
    assert training_in(second, "pets", 1) == "1"


@pytest.mark.parametrize("is_own", [True, False])
def test_an_experiment_in_mlruns_keeps_its_old_versions_and_gets_no_new_one(workspace, tmp_path, monkeypatch, is_own):
    if not is_own:
        name_another_database(tmp_path / "team/runs.db", monkeypatch)
    mlruns = tmp_path / "once the current folder/mlruns"
    with connect(workspace) as client:
        experiment = client.create_experiment("pets", f"{mlruns}/1")
        registered, _ = (client.create_run(experiment, tags={"kfvision.training": one}).info for one in "12")
        for name in ("model/it.json", "recipe.json"):
            client.log_dict(registered.run_id, {"training": "old"}, name)
        client.create_registered_model("pets")
        client.create_model_version("pets", f"{registered.artifact_uri}/model", registered.run_id)
    before = sorted(mlruns.rglob("*"))

    with connect(workspace) as client:
        TrainingRun(client, workspace, "pets", "1")
        recipe = download_artifacts(f"runs:/{registered.run_id}/recipe.json", tracking_uri=client.tracking_uri)
    for training in "23":  # one that was trained and never registered, and a new one
        assert not store_version(workspace, "pets", training).is_relative_to(mlruns)
    assert [training_in(workspace, "pets", version) for version in (1, 2, 3)] == ["old", "2", "3"]
    assert sorted(mlruns.rglob("*")) == before and "old" in Path(recipe).read_text()


@pytest.mark.parametrize("location", ["mlflow-artifacts:/1", "./mlruns/1", "models", "{tmp}/root of a server/1"])
def test_an_experiment_made_in_mlflows_own_ui_is_not_followed_out_of_the_workspace(workspace, home, tmp_path, location):
    with connect(workspace) as client:
        client.create_experiment("pets")
    with closing(sqlite3.connect(home / "mlflow/mlflow.db")) as database, database:
        database.execute("UPDATE experiments SET artifact_location = ?", [location.format(tmp=tmp_path)])
    assert store_version(workspace, "pets").is_relative_to(home)


def test_a_root_that_someone_chose_is_kept_and_must_be_writable(workspace, home, shapes, tmp_path):
    with connect(workspace) as client:
        client.create_experiment("pets", str(tmp_path / "disk/models"))
    (tmp_path / "disk").write_text("not mounted")
    with pytest.raises(InputError, match=r"disk/models, .* 'pets': Not a directory\nMake that folder writable"):
        snapshot(tiny_task(name="pets"), str(shapes), str(home))
    with pytest.raises(KfvisionError, match=r"MLflow at .* failed: .*Not a directory"):
        store_version(workspace, "pets")
    snapshot(tiny_task(name="pets"), str(shapes), str(home), for_training=False)

    (tmp_path / "disk").unlink()
    snapshot(tiny_task(name="pets"), str(shapes), str(home))
    assert not list(tmp_path.glob("kfvision-check*")) and not (tmp_path / "disk").exists()
    assert store_version(workspace, "pets").is_relative_to(tmp_path / "disk/models")


def test_doctor_finds_that_the_workspace_cannot_take_models(home):
    write_files(home, {"mlflow/artifacts": b"in the way"})
    assert [check.name for check in run_checks(None, str(home), "") if not check.ok] == ["mlflow"]
    (home / "mlflow/artifacts").unlink()
    assert all(check.ok for check in run_checks(None, str(home), "")) and not list((home / "mlflow").iterdir())


@pytest.mark.parametrize("uri", ["sqlite://", "sqlite:///:memory:", "sqlite:///file:x?mode=memory&uri=true"])
def test_a_registry_that_would_end_with_the_process_is_refused(home, shapes, monkeypatch, uri):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(InputError, match="names no SQLite file"):
        snapshot(tiny_task(), str(shapes), str(home))


@pytest.mark.parametrize("scheme", ["http", "postgresql+absent"])
def test_a_registry_that_cannot_be_asked_stops_no_training_and_shows_no_secret(
    home, shapes, monkeypatch, capsys, scheme
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://me:hunter2@127.0.0.1:{free_port()}/?password=hunter3")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    assert snapshot(tiny_task(), str(shapes), str(home)).parts
    said = capsys.readouterr().err
    assert "MLflow does not answer" in str(said)
    (failure,) = (check.message for check in run_checks(None, str(home), "") if not check.ok)
    assert "127.0.0.1" in failure and "hunter" not in failure + str(said)


def test_checking_the_workspaces_own_registry_imports_neither_mlflow_nor_torch(workspace, home):
    store_version(workspace, "pets")
    assert not python_says(
        "import sys; from kfvision.registry.artifacts import *; from kfvision.storage import open_store;"
        f"check_artifacts(Workspace(open_store({str(home)!r})), 'pets');"
        "print(*set(sys.modules) & {'mlflow', 'sqlalchemy', 'torch'})"
    )


def test_gc_neither_makes_nor_mends_the_workspaces_database_when_the_variable_names_it(workspace, home, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow/mlflow.db")
    assert not registered_trainings(workspace) and not has_registry(workspace)
    store_version(workspace, "pets")
    moved = home.rename(home.with_name("moved"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{moved}/mlflow/mlflow.db")
    before = read_files(moved)
    registered_trainings(Workspace.create(str(moved)))
    assert read_files(moved) == before
