"""MLflow's database. A SQLite file takes seconds to build, so an empty one is cached for each version of MLflow."""

import gzip
import re
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from kfvision.errors import InputError, KfvisionError
from kfvision.machine import cache_folder
from kfvision.storage.folder import FolderStore
from kfvision.workspace import MARKER, Workspace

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
