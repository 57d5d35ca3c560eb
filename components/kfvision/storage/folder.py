"""A store in a local or mounted folder."""

import errno
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kfvision.errors import InputError, KfvisionError
from kfvision.storage.store import DatedEntry, Entry, FolderFilter

_MOUNTS = Path("/proc/self/mounts")
# There are far more kinds of network volume than of disk, and a disk that is taken for one only costs a copy.
_LOCAL_FILE_SYSTEMS = re.compile(
    r"ext[234]|xfs|btrfs|bcachefs|zfs|f2fs|ecryptfs|vfat|exfat|ntfs3?|fuseblk|tmpfs|ramfs|rootfs|squashfs|erofs|"
    r"overlay|fuse\.fuse-overlayfs"
)

_STALE_PAUSES_S = (0, 0.1, 0.5, 2)


class FolderStore:
    is_local = True

    def __init__(self, root: Path) -> None:
        self._root = Path(os.path.abspath(root))  # noqa: PTH100 (resolve() would rename a symlinked file)

    @property
    def uri(self) -> str:
        return str(self._root)

    @property
    def name(self) -> str:
        return self._root.name

    def parent(self) -> "FolderStore":
        return FolderStore(self._root.parent)

    def child(self, key: str) -> "FolderStore":
        return FolderStore(self._root / key)

    def uri_of(self, key: str) -> str:
        return f"{self._root}/{key}"

    def exists(self, key: str) -> bool:
        return os.path.isfile(self._root / key)  # noqa: PTH113 (Path.is_file raises where it may not look)

    def entry(self, key: str) -> Entry:
        return _entry(key, (self._root / key).stat())

    def is_folder(self) -> bool:
        return os.path.isdir(self._root)  # noqa: PTH112

    def walk(self, skip_folder: FolderFilter | None = None) -> Iterator[Entry]:
        if self.is_folder():
            yield from self._walk("", frozenset(), skip_folder)

    def _walk(
        self, prefix: str, ancestors: frozenset[tuple[int, int]], skip_folder: FolderFilter | None
    ) -> Iterator[Entry]:
        folder = self._root / prefix
        try:
            info = folder.stat()
            children = list(os.scandir(folder))
        except FileNotFoundError:  # since its parent was listed
            return
        except OSError as error:
            raise _unlistable(folder, error) from error
        if (info.st_dev, info.st_ino) in ancestors:  # a link back up the tree
            return
        ancestors |= {(info.st_dev, info.st_ino)}
        for child in children:
            key = prefix + child.name
            try:
                info, is_folder, is_file = child.stat(), child.is_dir(), child.is_file()
            except OSError as error:
                if child.is_symlink():  # a broken one: listed, so that reading it reports it
                    yield Entry(key, 0, "")
                elif not isinstance(error, FileNotFoundError):
                    raise _unlistable(folder, error) from error
                continue
            if is_file:
                yield _entry(key, info)
            elif is_folder and not (skip_folder and skip_folder(key, self.child(key).exists)):
                yield from self._walk(key + "/", ancestors, skip_folder)

    def walk_dated(self) -> Iterator[DatedEntry]:
        for entry in self.walk(lambda key, _: (self._root / key).is_symlink()):
            with suppress(FileNotFoundError):
                yield DatedEntry(entry.key, entry.size, (self._root / entry.key).stat().st_mtime)

    def read_listed(self, entry: Entry) -> bytes | None:
        try:
            with open(self.uri_of(entry.key), "rb", buffering=0) as file:  # noqa: PTH123 (Path is slow)
                content = file.read()
                return content if _entry(entry.key, os.fstat(file.fileno())) == entry else None
        except FileNotFoundError:
            if not entry.signature:  # a broken link
                raise
            return None

    def read(self, key: str) -> bytes:
        for pause_s in _STALE_PAUSES_S:
            try:
                return (self._root / key).read_bytes()
            except OSError as error:
                if error.errno != errno.ESTALE:  # NFS, when another node has just replaced the file
                    raise
            time.sleep(pause_s)
        return (self._root / key).read_bytes()

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        buffer = bytearray(length)
        descriptor = os.open(self.uri_of(key), os.O_RDONLY)
        try:
            del buffer[os.preadv(descriptor, [buffer], offset) :]
        finally:
            os.close(descriptor)
        return buffer

    def expect_range(self, key: str, offset: int, length: int) -> None:
        """The kernel starts to read it, so that `read_range` need not wait for the disk."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                descriptor = os.open(self.uri_of(key), os.O_RDONLY)
                try:
                    os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)

    @contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        yield self._root / key

    def write(self, key: str, content: bytes) -> None:
        with self.writing(key) as draft:
            draft.write_bytes(content)

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        target = self._root / key
        draft = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.touch()
                mode = draft.stat().st_mode
                yield draft
                with draft.open("r+b") as file:
                    if os.fstat(file.fileno()).st_mode != mode:  # safetensors makes a file that only we can read
                        draft.chmod(mode)
                    os.fsync(file.fileno())
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise KfvisionError(f"{target} cannot be written: {error.strerror or error}.") from error

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    def local_path(self, key: str) -> Path:
        return self._root / key

    @contextmanager
    def lock(self, key: str, on_wait: Callable[[], None] | None = None) -> Iterator[Callable[[], None]]:
        from filelock import FileLock, Timeout

        path = self._root / key
        lock = FileLock(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            if on_wait:
                on_wait()
            while not lock.is_locked:
                with suppress(FileNotFoundError):  # the holder has deleted the folder, as that of a budget's trial is
                    path.parent.mkdir(parents=True, exist_ok=True)
                    lock.acquire()
        except OSError as error:
            raise KfvisionError(f"{path} cannot be written: {error.strerror}.") from error
        try:
            yield lambda: None
        finally:
            lock.release()


def is_across_network(folder: str) -> bool:
    """Whether the folder lies on a network volume, by the kind of its file system. Only Linux tells it."""
    if not _MOUNTS.exists():
        return False
    kinds = {}
    for line in _MOUNTS.read_bytes().splitlines():  # of two mounts in one place, the later one is seen
        _, place, kind = line.split(b" ")[:3]
        place = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), place)
        kinds[Path(os.fsdecode(place))] = os.fsdecode(kind)
    path = Path(os.path.realpath(folder))
    nearest_kind = next((kinds[one] for one in (path, *path.parents) if one in kinds), "rootfs")
    return not _LOCAL_FILE_SYSTEMS.fullmatch(nearest_kind)


def _unlistable(folder: Path, error: OSError) -> KfvisionError:
    if isinstance(error, PermissionError):
        return InputError(f"{folder} cannot be listed: permission denied. Allow reading, or move it.")
    return KfvisionError(f"{folder} cannot be listed: {error.strerror}.")


def _entry(key: str, info: os.stat_result) -> Entry:
    # With ctime and the inode, an edit or a swap shows even when size and mtime are put back.
    return Entry(key, info.st_size, f"{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}:{info.st_ino}")
