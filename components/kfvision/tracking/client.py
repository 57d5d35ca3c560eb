"""The connection to MLflow: the server in MLFLOW_TRACKING_URI, or else SQLite in the workspace."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kfvision.errors import InputError, KfvisionError, without_secrets
from kfvision.tracking.database import empty_database, sqlite_uri
from kfvision.tracking.relocation import point_at
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DATABASE = "mlflow.db"
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # with MLflow's seven, a closed port holds one call for four minutes
}


def server_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri(workspace: Workspace) -> str:
    check_has_somewhere_to_track(workspace)
    return server_uri() or sqlite_uri(workspace.mlflow().local_path(_DATABASE))


def has_registry(workspace: Workspace) -> bool:
    return server_uri() is not None or workspace.mlflow().exists(_DATABASE)


def check_has_somewhere_to_track(workspace: Workspace) -> None:
    if not server_uri() and not workspace.store.is_local:
        raise InputError(
            f"The workspace {workspace.store.uri} is no local folder, so it needs an MLflow server. "
            "Set MLFLOW_TRACKING_URI (on a cluster, the chart's mlflow.trackingUri or mlflow.server.enabled)."
        )


def set_quiet_defaults() -> None:
    """MLflow reads these when it is imported."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("alembic").setLevel(logging.ERROR)


@contextmanager
def connect(workspace: Workspace) -> Iterator["MlflowClient"]:
    """A client. Any of MLflow's failures inside the block becomes one message, with no credentials in it."""
    set_quiet_defaults()
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException
    from requests import RequestException

    uri = tracking_uri(workspace)
    try:
        if not has_registry(workspace):
            _create_database(workspace)
        follow_workspace(workspace)
        yield MlflowClient(uri, uri)
    except (MlflowException, RequestException) as error:  # an artifact's upload raises the latter
        remedy = "Check MLFLOW_TRACKING_URI and the server, then run again: finished work is kept."
        message = without_secrets(f"MLflow at {uri} failed: {error}")[:600]
        raise KfvisionError(message + (f"\n{remedy}" if server_uri() else "")) from None


def follow_workspace(workspace: Workspace) -> None:
    if not server_uri():
        point_at(workspace.mlflow().local_path(_DATABASE), workspace.mlflow().local_path("artifacts"))


def _create_database(workspace: Workspace) -> None:
    store = workspace.mlflow()
    with store.lock("create.lock"):
        if not store.exists(_DATABASE):
            store.write(_DATABASE, empty_database())
