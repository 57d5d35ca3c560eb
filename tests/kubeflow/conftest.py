"""What the suite needs of its environment is in docs/cluster.md."""

import base64
import contextlib
import os
import subprocess
import uuid

import pytest
from kubeflow.chart import install
from kubeflow.kubeflow_site import Site

from doc_commands import follow
from helpers import free_port, serving
from webhook_receiver import receiving_posts


def pytest_sessionstart(session):
    """Once for all of xdist's workers, which inherit the environment."""
    if not session.config.getoption("--kubeflow") or "PYTEST_XDIST_WORKER" in os.environ:
        return
    if missing := [name for name in ("NAMESPACE", "KF_PIPELINES_ENDPOINT", "S3") if not os.environ.get(name)]:
        pytest.exit(f"Set {', '.join(missing)}. See docs/cluster.md.", 2)
    site, stack = Site(), contextlib.ExitStack()
    session.config.add_cleanup(stack.close)
    if os.environ.get("VALUES"):
        if site.is_the_test_node:
            url, posts = stack.enter_context(receiving_posts(os.environ["NODE_ADDRESS"]))
            os.environ.update(WEBHOOK_URL=url, WEBHOOK_POSTS=str(posts))
            _let_the_owner_make_the_runtime(site)
        install(site)
    if "MLFLOW_TRACKING_URI" not in os.environ:
        stack.enter_context(_reaching_the_charts_mlflow(site))


def _let_the_owner_make_the_runtime(site):
    rights = ["kubectl", "auth", "can-i", "create", "trainingruntimes.trainer.kubeflow.org", "-n", site.namespace]
    if subprocess.run(rights, capture_output=True).returncode and "trainjobs" in site.kubectl("api-resources"):
        owner = site.kubectl("auth", "whoami", "-o", "jsonpath={.status.userInfo.username}")
        as_admin = os.environ | {"KUBECONFIG": os.environ["ADMIN_KUBECONFIG"]}
        follow("docs/cluster.md", "create clusterrole", {"owner@example.com": owner}, env=as_admin)


@contextlib.contextmanager
def _reaching_the_charts_mlflow(site):
    references = [one["valueFrom"] for one in site.settings["env"] if one["name"] == "MLFLOW_TRACKING_PASSWORD"]
    secret = site.get("secret", references[0]["secretKeyRef"]["name"])
    os.environ.update({key: base64.b64decode(value).decode() for key, value in secret["data"].items()})
    port = free_port()
    forward = ["kubectl", "port-forward", "-n", site.namespace, "service/kfvision-mlflow", f"{port}:5000"]
    with serving(forward, port, "/health", stdout=subprocess.DEVNULL) as server:
        os.environ["MLFLOW_TRACKING_URI"] = server.address
        yield


@pytest.fixture(scope="session")
def site():
    return Site()


@pytest.fixture
def name():
    """For a model, and for its folder in the bucket."""
    return f"kfvision-test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def folder(name):
    return f"{os.environ['S3'].rstrip('/')}/{name}"


@pytest.fixture
def pipeline_file(site, tmp_path):
    text = site.kubectl("get", "configmap", "kfvision-pipeline", "-o", r"jsonpath={.data.pipeline\.yaml}")
    (tmp_path / "pipeline.yaml").write_text(text)
    return tmp_path / "pipeline.yaml"
