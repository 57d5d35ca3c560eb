"""Where a run's files go. A server chooses that. With a bare database MLflow would choose ./mlruns, so we choose."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from kfvision.errors import InputError, KfvisionError
from kfvision.registry.client import ARTIFACTS, allowing_for, database_owner, tracking_uri
from kfvision.registry.database import is_database, point_run_at, sqlite_file
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo
    from mlflow.store.artifact.artifact_repo import ArtifactRepository


SHARED_FOLDERS = "KFVISION_SHARED_FOLDERS"  # the chart sets it to the places of its claims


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


def root_to_use(workspace: Workspace, given: str, experiment_id: str) -> str:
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
    return given if is_shared(path) else ours


def settle_run(workspace: Workspace, run: "RunInfo") -> str:
    """Gives the run's artifact URI, mended if need be. Old files are copied and not moved: a version may name them."""
    suffix = f"/{run.run_id}/artifacts"
    given = str(run.artifact_uri).removesuffix(suffix)
    root = root_to_use(workspace, given, run.experiment_id)
    if root == given:
        return str(run.artifact_uri)
    old, new = folder_of(run.artifact_uri), folder_of(root + suffix)
    try:
        if old and old.is_dir() and new:
            shutil.copytree(old, new, dirs_exist_ok=True)
        elif old and old.is_dir():
            repository_at(root + suffix).log_artifacts(str(old))
    except OSError as error:
        raise KfvisionError(f"The run's files in {old} cannot be copied to {new or root}: {error}") from None
    point_run_at(tracking_uri(workspace), run.run_id, root + suffix)
    return root + suffix


def folder_of(location: str) -> Path | None:
    """The path at which MLflow's client itself would write. None for a bucket or a server."""
    parts = urlsplit(location)
    if parts.scheme not in ("", "file"):
        return None
    return Path(unquote(parts.path if parts.scheme else location, errors="surrogateescape"))


def is_shared(path: Path) -> bool:
    folders = [Path(folder).resolve() for folder in os.environ.get(SHARED_FOLDERS, "").split(os.pathsep) if folder]
    return path.is_absolute() and any(path.resolve().is_relative_to(folder) for folder in folders)


def repository_at(location: str, server: str | None = None) -> "ArtifactRepository":
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(location, tracking_uri=server)


def _beside(database: Path) -> Path:
    return database.with_name(f"{database.name}-{ARTIFACTS}")


# MERGED: Fetches a folder of artifacts.


def download(client: "MlflowClient", uri: str, folder: str, largest_in: str = "") -> str:
    """Gives the path of the copy in `folder`. The largest file lies directly in `uri`, or in its part `largest_in`."""
    from mlflow.artifacts import download_artifacts

    files = repository_at(uri, client.tracking_uri).list_artifacts(largest_in or None)
    with allowing_for(max((file.file_size or 0 for file in files), default=0)):
        return download_artifacts(uri, dst_path=folder, tracking_uri=client.tracking_uri)
