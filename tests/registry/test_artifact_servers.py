"""Real MLflow servers that keep models in the wrong place, or that freeze."""

import os
import signal
import sys
import time
import uuid
from pathlib import Path

import pytest
import requests
from mlflow import MlflowClient
from mlflow.entities import ViewType

from helpers import KFVISION, free_port, serving, tiny_task
from kfvision.errors import InputError, KfvisionError
from kfvision.launch.kubernetes.doctor import run_checks
from kfvision.registry.client import connect
from kfvision.registry.runs import TrainingRun
from kfvision.registry.versions import Registry
from kfvision.steps.register import register
from kfvision.steps.snapshot import snapshot
from kfvision.workspace import Workspace
from mlflow_proxy import proxy_to
from release_steps import POOR, verdict_on
from s3_server import download

pytestmark = [pytest.mark.faults, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

OWN_DISK = "/proc/self/cwd/disk"  # one path, which is another folder for each process, as it is for each pod


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    """Its clients write the artifacts themselves, each on its own disk."""
    port, settings = free_port(), os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1, "--no-serve-artifacts"]
    command += ["--backend-store-uri", "sqlite:///db", "--default-artifact-root", OWN_DISK]
    with serving(command, port, "/health", cwd=tmp_path_factory.mktemp("plain"), env=settings) as server:
        yield server


@pytest.fixture
def name():
    return f"pets-{uuid.uuid4().hex[:6]}"


@pytest.fixture
def use(monkeypatch, tmp_path):
    (tmp_path / "pod").mkdir()
    monkeypatch.chdir(tmp_path / "pod")

    def client_of(address):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        return MlflowClient(address, address)

    return client_of


@pytest.fixture
def workspace(tmp_path):
    return Workspace.create(str(tmp_path / "ws"))


@pytest.fixture
def first_step(shapes, workspace, name):
    return lambda: snapshot(tiny_task(name=name), str(shapes), workspace.store.uri)


def doctors_failures(workspace):
    return "\n".join(check.message for check in run_checks(None, workspace.store.uri, "") if not check.ok)


def contents(client):
    """The experiments that a user sees, and all their runs, deleted ones too."""
    ids = [experiment.experiment_id for experiment in client.search_experiments()]
    return ids, [run.info.run_id for run in client.search_runs(ids, run_view_type=ViewType.ALL)]


def test_a_root_on_our_own_disk_is_refused_before_training_and_leaves_nothing(plain_server, use, first_step, workspace):
    client = use(plain_server.address)
    before = contents(client)
    with pytest.raises(InputError, match=f"Nobody else could load a model from {OWN_DISK}.*\n.*--artifacts-dest"):
        first_step()
    assert "Nobody else could load" in doctors_failures(workspace)
    assert contents(client) == before and not list(Path().iterdir())


@pytest.mark.parametrize("has_runs", [False, True])
def test_an_experiment_from_before_the_server_was_mended_is_refused_until_it_is_renamed(
    mlflow_server, use, first_step, name, has_runs
):
    client = use(mlflow_server)
    experiment = client.create_experiment(name, f"file://{OWN_DISK}")
    if has_runs:
        client.create_run(experiment, tags={"kfvision.training": "1"})
    before = contents(client)
    with pytest.raises(InputError, match=f"rename the experiment '{name}'"):
        first_step()
    client.rename_experiment(experiment, f"{name}-old")
    first_step()
    assert contents(client) == before and not list(Path().iterdir())


def test_a_folder_that_the_server_sees_or_that_is_a_shared_claim_is_accepted(
    plain_server, use, first_step, workspace, name, tmp_path, monkeypatch
):
    client = use(plain_server.address)
    client.create_experiment(name, str(tmp_path / "nfs"))
    first_step()
    TrainingRun(client, workspace, name, "1")
    first_step()
    assert not (tmp_path / "nfs").exists()
    monkeypatch.setenv("KFVISION_SHARED_FOLDERS", f"/mnt/photos:{OWN_DISK}-2")
    assert doctors_failures(workspace)
    monkeypatch.setenv("KFVISION_SHARED_FOLDERS", f"/mnt/photos:{OWN_DISK}")
    assert not doctors_failures(workspace)
    TrainingRun(client, workspace, f"{name}-2", "1")


def test_register_refuses_our_own_disk_when_the_early_check_could_not_run(plain_server, use, new_dataset, name):
    client = use(plain_server.address)
    with pytest.raises(InputError, match="Nobody else could load"):
        register(verdict_on(new_dataset(), name, *POOR))
    assert not client.search_model_versions(f"name = '{name}'") and not list(Path().iterdir())


def test_a_server_that_stores_the_files_itself_passes_and_keeps_no_trace(
    mlflow_server, use, first_step, workspace, name
):
    client = use(mlflow_server)
    experiment = client.create_experiment(name)
    before = contents(client)
    first_step()
    assert not doctors_failures(workspace) and contents(client) == before
    assert not requests.get(f"{mlflow_server}/api/2.0/mlflow-artifacts/artifacts?path={experiment}").json()


