"""MLflow's database, where kfvision uses one without a server: its address, its creation, and the paths in it."""

import re
import sqlite3
import threading
import zlib
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from kfvision.errors import InputError, KfvisionError
from kfvision.storage.folder import FolderStore
from kfvision.workspace import MARKER, Workspace

DATABASE = "mlflow.db"  # in a workspace's folder `mlflow`

_PATH_COLUMNS = (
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
_MIGRATING = threading.Lock()  # Alembic keeps the running migration in a global


def is_database(uri: str) -> bool:
    return re.match(r"(sqlite|postgresql|mysql|mssql)[+:]", uri) is not None


def sqlite_uri(path: Path) -> str:
    return "sqlite:///" + re.sub(r"[%?]", lambda match: quote(match[0]), str(path))


def sqlite_file(uri: str, variable: str = "MLFLOW_TRACKING_URI") -> Path | None:
    """The file that the URI names, in whichever spelling. None if it is not one of SQLite."""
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
        raise InputError(f"{variable} names no SQLite file. Write sqlite:////FOLDER/FILE, or unset it.")
    return Path(path).resolve()


def workspace_around(database: Path) -> Workspace | None:
    workspace = Workspace(FolderStore(database.parent.parent))
    return workspace if workspace.mlflow().local_path(DATABASE) == database and workspace.store.exists(MARKER) else None


def empty_database() -> bytes:
    """What `mlflow db upgrade` makes of an empty file. In memory, its many commits do not wait for a disk."""
    from mlflow.db import upgrade

    assert upgrade.callback
    address = "file:kfvision-empty?mode=memory&cache=shared"
    with _MIGRATING, closing(sqlite3.connect(address, uri=True)) as connection:
        upgrade.callback(f"sqlite:///{address}&uri=true")
        return connection.serialize()


def relocate_if_moved(database: Path, artifacts: Path) -> None:
    """MLflow stores absolute paths, and has no call that changes them, so a moved workspace needs its tables mended.

    The file's header holds a checksum of the place where it was last used. Only another checksum leads to the tables.
    """
    here = artifacts.as_uri()
    checksum = zlib.crc32(here.encode()) // 2  # the field is signed
    try:
        with closing(sqlite3.connect(database, timeout=60)) as connection:
            if connection.execute("PRAGMA user_version").fetchone() == (checksum,):
                return
            with connection:
                for (old,) in connection.execute(_FORMER_PLACES).fetchall():
                    if old != here:
                        _replace_place(connection, old, here)
            with suppress(sqlite3.OperationalError):  # a workspace that may only be read is looked at each time
                connection.execute(f"PRAGMA user_version = {checksum}")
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


def _replace_place(connection: sqlite3.Connection, old: str, new: str) -> None:
    for table, column in _PATH_COLUMNS:
        connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
            {"new": new, "old": old},
        )
