"""MLflow's database. A SQLite file takes seconds to build, so an empty one is cached for each version of MLflow."""

import gzip
import re
import sqlite3
import tempfile
import zlib
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from kfvision.errors import InputError, KfvisionError
from kfvision.storage.folder import FolderStore
from kfvision.system.machine import cache_folder
from kfvision.workspace import MARKER, Workspace

# MERGED: MLflow stores absolute paths, and has no call that changes them. This mends them in its database.

_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
# Where the workspace was. A run's folder counts too, since its experiment may name another place.
_FORMER_PLACES = f"""
    SELECT artifact_location FROM experiments WHERE artifact_location GLOB 'file://*/mlflow/artifacts'
    UNION
    SELECT substr(artifact_uri, 1, length(artifact_uri) - length('/' || run_uuid || '/artifacts')) FROM runs
    WHERE artifact_uri GLOB 'file://*/mlflow/artifacts/{"?" * 32}/artifacts'
"""


def point_at(database: Path, artifacts: Path) -> None:
    """For a workspace that was moved or copied."""
    here = artifacts.as_uri()
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
            for old in {location for (location,) in connection.execute(_FORMER_PLACES)} - {here}:
                for table, column in _COLUMNS:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"here": here, "old": old},
                    )
    except sqlite3.Error as error:
        raise KfvisionError(f"{database} cannot be used: {error}. Make it writable, or restore it.") from error


def point_run_at(database_uri: str, run_id: str, artifact_uri: str) -> None:
    """Only this run changes. Its experiment may be someone else's."""
    from sqlalchemy import NullPool, create_engine, text
    from sqlalchemy.exc import SQLAlchemyError

    update = text("UPDATE runs SET artifact_uri = :uri WHERE run_uuid = :run")
    try:
        with create_engine(database_uri, poolclass=NullPool).begin() as connection:
            connection.execute(update, {"uri": artifact_uri, "run": run_id})
    except SQLAlchemyError as error:
        cause = str(error).partition("\n")[0]
        raise KfvisionError(f"MLflow's database cannot be written: {cause}. Make it writable, and run again.") from None


# MERGED: (the main part)

DATABASE = "mlflow.db"  # in a workspace's folder `mlflow`


def is_database(uri: str) -> bool:
    return re.match(r"(sqlite|postgresql|mysql|mssql)[+:]", uri) is not None


def sqlite_uri(path: Path) -> str:
    return "sqlite:///" + re.sub(r"[%?]", lambda match: quote(match[0]), str(path))


def sqlite_file(uri: str) -> Path | None:
    """The file that a tracking URI names, in whichever spelling. None if it is not one of SQLite."""
    if not uri.startswith(("sqlite:", "sqlite+")):
        return None
    from sqlalchemy import make_url
    from sqlalchemy.exc import ArgumentError

    path = ""
    with suppress(ArgumentError, ValueError):
        url = make_url(uri)
        path = url.database or ""
        if path.startswith("file:") and "uri" in url.query:
            path = "" if url.query.get("mode") == "memory" else unquote(urlsplit(path).path)
    if path in ("", ":memory:"):
        raise InputError("MLFLOW_TRACKING_URI names no SQLite file. Write sqlite:////FOLDER/FILE, or unset it.")
    return Path(path).resolve()


def workspace_around(database: Path) -> Workspace | None:
    workspace = Workspace(FolderStore(database.parent.parent))
    return workspace if workspace.mlflow().local_path(DATABASE) == database and workspace.store.exists(MARKER) else None


def empty_database() -> bytes:
    from mlflow.version import VERSION

    cache, key = FolderStore(cache_folder() / "mlflow"), f"{VERSION}.db.gz"
    with suppress(OSError, EOFError, zlib.error):  # gzip's checksum finds a damaged copy
        if content := gzip.decompress(cache.read(key)):
            return content
    content = _build()
    with suppress(OSError, KfvisionError):
        cache.write(key, gzip.compress(content))
    return content


def _build() -> bytes:
    from mlflow.store.db.utils import _initialize_tables, create_sqlalchemy_engine

    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        engine = create_sqlalchemy_engine(sqlite_uri(path := Path(scratch, "mlflow.db")))
        _initialize_tables(engine)
        engine.dispose()
        return path.read_bytes()