@pytest.mark.parametrize(
    ("refused", "status", "expected"),
    [
        ("/mlflow-artifacts/", 500, "--artifacts-destination"),
        ("/", 401, "asks for a login"),
        ("/", 403, "refuses this account"),
    ],
)
def test_a_server_that_takes_no_files_is_refused(
    mlflow_server, use, first_step, monkeypatch, refused, status, expected
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with proxy_to(mlflow_server, lambda _, path: refused in path and status) as address:
        use(address)
        with pytest.raises(InputError, match=expected):
            first_step()


def test_a_server_that_goes_away_during_the_check_is_no_wrong_root(mlflow_server, use, first_step, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    methods = []
    with proxy_to(mlflow_server, lambda method, _: methods.append(method) or ("PUT" in methods and 503)) as address:
        use(address)
        assert first_step().parts and "PUT" in methods


@pytest.mark.parametrize("fault", ["keys", "endpoint"])
def test_a_bucket_that_we_cannot_reach_is_one_message(
    mlflow_server, use, first_step, workspace, name, s3_root, monkeypatch, fault
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    use(mlflow_server).create_experiment(name, s3_root)
    with monkeypatch.context() as wrong:
        wrong.setattr("boto3.DEFAULT_SESSION", None)
        wrong.setenv("MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE", "path")  # so that MLflow takes no client from its cache
        if fault == "keys":
            wrong.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")
        else:
            wrong.setenv("MLFLOW_S3_ENDPOINT_URL", f"http://me:hunter2@127.0.0.1:{free_port()}")
        with pytest.raises(InputError, match=f"cannot be stored in {s3_root}.*\n.*MLFLOW_S3_ENDPOINT_URL") as early:
            first_step()
        with pytest.raises(KfvisionError, match="MLflow at") as late, connect(workspace) as client:
            TrainingRun(client, workspace, name, "1").log_documents({"recipe.json": {}})
    assert "hunter2" not in f"{early.value} {late.value}"
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    first_step()
    assert not download(s3_root)


def test_a_frozen_server_stops_no_training_and_is_given_up_with_a_note(
    plain_server, use, first_step, workspace, monkeypatch, capsys
):
    use(plain_server.address)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.killpg(plain_server.pid, signal.SIGSTOP)
    try:
        assert first_step().parts
        capsys.readouterr()
        with (
            pytest.raises(KfvisionError, match="timed out"),
            connect(workspace) as client,
        ):
            Registry(client, "pets").champion()
    finally:
        os.killpg(plain_server.pid, signal.SIGCONT)
    assert capsys.readouterr().err == f"MLflow at {plain_server.address} does not answer. Trying again.\n"


def test_by_default_all_tries_of_a_request_end_within_two_minutes(workspace, monkeypatch):
    from mlflow import environment_variables as settings

    for variable in (settings.MLFLOW_HTTP_REQUEST_TIMEOUT, settings.MLFLOW_HTTP_REQUEST_MAX_RETRIES):
        monkeypatch.delenv(variable.name, raising=False)
    with connect(workspace):
        retries = settings.MLFLOW_HTTP_REQUEST_MAX_RETRIES.get()
        pauses = settings.MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR.get() * (2**retries - 1)
        assert (retries + 1) * settings.MLFLOW_HTTP_REQUEST_TIMEOUT.get() + pauses < 120


def test_a_large_file_may_take_longer_than_a_question(mlflow_server, use, workspace, name, tmp_path, monkeypatch):
    from kfvision.registry.artifacts import download as download_folder

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_bytes(weights := os.urandom(20_000_000))
    with proxy_to(mlflow_server, lambda _, path: time.sleep(2.5 * path.endswith("/weights"))) as address:
        use(address)
        with connect(workspace) as client:
            source = TrainingRun(client, workspace, name, "1").log_model(tmp_path / "model")
            assert Path(download_folder(client, source, str(tmp_path / "copy")), "weights").read_bytes() == weights
    assert os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "2"


@pytest.mark.long
def test_what_is_made_through_ui_stays_in_the_workspace(workspace, use):
    with connect(workspace):
        port = free_port()
    with serving([KFVISION, "ui", "--workspace", workspace.store.uri, "--port", port], port, "/health") as server:
        client = use(server.address)
        client.log_text(client.create_run(client.create_experiment("by hand")).info.run_id, "kept", "note.txt")
    assert list(Path(workspace.store.uri).rglob("note.txt")) and not list(Path().iterdir())


def test_a_refusal_means_no_champion_only_if_the_model_was_not_there(mlflow_server, use, workspace, name):
    """With `default_permission = NO_PERMISSIONS`, MLflow refuses others' models and missing ones alike."""
    with proxy_to(mlflow_server, lambda _, path: "/alias" in path and 403) as address:
        use(address)
        with connect(workspace) as client:
            assert Registry(client, name).champion() is None
        with pytest.raises(KfvisionError, match="403"), connect(workspace) as client:
            Registry(client, name).champion()
