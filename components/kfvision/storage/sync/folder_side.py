"""A folder as the source or the target of a sync."""

import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from kfvision.errors import KfvisionError
from kfvision.identity import content_id
from kfvision.storage import Entry
from kfvision.storage.folder import FolderStore
from kfvision.storage.parallel import PART_BYTES, PARTS_AT_ONCE, Part, in_order
from kfvision.storage.store import folders_above
from kfvision.storage.sync.sides import ChecksumMismatch, Checksums, FileChanged, FileFault, LargeCopy, Side
from kfvision.system.machine import cache_folder

_BUFFER_BYTES = 2**13  # naming it saves a system call for each file
_WRITE_BYTES = 2**18  # Linux takes huge pages for a longer write, which can cost several times the CPU
_FLUSHING_THREADS = 16  # a disk serves flushes that wait together with one write
_NAME_FAULTS = {
    errno.ENAMETOOLONG: "its name is too long for this disk. Rename it",
    **dict.fromkeys(
        (errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR),
        "a file and a folder would have one name. Rename or remove one",
    ),
}


class FolderSide:
    def __init__(self, store: FolderStore, pair_id: str, is_excluded: Callable[[str], bool]) -> None:
        self._is_excluded = is_excluded
        self._store, self._draft_prefix = store, f".kfvision-{pair_id}-"
        self._folders = {""}  # made, and known to be no links

    def list(self, as_target: bool) -> dict[str, Entry]:
        """A target's linked folders lie outside it, so nothing in them is compared or deleted."""
        cache = str(cache_folder())

        def skip_folder(key: str, _: object) -> bool:
            is_outside = as_target and self._store.local_path(key).is_symlink()
            return is_outside or self._store.uri_of(key) == cache or self._is_excluded(key)

        return {entry.key: entry for entry in self._store.walk(skip_folder)}

    def entry(self, key: str) -> Entry:
        return self._store.entry(key)

    def read(self, entry: Entry, again: bool) -> tuple[bytes, Checksums]:
        with _reading():
            content = self._store.read_listed(entry)
        if content is None:
            raise FileChanged
        return content, Checksums(hashlib.sha256(content).hexdigest())

    def read_part(self, entry: Entry, offset: int, length: int) -> bytes:
        with _reading(), self._store.local_path(entry.key).open("rb", buffering=0) as file:
            content = os.pread(file.fileno(), length, offset)
            if self.entry(entry.key) != entry:
                raise FileChanged
        return content

    def expected(self, entry: Entry) -> Checksums:
        return Checksums(self.sha256(entry))

    def sha256(self, entry: Entry, trusts_mark: bool = False) -> str:
        return self._digest(entry, "sha256")

    def md5(self, entry: Entry) -> str:
        return self._digest(entry, "md5")

    def write(self, key: str, content: bytes, sha256: str) -> str:
        with self._draft(key, "", "wb") as file:
            file.write(content)
        return self.entry(key).signature

    def write_large(self, key: str, source: Side, entry: Entry, large: LargeCopy) -> str:
        def read(offset: int) -> Part:
            return source.read_part(entry, offset, min(PART_BYTES, entry.size - offset))

        with self._draft(key, entry.signature, "a+b") as file:
            file.seek(0)
            while content := file.read(PART_BYTES):
                large.on_part(content)
            for part in in_order(read, range(file.tell(), entry.size, PART_BYTES), PARTS_AT_ONCE):
                _append(file, memoryview(part))
                large.on_part(part)
            large.finish()
            file.flush()
            os.fsync(file.fileno())
        return self.entry(key).signature

    def flush(self, keys: Iterable[str]) -> None:
        files = list(keys)
        folders = {"", *(above for key in files for above in folders_above(key))}
        for group in (files, folders):
            for _ in in_order(_flush, map(self._store.uri_of, group), _FLUSHING_THREADS, 1024):
                pass

    def delete(self, entry: Entry) -> None:
        """Folders that this empties go too."""
        try:
            # Where a disk ignores case, a file that was just copied can be listed under its old spelling.
            with suppress(FileNotFoundError):
                if entry.signature and self.entry(entry.key) != entry:
                    return
            self._store.delete(entry.key)
        except OSError as error:
            raise KfvisionError(f"{self._store.uri_of(entry.key)} cannot be deleted: {error.strerror}.") from None
        with suppress(OSError):
            for parent in Path(entry.key).parents[:-1]:
                self._store.local_path(str(parent)).rmdir()
                self._folders.discard(str(parent))

    def is_own_draft(self, key: str) -> bool:
        return key.rpartition("/")[2].startswith(self._draft_prefix)

    def _digest(self, entry: Entry, algorithm: str) -> str:
        with _reading(), self._store.local_path(entry.key).open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()

    @contextmanager
    def _draft(self, key: str, version: str, mode: str) -> Iterator[IO[bytes]]:
        folder = key.rpartition("/")[0]
        draft = f"{self._store.uri_of(folder)}/{self._draft_prefix}{content_id(key, version)}.partial"
        try:
            self._make(folder)
            try:
                with open(draft, mode, _BUFFER_BYTES, opener=_open_no_link) as file:
                    yield file
                _give_name(draft, self._store.uri_of(key))
            except (ChecksumMismatch, FileChanged, OSError):
                Path(draft).unlink(missing_ok=True)
                raise
        except OSError as error:
            if error.errno in _NAME_FAULTS:
                raise FileFault(_NAME_FAULTS[error.errno]) from None
            raise KfvisionError(f"{self._store.uri_of(key)} cannot be written: {error.strerror}.") from None

    def _make(self, folder: str) -> None:
        if folder not in self._folders:
            self._make(folder.rpartition("/")[0])
            path = self._store.local_path(folder)
            if path.is_symlink():
                raise FileFault(f"{path} is a link, which may lead out of the target. Remove it, or exclude it")
            path.mkdir(exist_ok=True)
            self._folders.add(folder)


def _append(file: IO[bytes], part: memoryview) -> None:
    """This advice makes Linux begin to write the part out, so the flush at the end has little left to wait for."""
    start = file.tell()
    file.writelines(part[at : at + _WRITE_BYTES] for at in range(0, len(part), _WRITE_BYTES))
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, len(part), os.POSIX_FADV_DONTNEED)


def _flush(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network disks have no flush for a folder
            cause = f"{path} cannot be flushed to the disk: {error.strerror}."
            raise KfvisionError(f"{cause} Deleting was put off. Check the disk, and sync again.") from None


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def _give_name(draft: str, path: str) -> None:
    try:
        os.replace(draft, path)  # noqa: PTH105 (Path is slow)
    except IsADirectoryError:
        Path(path).rmdir()  # only if it is empty
        Path(draft).replace(path)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if Path(error.filename or "").is_symlink():
            raise FileFault("it is a link to nothing. Remove it, or exclude it") from None
        raise FileChanged from None
    except OSError as error:
        raise FileFault(f"it cannot be read: {error.strerror}. Allow reading, or exclude it") from None
