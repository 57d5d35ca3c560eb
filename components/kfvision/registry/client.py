"""The connection to MLflow: the server or database in MLFLOW_TRACKING_URI, or else SQLite in the workspace."""

import logging
import os
import re
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from http import HTTPStatus
from typing import TYPE_CHECKING, TypeVar

from kfvision.errors import InputError, KfvisionError, without_secrets
from kfvision.registry.database import DATABASE, empty_database, point_at, sqlite_file, sqlite_uri, workspace_around
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)


# MERGED: How long MLflow is waited for, and the note that says so.

TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# A server is silent while it passes a file to or from its own bucket. This is the lowest speed that is waited for.
_BYTES_PER_S = 1_000_000

T = TypeVar("T")


def timeout_s() -> int:
    """For one try of one request."""
    return int(os.environ[TIMEOUT])


@contextmanager
def allowing_for(largest_file_bytes: int) -> Iterator[None]:
    usual_s = timeout_s()
    os.environ[TIMEOUT] = str(usual_s + largest_file_bytes // _BYTES_PER_S)
    try:
        yield
    finally:
        os.environ[TIMEOUT] = str(usual_s)


def within(seconds: float, call: Callable[[], T]) -> T:
    """For clients whose patience cannot be set through MLflow. A call that is late is left to end by itself."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)  # an executor's thread would hold up the process's end
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:.0f} s")
    return outcome.result()


@contextmanager
def noting_retries(address: str) -> Iterator[None]:
    """MLflow's requests are retried inside urllib3, which tells only its log."""
    logger, handler = logging.getLogger("urllib3.connectionpool"), _RetryNote(address)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _RetryNote(logging.Handler):
    def __init__(self, address: str) -> None:
        super().__init__(logging.WARNING)
        self._address, self._has_noted = address, False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not self._has_noted and message.startswith("Retrying") and "/mlflow" in message:
            self._has_noted = True
            log.info(f"MLflow at {self._address} does not answer. Trying again.")


# MERGED: (the main part)

ARTIFACTS = "artifacts"  # beside a workspace's database
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # with MLflow's seven, a closed port holds one call for four minutes
    TIMEOUT: "20",  # with MLflow's 120, a frozen server holds one call for eight minutes
}
_LOGIN_REMEDY = (
    "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN. On a cluster, steps read "
    "them from the Secret in the chart's mlflow.existingSecret. The chart's own server has its login there too, or "
    "else in the Secret kfvision-mlflow: `helm get notes kfvision` shows how to read it, and `helm upgrade` replaces "
    "a lost one."
)
_SECRET_IN_QUERY = re.compile(r"(?i)([?&][\w-]*(?:password|pwd|token|credential|signature|sig|odbc_connect)=)[^&\s]+")


def server_uri() -> str | None:
    """The variable as it is written. It may name a database, also the workspace's own."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def outside_uri(workspace: Workspace) -> str | None:
    """The variable, unless it is just a name for the workspace's own database."""
    uri = server_uri()
    if uri and workspace.store.is_local and (file := sqlite_file(uri)):
        return None if file == workspace.mlflow().local_path(DATABASE).resolve() else uri
    return uri


def tracking_uri(workspace: Workspace) -> str:
    check_has_somewhere_to_track(workspace)
    return outside_uri(workspace) or sqlite_uri(workspace.mlflow().local_path(DATABASE))


def has_registry(workspace: Workspace) -> bool:
    return outside_uri(workspace) is not None or workspace.mlflow().exists(DATABASE)


def check_has_somewhere_to_track(workspace: Workspace) -> None:
    if not server_uri() and not workspace.store.is_local:
        raise InputError(
            f"The workspace {workspace.store.uri} is no local folder, so it needs an MLflow server. "
            "Set MLFLOW_TRACKING_URI (on a cluster, the chart's mlflow.trackingUri or mlflow.server.enabled)."
        )


def database_owner(workspace: Workspace) -> Workspace | None:
    """The workspace whose database is the registry: this one, or another that the variable leads into."""
    if not (uri := outside_uri(workspace)):
        return workspace
    file = sqlite_file(uri)
    return workspace_around(file) if file else None


def set_quiet_defaults() -> None:
    """MLflow reads these when it is imported."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("alembic").setLevel(logging.ERROR)


@contextmanager
def connect(workspace: Workspace, quiet: bool = False) -> Iterator["MlflowClient"]:
    """A client of the workspace's registry, which is created or mended if it is the workspace's own database."""
    uri = tracking_uri(workspace)
    if not has_registry(workspace):
        _create_database(workspace)
    follow_workspace(workspace)
    with connect_to(uri, quiet) as client:
        yield client


@contextmanager
def connect_to(uri: str, quiet: bool = False) -> Iterator["MlflowClient"]:
    """Any of MLflow's failures inside the block becomes one message, with no credentials in it."""
    set_quiet_defaults()
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException
    from requests import RequestException

    try:
        with nullcontext() if quiet else noting_retries(shown(uri)):
            yield MlflowClient(uri, uri)
    except KfvisionError:
        raise
    except Exception as error:
        if not isinstance(error, MlflowException | RequestException) and not _came_through_mlflow(error):
            raise
        if is_refused_login(error):
            raise _refused_login(uri) from None
        remedy = "Check MLFLOW_TRACKING_URI and the server, then run again: finished work is kept."
        message = shown(f"MLflow at {uri} failed: {error}")
        raise KfvisionError(message + (f"\n{remedy}" if uri == server_uri() else "")) from None


def is_refused_login(error: Exception) -> bool:
    """An artifact's transfer fails with the error of `requests`, and every other call with MLflow's."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == HTTPStatus.UNAUTHORIZED or getattr(error, "error_code", "") == "UNAUTHENTICATED"


def _refused_login(uri: str) -> InputError:
    names = "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"
    given = " and ".join(name for name in names if os.environ.get(name))
    return InputError(
        f"MLflow at {shown(uri)} "
        + (f"refuses the login in {given}.\n" if given else "asks for a login.\n")
        + _LOGIN_REMEDY
    )


def shown(address_or_error: object) -> str:
    """Short, and without the secrets that the address of a database or a signed request can hold."""
    return _SECRET_IN_QUERY.sub(r"\1***", without_secrets(str(address_or_error)))[:600]


def follow_workspace(workspace: Workspace) -> None:
    if (owner := database_owner(workspace)) and owner.mlflow().exists(DATABASE):
        point_at(owner.mlflow().local_path(DATABASE), owner.mlflow().local_path(ARTIFACTS))


def _came_through_mlflow(error: Exception) -> bool:
    """MLflow passes on the errors of each artifact store and database: botocore's, an OSError and so on."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("mlflow.") for module in modules)


def _create_database(workspace: Workspace) -> None:
    set_quiet_defaults()
    store = workspace.mlflow()
    with store.lock("create.lock"):
        if not store.exists(DATABASE):
            store.write(DATABASE, empty_database())
