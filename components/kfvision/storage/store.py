"""What every kind of storage offers. Keys are relative and use `/`."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    key: str
    size: int
    signature: str  # differs whenever the content may differ


class DatedEntry(NamedTuple):
    key: str
    size: int
    modified_at: float  # by the storage's clock


# It is given a folder's key, and a function that tells whether the folder itself holds a file of some name.
FolderFilter = Callable[[str, Callable[[str], bool]], bool]


class Store(Protocol):
    is_local: bool

    @property
    def uri(self) -> str: ...

    @property
    def name(self) -> str: ...

    def parent(self) -> "Store": ...

    def child(self, key: str) -> "Store": ...

    def uri_of(self, key: str) -> str: ...

    def exists(self, key: str) -> bool:
        """Whether the key is a file."""

    def entry(self, key: str) -> Entry: ...

    def is_folder(self) -> bool: ...

    def walk(self, skip_folder: FolderFilter | None = None) -> Iterator[Entry]:
        """Every file below the root, in no set order; none if there is no root."""

    def walk_dated(self) -> Iterator[DatedEntry]:
        """It follows no link to a folder."""

    def read(self, key: str) -> bytes: ...

    def read_listed(self, entry: Entry) -> bytes | None:
        """None if the file has changed or gone since it was listed."""

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        """At most `length` bytes, in a writable buffer that torch can wrap without a copy."""

    def reading(self, key: str) -> AbstractContextManager[Path]:
        """A local file with the key's content until the block ends, for libraries that want a path."""

    def write(self, key: str, content: bytes) -> None:
        """Readers see the old content or all of the new, never a part."""

    def writing(self, key: str) -> AbstractContextManager[Path]:
        """A local file to fill, which becomes the key's content if the block ends well."""

    def delete(self, key: str) -> None: ...

    def local_path(self, key: str) -> Path:
        """Where the key lies, if the store is local."""

    def lock(self, key: str, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[Callable[[], None]]:
        """One holder at a time; a holder that dies lets go. It gives a check that raises if the lock was lost."""


class Mirror:
    """A local folder for files that grow, such as logs. If the store is remote, `send` copies them to it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.folder = store.local_path("") if store.is_local else Path(tempfile.mkdtemp(prefix="kfvision-"))
        self._sent_sizes: dict[Path, int] = {}
        self._sending = threading.Lock()

    def send(self) -> None:
        if self._store.is_local:
            return
        with self._sending:
            for path in self.folder.glob("*"):
                if path.stat().st_size != self._sent_sizes.get(path):
                    content = path.read_bytes()
                    self._store.write(path.name, content)
                    self._sent_sizes[path] = len(content)

    def close(self) -> None:
        try:
            self.send()
        finally:
            with self._sending:
                if not self._store.is_local:
                    shutil.rmtree(self.folder, ignore_errors=True)


def folders_above(key: str) -> Iterator[str]:
    """From the nearest to the outermost."""
    folder = key.rpartition("/")[0]
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]
