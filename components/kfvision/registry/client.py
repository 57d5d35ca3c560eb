"""The connection to MLflow: the server or database in MLFLOW_TRACKING_URI, or else SQLite in the workspace.

That place also holds the registry, unless MLFLOW_REGISTRY_URI names another.
"""

import logging
import os
import re
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING, TypeVar

from kfvision.errors import InputError, KfvisionError, without_secrets
from kfvision.registry.database import (
    DATABASE,
    empty_database,
    relocate_if_moved,
    sqlite_file,
    sqlite_uri,
    workspace_around,
)
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

ARTIFACTS = "artifacts"  # beside a workspace's database
UNITY_CATALOG = "databricks-uc"

_REGISTRY = "MLFLOW_REGISTRY_URI"
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",  # MLflow would keep each database open until the process ends
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # with MLflow's seven, a closed port holds one call for four minutes
    _TIMEOUT: "20",  # with MLflow's 120, a frozen server holds one call for eight minutes
}
# A server is silent while it passes a file to or from its own bucket. This is the lowest speed that is waited for.
_BYTES_PER_S = 1_000_000
_LOGIN_REMEDY = (
    "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN. On a cluster, steps read "
    "them from the Secret in the chart's mlflow.existingSecret. The chart's own server has its login there too, or "
    "else in the Secret kfvision-mlflow: `helm get notes kfvision` shows how to read it, and `helm upgrade` replaces "
    "a lost one."
)
_SECRET_IN_QUERY = re.compile(r"(?i)([?&][\w-]*(?:password|pwd|token|credential|signature|sig|odbc_connect)=)[^&\s]+")

T = TypeVar("T")


@contextmanager
def connect(workspace: Workspace, quiet: bool = False) -> Iterator["MlflowClient"]:
    """A client of the workspace's registry, which is created or mended if it is the workspace's own database."""
    uri = tracking_uri(workspace)
    if not has_runs(workspace):
        _create_database(workspace)
    follow_workspace(workspace)
    with connect_to(uri, quiet) as client:
        yield client


@contextmanager
def connect_to(uri: str, quiet: bool = False) -> Iterator["MlflowClient"]:
    """Any of MLflow's failures inside the block becomes one message, with no credentials in it.

    The client has its own addresses, so MLflow's global ones and the caller's active run stay as they are.
    """
    registry = registry_apart()
    place = shown(uri) + (f" or its registry at {shown(registry)}" if registry else "")
    with using_mlflow(), ExitStack() as stack:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException
        from requests import RequestException

        if not quiet:
            retries, note = logging.getLogger("urllib3.connectionpool"), _RetryNote(place)
            retries.addHandler(note)
            stack.callback(retries.removeHandler, note)
        try:
            yield MlflowClient(uri, registry or uri)
        except KfvisionError:
            raise
        except Exception as error:
            if not isinstance(error, MlflowException | RequestException) and not _came_through_mlflow(error):
                raise
            if is_refused_login(error):
                raise _refused_login(place) from None
            suspects = (
                f"MLFLOW_TRACKING_URI, {_REGISTRY} and the servers"
                if registry
                else "MLFLOW_TRACKING_URI and the server"
            )
            remedy = f"Check {suspects}, then run again: finished work is kept."
            message = shown(f"MLflow at {place} failed: {error}")
            raise KfvisionError(message + (f"\n{remedy}" if registry or uri == server_uri() else "")) from None


def server_uri() -> str | None:
    """The variable as it is written. It may name a database, also the workspace's own."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def registry_apart() -> str | None:
    """The registry's address, unless the registry is where the runs are."""
    tracking, uri = server_uri(), os.environ.get(_REGISTRY)
    if not uri:  # this is MLflow's own default
        return tracking.replace("databricks", UNITY_CATALOG, 1) if tracking and is_of("databricks", tracking) else None
    if is_of("databricks", uri) or uri.startswith("uc:"):
        raise InputError(
            f"{_REGISTRY} is {shown(uri)}, where MLflow has no aliases, so a model could have no champion. "
            f"Set it to {UNITY_CATALOG} or to an MLflow server."
        )
    if not tracking:
        raise InputError(
            f"{_REGISTRY} is set, but MLFLOW_TRACKING_URI is not. Set that too, to where the models' runs are kept, "
            f"or unset {_REGISTRY} to use the workspace's own registry."
        )
    file = sqlite_file(uri, _REGISTRY)
    if uri.rstrip("/") == tracking.rstrip("/") or (file and file == sqlite_file(tracking)):
        return None
    if not re.match(rf"{UNITY_CATALOG}$|arn:|(?!file:)[\w+-]+://", uri):  # MLflow would take it for a folder
        raise InputError(f"{_REGISTRY} names no registry. Write https://HOST, a database's URI, or {UNITY_CATALOG}.")
    return uri


