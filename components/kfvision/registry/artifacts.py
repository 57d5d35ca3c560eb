"""Where a run's files go, and the proof that others will find them there.

A server chooses the place. With a bare database MLflow would choose ./mlruns, so kfvision chooses.
"""

import os
import shutil
import sqlite3
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from kfvision.errors import InputError, KfvisionError, Unavailable
from kfvision.registry.client import (
    ARTIFACTS,
    allowing_for,
    connect,
    database_owner,
    in_thread,
    is_refused_login,
    registry_apart,
    shown,
    timeout_s,
    tracking_uri,
    using_mlflow,
)
from kfvision.registry.database import DATABASE, is_database, point_run_at, sqlite_file
from kfvision.registry.databricks import FOLDER, check_name, experiment_name, tracks_on_databricks
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, RunInfo
    from mlflow.store.artifact.artifact_repo import ArtifactRepository

SHARED_FOLDERS = "KFVISION_SHARED_FOLDERS"  # the chart sets it to the places of its claims

_FIRST_ANSWER_S = 10  # a training does not wait for MLflow
_EXPERIMENT_QUERY = "SELECT artifact_location, experiment_id FROM experiments WHERE name = :name"


def own_root(workspace: Workspace) -> str | None:
    """Beside a SQLite file, or in the workspace for a database server. None if MLflow's server chooses."""
    uri = tracking_uri(workspace)
    if not is_database(uri):
        return None
    owner = database_owner(workspace)
    if not owner and (file := sqlite_file(uri)):
        return _beside(file).as_uri()
    store = (owner or workspace).mlflow()
    if store.is_local:
        return store.local_path(ARTIFACTS).as_uri()
    if not store.uri.startswith("s3://"):
        raise InputError(
            f"MLFLOW_TRACKING_URI names a database, and MLflow cannot keep models in {workspace.store.uri}. "
            "Set it to an MLflow server."
        )
    return store.uri_of(ARTIFACTS)


def _root_to_use(workspace: Workspace, given: str, experiment_id: str) -> str:
    """The root that an experiment has, unless it is an accident of where MLflow was once started."""
    ours = own_root(workspace)
    if ours is None:
        return given
    path = folder_of(given)
    if path is None:
        return ours if given.startswith("mlflow-artifacts:") else given  # only a server can follow that address
    if not path.is_absolute() or path.parent.name == "mlruns":
        return ours
    if database_owner(workspace):
        return ours if path.name == experiment_id else given  # MLflow's defaults end in the id
    if file := sqlite_file(tracking_uri(workspace)):
        return ours if path.name == _beside(file).name else given  # the file may have been moved since
    return given if _is_shared(path) else ours


def artifact_uri_of(workspace: Workspace, run: "RunInfo") -> str:
    """Gives the run's artifact URI, mended if need be. Old files are copied and not moved: a version may name them."""
    suffix = f"/{run.run_id}/artifacts"
    given = str(run.artifact_uri).removesuffix(suffix)
    root = _root_to_use(workspace, given, run.experiment_id)
    if root == given:
        return str(run.artifact_uri)
    old, new = folder_of(run.artifact_uri), folder_of(root + suffix)
    try:
        if old and old.is_dir() and new:
            shutil.copytree(old, new, dirs_exist_ok=True)
        elif old and old.is_dir():
            _repository_at(root + suffix).log_artifacts(str(old))
    except OSError as error:
        raise KfvisionError(f"The run's files in {old} cannot be copied to {new or root}: {error}") from None
    point_run_at(tracking_uri(workspace), run.run_id, root + suffix)
    return root + suffix


def check_artifacts(workspace: Workspace, name: str = "") -> str:
    """Gives the root of the model's experiment, or that of a new one. If MLflow cannot be asked: `Unavailable`."""
    registry = registry_apart()
    if name:
        check_name(name)
    root = _check_root(workspace, name)
    if registry:
        _check_registry(workspace, registry)
    return root


def _check_registry(workspace: Workspace, uri: str) -> None:
    with connect(workspace, quiet=True) as client:
        try:
            in_thread(lambda: client.search_registered_models(max_results=1), _FIRST_ANSWER_S)
        except Exception as error:
            if is_refused_login(error):
                raise  # `connect` explains it
            message = shown(f"The registry at {shown(uri)} failed: {error}") + "\nCheck MLFLOW_REGISTRY_URI."
            if getattr(error, "error_code", "") in ("PERMISSION_DENIED", "FEATURE_DISABLED"):
                raise InputError(message) from None
            raise Unavailable(message) from None


def _check_root(workspace: Workspace, name: str) -> str:
    if ours := own_root(workspace):
        found = _experiment_in_database(workspace, name)
        root = _root_to_use(workspace, *found) if found else ours
        _check_can_write(root, "" if root == ours else name)
        return root
    with connect(workspace, quiet=True) as client:
        try:
            _check_answers(client)
            return _check_server(client, name)
        except InputError:
            raise
        except Exception as error:
            if is_refused_login(error):
                raise  # `connect` explains it
            if getattr(error, "error_code", "") == "PERMISSION_DENIED":
                raise InputError(
                    f"MLflow at {shown(client.tracking_uri)} refuses this account: {shown(error)}\n"
                    "Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN. The "
                    "account needs the right to edit or create the model's experiment. Or choose another --name."
                ) from None
            if tracks_on_databricks() and getattr(error, "error_code", "") in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                raise InputError(f"Databricks refuses an experiment: {shown(error)}\nCheck {FOLDER}.") from None
            raise Unavailable(shown(f"MLflow at {client.tracking_uri} failed: {error}")) from None


