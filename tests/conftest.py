import functools
import itertools
import os
import shutil
import sys
import uuid

import pytest

from helpers import SHARED_DATA, TOOLS, free_port, prepared, serving, tiny_task, write_shapes

_USERS_SETTINGS = ("MLFLOW_", "KFVISION_", "AWS_", "OBS_", "S3_", "MA_", "VC_", "KF_PIPELINES_", "KUBERNETES_")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as a failed one")
    parser.addoption("--kubeflow", action="store_true", help="use the Kubeflow that the environment names")


def pytest_configure(config):
    if not config.getoption("--kubeflow"):
        for name in [name for name in os.environ if name.startswith(_USERS_SETTINGS)]:
            del os.environ[name]
        os.environ.update(
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            AWS_EC2_METADATA_DISABLED="true",
            AWS_METADATA_ENDPOINT="http://127.0.0.1:1",  # obstore does not read the switch above
            NO_PROXY="127.0.0.1,localhost",
        )
        if "NODE_ADDRESS" not in os.environ:
            os.environ["KUBECONFIG"] = os.devnull
    if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin on a shared core are several times slower
        os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="true")


def pytest_itemcollected(item):
    """A bucket's fixture brings the mark, since CI has the servers anyway, and would not notice a missing one."""
    if {"bucket_server", "minio", "seaweedfs"} & set(item.fixturenames):
        item.add_marker(pytest.mark.tools)


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared_data") and not SHARED_DATA.is_dir():
        pytest.skip(f"needs {SHARED_DATA.parent}")
    if item.get_closest_marker("packaging") and not shutil.which("git"):
        pytest.skip("needs git")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    if item.get_closest_marker("tools") and not all((TOOLS / name).exists() for name in ("minio", "weed")):
        pytest.skip("needs MinIO, SeaweedFS and helm, which tests/cluster/install.sh installs")
    if item.get_closest_marker("cluster") and "NODE_ADDRESS" not in os.environ:
        pytest.skip("needs the node that `make test-cluster` starts")
    if item.get_closest_marker("kubeflow") and not item.config.getoption("--kubeflow"):
        pytest.skip("needs a real Kubeflow, and `make test-kubeflow`")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["KFVISION_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def one_empty_database():
    """MLflow's migrations take over a second, so this process runs them for its first workspace only."""
    from kfvision.registry import client

    client.empty_database = functools.cache(client.empty_database)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    from s3_server import running_minio

    with running_minio(tmp_path_factory.mktemp("minio")) as settings:
        yield settings


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    from s3_server import running_seaweedfs

    with running_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as settings:
        yield settings


@pytest.fixture
def bucket_server(request):
    """MinIO, unless the test is marked `on_both_servers`."""
    return request.getfixturevalue(getattr(request, "param", "minio"))


@pytest.fixture
def s3_root(bucket_server, monkeypatch, tmp_path):
    """An empty folder in a real server."""
    for name, value in (bucket_server | {"KFVISION_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return f"s3://tests/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def proxy(s3_root, bucket_server, monkeypatch):
    """All requests to that server go through it."""
    from s3_proxy import Proxy

    with Proxy(bucket_server["AWS_ENDPOINT_URL"]) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.address)
        yield server


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    port, settings = free_port(), os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    folder = tmp_path_factory.mktemp("mlflow")
    with serving(
        [*command, "--backend-store-uri", "sqlite:///db"], port, "/health", cwd=folder, env=settings
    ) as server:
        yield server.address


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """120 pictures in three class folders. Do not change them."""
    return write_shapes(tmp_path_factory.mktemp("shapes"), 40)


@pytest.fixture(scope="session")
def prepared_workspace(shapes, tmp_path_factory):
    return prepared(tiny_task(), shapes, tmp_path_factory.mktemp("prepared"))[0]


@pytest.fixture
def new_dataset(prepared_workspace, tmp_path):
    """Each call gives the shapes, prepared, in a workspace of their own."""
    from kfvision.data.prepared.manifest import Dataset

    numbers = itertools.count()

    def copy():
        workspace = shutil.copytree(prepared_workspace.workspace.store.uri, tmp_path / f"ws{next(numbers)}")
        return Dataset.open(str(workspace / "datasets" / prepared_workspace.id))

    return copy
