"""MLflow's SQLite file. Its tables take seconds to build, so an empty one is cached for each version of MLflow."""

import gzip
import re
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from kfvision.errors import KfvisionError
from kfvision.machine import cache_folder
from kfvision.storage.folder import FolderStore


def sqlite_uri(path: Path) -> str:
    return "sqlite:///" + re.sub(r"[%?]", lambda match: quote(match[0]), str(path))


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
