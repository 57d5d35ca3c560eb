"""MLflow's server on the workspace's database, for this machine only."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time

from kfvision.errors import InputError, KfvisionError, without_secrets
from kfvision.registry.artifacts import own_root
from kfvision.registry.client import (
    default_settings,
    follow_workspace,
    has_runs,
    registry_apart,
    server_uri,
    shown,
    tracking_uri,
)
from kfvision.registry.database import is_database
from kfvision.registry.databricks import tracks_on_databricks
from kfvision.storage import open_store
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"


def serve(workspace_uri: str, port: int) -> None:
    """Serves until it is stopped."""
    workspace = Workspace(open_store(workspace_uri))
    uri, registry = server_uri(), registry_apart()
    if tracks_on_databricks():
        log.info("Your runs are on Databricks. Open them there, under Experiments.")
        return
    if registry and not is_database(registry):
        log.info("Your models are in the registry at %s", shown(registry))
    if uri and uri.startswith(("http://", "https://")):
        log.info("Your runs are on the server in MLFLOW_TRACKING_URI. Open %s", without_secrets(uri))
        return
    if not has_runs(workspace):
        raise InputError(f"The workspace {workspace.store.uri} has no runs. Give the --workspace of a run.")
    _check_is_free(port)
    follow_workspace(workspace)

    # The URI may hold a password, so it goes through the environment and not the command line.
    settings = {"MLFLOW_BACKEND_STORE_URI": tracking_uri(workspace), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    if registry and is_database(registry):
        settings["MLFLOW_REGISTRY_STORE_URI"] = registry
    if root := own_root(workspace):  # or what is made in the browser would store its files in the current folder
        settings |= {"MLFLOW_DEFAULT_ARTIFACT_ROOT": root, "MLFLOW_ARTIFACTS_DESTINATION": root}
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"]
    log_path = workspace.logs().local_path("ui.log")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with default_settings, log_path.open("wb") as file:
        server = subprocess.Popen(command, env=os.environ | settings, stdout=file, stderr=file, start_new_session=True)
    try:
        log.info("Starting MLflow.")
        while server.poll() is None and not _answers(port):
            time.sleep(0.2)
        if server.poll() is None:
            log.info("Open http://%s:%d in a browser. Ctrl-C stops the server.", _HOST, port)
        server.wait()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)  # MLflow serves from a child process
        server.wait()
    raise KfvisionError(f"MLflow's server ended by itself. Its log is {log_path}")


def _check_is_free(port: int) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise InputError(
            f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from error


def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
