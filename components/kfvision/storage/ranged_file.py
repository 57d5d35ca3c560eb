"""For libraries that seek in a file, and need only parts of it."""

import io
import os
from typing import Any

from kfvision.storage.store import Entry, Store


class RangedFile(io.RawIOBase):
    """A file in any store, read by ranged requests."""

    def __init__(self, store: Store, entry: Entry) -> None:
        self._store, self._entry, self._at = store, entry, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._entry.size}[whence]
        if at < 0:
            raise OSError("it is too short")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        content = self._store.read_range(
            self._entry.key, self._at, max(0, min(len(buffer), self._entry.size - self._at))
        )
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)
