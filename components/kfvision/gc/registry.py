"""Asks the registry which trainings have a version. It may show too few, so gc also goes by their marks."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from kfvision.errors import KfvisionError
from kfvision.release.registry import as_version
from kfvision.tracking.client import check_has_somewhere_to_track, connect_to, has_registry, outside_uri
from kfvision.tracking.database import DATABASE, sqlite_uri
from kfvision.workspace import Workspace


def registered_trainings(workspace: Workspace) -> dict[str, str]:
    """The dataset of each training that the registry shows, over all models. It writes nothing."""
    check_has_somewhere_to_track(workspace)
    if uri := outside_uri(workspace):
        return _ask(uri)
    if not has_registry(workspace):
        return {}
    # Connecting would mend the paths in the database of a workspace that has been moved, so a copy is asked.
    database = workspace.mlflow().local_path(DATABASE)
    with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
        copy = Path(folder, DATABASE)
        try:
            _copy_database(database, copy)
            return _ask(sqlite_uri(copy))
        except (sqlite3.Error, KfvisionError) as error:
            raise KfvisionError(f"{database} cannot be read: {error.__cause__ or error}. Restore it.") from error


def _copy_database(source: Path, target: Path) -> None:
    with (
        closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", timeout=60, uri=True)) as original,
        closing(sqlite3.connect(target)) as copy,
    ):
        original.backup(copy)


def _ask(uri: str) -> dict[str, str]:
    found: dict[str, str] = {}
    with connect_to(uri) as client:
        token = None
        while True:  # a page may be empty because the server hides its versions, and yet not be the last
            page = client.search_model_versions(max_results=1000, page_token=token)
            for _, tags in map(as_version, page):
                if "training" in tags:
                    found[tags["training"]] = tags.get("dataset", "")
            token = page.token
            if not token:
                return found
