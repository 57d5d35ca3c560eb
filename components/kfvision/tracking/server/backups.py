"""A backup is a .tar.gz of the volume's artifacts and databases."""

import gzip
import shutil
import tarfile
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from kfvision.errors import InputError
from kfvision.tracking.server.volume import (
    ACCOUNTS,
    ARTIFACTS,
    DATABASE,
    REPLACED,
    Volume,
    copy_databases,
    databases_in,
    files_in,
)

_CHUNK_BYTES = 1 << 20


def write(volume: Volume, output: BinaryIO) -> None:
    """The databases are copied first, so that every version in them has its files.

    They are written last, so that a backup that broke off lacks them, and is refused.
    """
    if volume.root / DATABASE not in databases_in(volume.root):
        raise InputError(f"There is no {DATABASE} in {volume.root}. Run this in the pod of the chart's MLflow server.")
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        copy_databases(volume.root, Path(scratch))
        with (
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=output) as packed,
            tarfile.open(fileobj=packed, mode="w|", dereference=True) as archive,
        ):
            for file in files_in(volume.root / ARTIFACTS):
                with suppress(FileNotFoundError):  # deleted since it was listed
                    archive.add(file, str(file.relative_to(volume.root)))
            for file in databases_in(Path(scratch)):
                archive.add(file, file.name)


def stage(volume: Volume, backup: BinaryIO) -> None:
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
        if folder / DATABASE not in databases_in(folder):
            raise _no_backup(f"it has no {DATABASE}")


def stage_copy(volume: Volume, copy: Path) -> None:
    """Of the databases that an upgrade or a restore replaced."""
    if copy / DATABASE not in databases_in(copy):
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