def check_run(client: "MlflowClient", run_id: str, artifact_uri: str, name: str) -> None:
    """Before files go into a run. In a bucket or on the server, a failure will show by itself; in a folder it won't."""
    if not _needs_the_servers_word(client, artifact_uri):
        return
    root = artifact_uri.removesuffix(f"/{run_id}/artifacts")
    folder = folder_of(artifact_uri)
    assert folder
    if not folder.is_absolute():
        raise _not_shared(root, name, "It depends on the current folder")
    try:
        with _probe_in(folder) as subfolder:
            # The client's own list_artifacts would look at our disk.
            listing = _ask(client, "/api/2.0/mlflow/artifacts/list", params={"run_id": run_id, "path": subfolder})
    except _ProbeFailed as error:
        raise _not_shared(root, name, f"It cannot be written here ({error})") from None
    if not listing.get("files"):
        raise _not_shared(root, name, "The server does not see what is written there from here")


def download(client: "MlflowClient", uri: str, folder: str, largest_in: str = "") -> str:
    """Gives the path of the copy in `folder`. The largest file lies directly in `uri`, or in its part `largest_in`."""
    from mlflow.artifacts import download_artifacts

    with allowing_for(largest_size(client, uri, largest_in)):
        return download_artifacts(uri, dst_path=folder, tracking_uri=client.tracking_uri)


def largest_size(client: "MlflowClient", uri: str, part: str = "") -> int:
    """In bytes, of the files that lie directly in that part."""
    files = _repository_at(uri, client.tracking_uri).list_artifacts(part or None)
    return max((file.file_size or 0 for file in files), default=0)


def folder_of(location: str) -> Path | None:
    """The path at which MLflow's client itself would write. None for a bucket or a server."""
    parts = urlsplit(location)
    if parts.scheme not in ("", "file"):
        return None
    return Path(unquote(parts.path if parts.scheme else location, errors="surrogateescape"))


def _is_shared(path: Path) -> bool:
    folders = [Path(folder).resolve() for folder in os.environ.get(SHARED_FOLDERS, "").split(os.pathsep) if folder]
    return path.is_absolute() and any(path.resolve().is_relative_to(folder) for folder in folders)


def _repository_at(location: str, server: str | None = None) -> "ArtifactRepository":
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(location, tracking_uri=server)


def _beside(database: Path) -> Path:
    return database.with_name(f"{database.name}-{ARTIFACTS}")


def _check_server(client: "MlflowClient", name: str) -> str:
    experiment = client.get_experiment_by_name(experiment_name(name)) if name else None
    if experiment is None:
        with _trial_experiment(client) as trial:  # the model's own would keep a wrong root for good
            _check_experiment(client, trial, "")
            return str(trial.artifact_location).removesuffix(str(trial.experiment_id))
    _check_experiment(client, experiment, name)
    return str(experiment.artifact_location)


def _check_experiment(client: "MlflowClient", experiment: "Experiment", name: str) -> None:
    """The name is empty for a trial experiment."""
    if tracks_on_databricks():  # MLflow reaches that storage only inside a run
        return
    root = experiment.artifact_location
    if not _needs_the_servers_word(client, root):
        try:
            _check_can_write(root, name, client.tracking_uri)
        except InputError:
            _check_answers(client)  # a server that has just gone away is no wrong root
            raise
        return
    # The server lists only a run's files. We add no run to a user's experiment.
    if not name:
        runs = [client.create_run(experiment.experiment_id)]
    else:
        runs = client.search_runs([experiment.experiment_id], "tags.`kfvision.training` != ''", max_results=1)
    if runs:
        check_run(client, runs[0].info.run_id, runs[0].info.artifact_uri, name)
    elif (folder := folder_of(root)) and not folder.is_absolute():
        raise _not_shared(root, name, "It depends on the current folder")
    else:
        with _trial_experiment(client, root) as trial:
            run = client.create_run(trial.experiment_id).info
            check_run(client, run.run_id, run.artifact_uri, name)


@contextmanager
def _trial_experiment(client: "MlflowClient", root: str | None = None) -> Iterator["Experiment"]:
    experiment_id = client.create_experiment(experiment_name(_new_name()), root)
    try:
        yield client.get_experiment(experiment_id)
    finally:
        with suppress(Exception):  # the check's outcome matters more
            client.delete_experiment(experiment_id)


