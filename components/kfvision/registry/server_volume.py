"""The volume of the chart's MLflow server, and its backups.

A database is never migrated or restored in place: a finished copy replaces it at start-up.
"""

import gzip
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import distribution
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

from kfvision.errors import InputError, KfvisionError
from kfvision.registry.client import using_mlflow
from kfvision.registry.database import empty_database, sqlite_uri
from kfvision.storage.folder import FolderStore

DATABASE, ACCOUNTS, ARTIFACTS = "mlflow.db", "accounts.db", "artifacts"
REPLACED = "backups"  # a folder in it for each time that the databases were replaced
_INCOMING = "incoming"
_CHUNK_BYTES = 1 << 20


class _Schema(NamedTuple):
    migrations: str
    version_table: str
    upgrade_command: tuple[str, ...]


_SCHEMAS = {
    ACCOUNTS: _Schema(
        "mlflow/server/auth/db/migrations", "alembic_version_auth", ("mlflow.server.auth", "db", "upgrade", "--url")
    ),
    DATABASE: _Schema("mlflow/store/db_migrations", "alembic_version", ("mlflow", "db", "upgrade")),
}


@dataclass(frozen=True)
class Volume:
    root: Path

    def open(self) -> None:
        """Make it fit for this version of MLflow. No server may be running."""
        self._take_incoming()
        if not _has_content(self.root / DATABASE):
            with using_mlflow():
                FolderStore(self.root).write(DATABASE, empty_database())
        if outdated := [file.name for file in _databases_in(self.root) if _is_outdated(file)]:
            with self.staging("upgrading") as folder:
                copy_databases(self.root, folder)
                for name in outdated:
                    _upgrade(folder / name)
            self._take_incoming()

    @contextmanager
    def staging(self, name: str) -> Iterator[Path]:
        """If the block ends well, what it put into the folder replaces the volume's own files at the next `open`."""
        folder = self.root / name
        shutil.rmtree(folder, ignore_errors=True)  # of an attempt that was killed
        folder.mkdir()
        try:
            yield folder
            for file in _files_in(folder):
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
            shutil.rmtree(self.root / _INCOMING, ignore_errors=True)
            folder.rename(self.root / _INCOMING)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _take_incoming(self) -> None:
        """After a kill, it goes on with what is left."""
        incoming = self.root / _INCOMING
        if not incoming.exists():
            return
        for file in _files_in(incoming / ARTIFACTS):
            _move(file, self.root / file.relative_to(incoming))
        kept = self.root / REPLACED / f"{datetime.now(UTC):%Y-%m-%dT%H-%M-%S.%f}"
        for file in _databases_in(incoming):
            # A journal that stayed behind would be played into the new database.
            for name in (f"{file.name}-journal", f"{file.name}-wal", f"{file.name}-shm", file.name):
                if (self.root / name).exists():
                    _move(self.root / name, kept / name)
            _move(file, self.root / file.name)
        shutil.rmtree(incoming)
        if kept.exists():
            print(f"The databases were upgraded or restored. The former ones are in {kept}.", flush=True)


def _databases_in(folder: Path) -> list[Path]:
    return [folder / name for name in _SCHEMAS if _has_content(folder / name)]


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def copy_databases(source: Path, target: Path) -> None:
    """Each as it is at one moment, also while the server writes."""
    for file in _databases_in(source):
        with closing(sqlite3.connect(file)) as original, closing(sqlite3.connect(target / file.name)) as copy:
            original.backup(copy)


@contextmanager
def explaining(outcome: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise KfvisionError(f"{outcome}: {error}") from None


def _is_outdated(database: Path) -> bool:
    from alembic.script import ScriptDirectory

    schema, mlflow = _SCHEMAS[database.name], distribution("mlflow")
    migrations = ScriptDirectory(str(mlflow.locate_file(schema.migrations)))
    try:
        with closing(sqlite3.connect(database)) as connection:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            query = f"SELECT version_num FROM {schema.version_table}"
            revisions = {one for (one,) in connection.execute(query)} if schema.version_table in tables else set()
    except sqlite3.Error as error:
        raise KfvisionError(f"{database} cannot be read: {error}") from None
    if revisions - {script.revision for script in migrations.walk_revisions()}:
        raise KfvisionError(
            f"{database} is of a later MLflow than this image's {mlflow.version}, and needs the image that wrote it. "
            f"Its copies from before each upgrade are in {database.with_name(REPLACED)}."
        )
    return revisions != set(migrations.get_heads())


def _upgrade(copy: Path) -> None:
    command = [sys.executable, "-m", *_SCHEMAS[copy.name].upgrade_command, sqlite_uri(copy)]
    if subprocess.run(command).returncode:
        raise KfvisionError(
            f"MLflow could not upgrade a copy of {copy.name}, as shown above. The original is unchanged."
        )


def _has_content(file: Path) -> bool:
    return file.is_file() and file.stat().st_size > 0


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    file.replace(target)


def write_backup(volume: Volume, output: BinaryIO) -> None:
    """A backup is a .tar.gz of the volume's artifacts and databases.

    The databases are copied first, so that every version in them has its files. They are written last, so that a backup
    that broke off lacks them, and is refused.
    """
    if volume.root / DATABASE not in _databases_in(volume.root):
        raise InputError(f"There is no {DATABASE} in {volume.root}. Run this in the pod of the chart's MLflow server.")
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        copy_databases(volume.root, Path(scratch))
        with (
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=output) as packed,
            tarfile.open(fileobj=packed, mode="w|", dereference=True) as archive,
        ):
            for file in _files_in(volume.root / ARTIFACTS):
                with suppress(FileNotFoundError):  # deleted since it was listed
                    archive.add(file, str(file.relative_to(volume.root)))
            for file in _databases_in(Path(scratch)):
                archive.add(file, file.name)


def stage_backup(volume: Volume, backup: BinaryIO) -> None:
    with volume.staging("restoring") as folder:
        try:
            with gzip.GzipFile(fileobj=backup, mode="rb") as packed:
                with tarfile.open(fileobj=packed, mode="r|") as archive:
                    for member in archive:
                        _unpack(archive, member, folder)
                while packed.read(_CHUNK_BYTES):  # gzip's checksum is at the very end
                    pass
        except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
            raise _no_backup(str(error)) from None
        if folder / DATABASE not in _databases_in(folder):
            raise _no_backup(f"it has no {DATABASE}")


def stage_copy(volume: Volume, copy: Path) -> None:
    """Of the databases that an upgrade or a restore replaced."""
    if copy / DATABASE not in _databases_in(copy):
        known = ", ".join(str(file.parent) for file in sorted(volume.root.glob(f"{REPLACED}/*/{DATABASE}")))
        raise InputError(f"There is no {DATABASE} in {copy}. The copies on the volume: {known or 'none'}.")
    with volume.staging("restoring") as folder:
        copy_databases(copy, folder)


def _unpack(archive: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    path = PurePosixPath(member.name)
    is_ours = str(path) in (DATABASE, ACCOUNTS) or (path.is_relative_to(ARTIFACTS) and ".." not in path.parts)
    content = archive.extractfile(member) if is_ours and member.isfile() else None
    if content is None:
        raise _no_backup(f"it holds {member.name!r}")
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    with (folder / path).open("wb") as file:
        shutil.copyfileobj(content, file, _CHUNK_BYTES)


def _no_backup(cause: str) -> InputError:
    return InputError(
        f"The input is no whole backup ({cause}), and nothing was restored. "
        "Give a file that `backup` wrote, with: kubectl exec -i … < mlflow.tar.gz"
    )