def is_of(service: str, uri: str | None) -> bool:
    """MLflow names Databricks by a word, which a profile may follow."""
    return (uri or "").partition("://")[0] == service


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
    return registry_apart() is not None or has_runs(workspace)


def has_runs(workspace: Workspace) -> bool:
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


def follow_workspace(workspace: Workspace) -> None:
    """Mend the paths in the registry, if it is the database of a workspace that has been moved."""
    owner = database_owner(workspace)
    if owner and owner.mlflow().exists(DATABASE):
        relocate_if_moved(owner.mlflow().local_path(DATABASE), owner.mlflow().local_path(ARTIFACTS))


class _DefaultSettings:
    """MLflow reads its settings only from os.environ, so ours are there for as long as any thread is in this block.

    A variable that the user has set is left as it is.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._users = 0
        self._added: set[str] = set()

    def __enter__(self) -> None:
        with self.lock:
            self._users += 1
            missing = _DEFAULTS.keys() - os.environ.keys()
            if {"MLFLOW_SQLALCHEMYSTORE_POOL_SIZE", "MLFLOW_SQLALCHEMYSTORE_MAX_OVERFLOW"} & os.environ.keys():
                missing.discard("MLFLOW_SQLALCHEMYSTORE_POOLCLASS")  # the user wants a pool
            os.environ.update({name: _DEFAULTS[name] for name in missing})
            self._added |= missing

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self._users -= 1
            if self._users == 0:
                for name in self._added:
                    if os.environ.get(name) == _DEFAULTS[name]:
                        del os.environ[name]
                self._added.clear()


default_settings = _DefaultSettings()


@contextmanager
def using_mlflow() -> Iterator[None]:
    """Inside the block, MLflow has our default settings, and logs only errors unless MLFLOW_LOGGING_LEVEL is set."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or "MLFLOW_LOGGING_LEVEL" in os.environ

    with default_settings, ExitStack() as stack:
        import mlflow  # the import makes its handler, which Alembic's log shares

        for handler in logging.getLogger(mlflow.__name__).handlers:
            handler.addFilter(is_wanted)
            stack.callback(handler.removeFilter, is_wanted)
        yield


def timeout_s() -> int:
    """For one try of one request."""
    return int(os.environ.get(_TIMEOUT, _DEFAULTS[_TIMEOUT]))


@contextmanager
def allowing_for(largest_file_bytes: int) -> Iterator[None]:
    """Give each request the time that a file of this size needs on top."""

    def add(seconds: int) -> None:
        with default_settings.lock:
            os.environ[_TIMEOUT] = str(timeout_s() + seconds)

    extra_s = largest_file_bytes // _BYTES_PER_S
    with default_settings:
        add(extra_s)
        try:
            yield
        finally:
            add(-extra_s)


def in_thread(call: Callable[[], T], seconds: float | None = None) -> T:
    """Wait for the call on a new thread. One that takes longer than `seconds` is left to end by itself."""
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


def shown(address_or_error: object) -> str:
    """Short, and without the secrets that the address of a database or a signed request can hold."""
    return _SECRET_IN_QUERY.sub(r"\1***", without_secrets(str(address_or_error)))[:600]


def is_refused_login(error: Exception) -> bool:
    """An artifact's transfer fails with the error of `requests`, and every other call with MLflow's."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == HTTPStatus.UNAUTHORIZED or getattr(error, "error_code", "") == "UNAUTHENTICATED"


def _refused_login(place: str) -> InputError:
    names = "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"
    given = " and ".join(name for name in names if os.environ.get(name))
    return InputError(
        f"MLflow at {place} "
        + (f"refuses the login in {given}.\n" if given else "asks for a login.\n")
        + _LOGIN_REMEDY
        + (" Databricks takes DATABRICKS_HOST and DATABRICKS_TOKEN." if is_of(UNITY_CATALOG, registry_apart()) else "")
    )


def _came_through_mlflow(error: Exception) -> bool:
    """MLflow passes on the errors of each artifact store and database: botocore's, an OSError and so on."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("mlflow.") for module in modules)


def _create_database(workspace: Workspace) -> None:
    store = workspace.mlflow()
    with using_mlflow(), store.lock("create.lock"):
        if not store.exists(DATABASE):
            store.write(DATABASE, empty_database())


class _RetryNote(logging.Handler):
    """MLflow's requests are retried inside urllib3, which tells only its log."""

    def __init__(self, address: str) -> None:
        super().__init__(logging.WARNING)
        self._address, self._has_noted = address, False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not self._has_noted and message.startswith("Retrying") and "/mlflow" in message:
            self._has_noted = True
            log.info("MLflow at %s does not answer. Trying again.", self._address)
