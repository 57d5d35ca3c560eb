"""What earlier syncs of one source and target have copied. It lies in the cache, and losing it costs only time."""

import json
import logging
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from kfvision.errors import KfvisionError
from kfvision.storage.folder import FolderStore
from kfvision.storage.records import VERSIONS
from kfvision.system.machine import cache_folder

log = logging.getLogger(__name__)

_STAMP = json.dumps({"format": "kfvision.sync-index", "format_version": VERSIONS["sync-index"]})


class Journal:
    """For each key of the target: the source's signature, and the target's or the id of an unfinished upload."""

    def __init__(self, lines: list[str]) -> None:
        self._rows: dict[str, tuple[str, str]] = {}
        self._file: IO[str] | None = None
        self._writing = threading.Lock()
        if lines[:1] != [_STAMP]:
            return
        for line in lines[1:]:
            with suppress(ValueError, TypeError):  # a kill has cut it, or it is damaged
                key, source, target, *checksum = json.loads(line)
                if not checksum or line == _line(key, source, target):  # lines from before checksums have none
                    self._rows[key] = source, target

    def get(self, key: str) -> tuple[str, str]:
        return self._rows.get(key, ("", ""))

    def set(self, key: str, source: str, target: str) -> None:
        with self._writing, suppress(OSError):
            self._rows[key] = source, target
            if self._file:
                self._file.write(_line(key, source, target) + "\n")

    def forget(self, key: str) -> None:
        self.set(key, "", "")

    @classmethod
    @contextmanager
    def open(cls, pair_id: str, read_only: bool) -> Iterator["Journal"]:
        """Two syncs of one pair take turns."""
        store, name = FolderStore(cache_folder() / "sync"), f"{pair_id}.jsonl"
        with ExitStack() as stack:
            journal = cls([])
            with suppress(OSError, KfvisionError):  # a sync also works with a cache that cannot be written
                if not read_only:
                    stack.enter_context(store.lock(f"{pair_id}.lock", lambda: log.info("Waiting for another sync.")))
                journal = cls(store.read(name).decode(errors="replace").splitlines() if store.exists(name) else [])
                if not read_only:
                    rows = (_line(key, *row) for key, row in journal._rows.items() if row[0])
                    store.write(name, "\n".join([_STAMP, *rows, ""]).encode())
                    journal._file = stack.enter_context(store.local_path(name).open("a", buffering=1))
            yield journal


def _line(*row: str) -> str:
    return json.dumps([*row, zlib.crc32(json.dumps(row).encode())])