def _experiment_in_database(workspace: Workspace, name: str) -> tuple[str, str] | None:
    """Its root and its id. MLflow's client would take seconds to import, and create what is missing."""
    uri, owner = tracking_uri(workspace), database_owner(workspace)
    file = owner.mlflow().local_path(DATABASE) if owner else sqlite_file(uri)
    row = None
    if file:
        # What is wrong with the file is for the steps that need it to say.
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as connection:
            row = connection.execute(_EXPERIMENT_QUERY, {"name": name}).fetchone()
    else:
        try:
            row = in_thread(lambda: _ask_database_server(uri, name), _FIRST_ANSWER_S)
        except Exception as error:  # each driver has its own
            raise Unavailable(shown(f"MLflow at {uri} failed: {error}")) from None
    return (row[0], str(row[1])) if row else None


def _ask_database_server(uri: str, name: str) -> Any:
    from sqlalchemy import NullPool, create_engine, inspect, text

    with create_engine(uri, poolclass=NullPool).connect() as connection:
        if not inspect(connection).has_table("experiments"):
            return None
        return connection.execute(text(_EXPERIMENT_QUERY), {"name": name}).first()


def _is_http(client: "MlflowClient") -> bool:
    return str(client.tracking_uri).lower().startswith(("http://", "https://"))


def _needs_the_servers_word(client: "MlflowClient", location: str) -> bool:
    folder = folder_of(location)
    return _is_http(client) and folder is not None and not _is_shared(folder)


def _check_answers(client: "MlflowClient") -> None:
    if _is_http(client):
        seconds = min(_FIRST_ANSWER_S, timeout_s())
        _ask(client, "/api/2.0/mlflow/experiments/search", params={"max_results": 1}, max_retries=0, timeout=seconds)


def _ask(client: "MlflowClient", endpoint: str, **options: Any) -> Any:
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request, verify_rest_response

    response = http_request(get_default_host_creds(client.tracking_uri), endpoint, "GET", **options)
    return verify_rest_response(response, endpoint).json()


def _check_can_write(root: str, name: str, server: str | None = None) -> None:
    try:
        _probe(root, server)
    except _ProbeFailed as error:
        if folder_of(root):
            remedy = "Make that folder writable, with room to spare."
        elif root.startswith("s3://"):
            remedy = (
                "MLflow's client goes to that bucket itself, with our AWS keys and AWS_ENDPOINT_URL. Let those keys "
                "write, list and read there; if it is on another service, set MLFLOW_S3_ENDPOINT_URL."
            )
        elif root.startswith("mlflow-artifacts:"):
            remedy = "Check that the server can write its --artifacts-destination, and this account's rights."
        else:
            remedy = "Give this machine the library and the credentials that MLflow needs for that store."
        raise InputError(f"Models cannot be stored in {_described(root, name)}: {error}\n{remedy}") from None


def _not_shared(root: str, name: str, cause: str) -> InputError:
    renaming = f" An experiment keeps its root, so then rename the experiment '{name}' in MLflow." if name else ""
    return InputError(
        f"Nobody else could load a model from {_described(root, name)}: it is a plain path. {cause}.\n"
        "Start the server with --artifacts-destination, and without --default-artifact-root or --no-serve-artifacts."
        f"{renaming} If every machine does mount that folder, name it in {SHARED_FOLDERS} (on a cluster, add it to "
        "the chart's claims)."
    )


def _described(root: str, name: str) -> str:
    experiment = f" for the experiment '{name}'" if name else ""
    return f"{shown(folder_of(root) or root)}, MLflow's artifact root{experiment}"


class _ProbeFailed(KfvisionError):
    """The message is only the cause."""


def _probe(location: str, server: str | None) -> None:
    """Write a small file there, read it back, and take it away again."""
    if folder := folder_of(location):
        # Missing folders are not made: taking them away again could trip another run that is starting.
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        with _probe_in(nearest):
            return
    try:
        with using_mlflow():
            repository = _repository_at(location, server)
            in_thread(lambda: _round_trip(repository), 2 * timeout_s())  # botocore alone would wait five minutes
    except Exception as error:  # MLflow passes on those of each artifact store
        raise _ProbeFailed(shown(error)) from None


@contextmanager
def _probe_in(folder: Path) -> Iterator[str]:
    """Gives the name of a new subfolder, which holds the file until the block ends. It needs no MLflow."""
    name = _new_name()
    file, made = folder / name / name, []
    try:
        try:
            made = [parent for parent in file.parents if not parent.exists()]
            file.parent.mkdir(parents=True)
            file.write_text(name)
            _check_content(file, name)
        except OSError as error:
            raise _ProbeFailed(error.strerror or str(error)) from None
        yield name
    finally:
        with suppress(OSError):
            file.unlink()
        for parent in made:
            with suppress(OSError):
                parent.rmdir()


def _round_trip(repository: "ArtifactRepository") -> None:
    name = _new_name()
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        file = Path(scratch, name)
        file.write_text(name)
        repository.log_artifact(str(file))
        file.unlink()
        try:
            _check_content(Path(repository.download_artifacts(name, scratch)), name)
        finally:
            with suppress(Exception):  # a model can be stored without the right to delete
                repository.delete_artifacts(name)


def _check_content(file: Path, name: str) -> None:
    if file.read_bytes() != name.encode():
        raise OSError("it does not give back what was written")


def _new_name() -> str:
    return f"kfvision-check-{uuid.uuid4().hex}"
