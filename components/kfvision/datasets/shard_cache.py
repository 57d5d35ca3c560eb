"""Whole shards of a remote workspace, kept on this node's disk. One worker fetches a shard, and all of them read it."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from kfvision.errors import InputError, KfvisionError
from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.storage.folder import FolderStore

_DEFAULT_GB = 20
_SPARE_BYTES = 2 * 2**30  # for checkpoints on their way to the workspace
_UNUSED_S = 24 * 3600  # a shard that no process has begun to use for so long gives way to a new one


class ShardCache:
    def __init__(self, pool: Store) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
        self._pool, self._limit_bytes = pool, _limit_bytes()
        self._disk = FolderStore(Path(os.environ.get("KFVISION_CACHE") or f"{home}/kfvision", "shards"))
        self._names: dict[str, str | None] = {}  # None: there was no room

    def read_range(self, shard: str, offset: int, length: int) -> bytearray | None:
        """None for a shard that has to be read where it lies."""
        if shard not in self._names:
            self._names[shard] = self._fetch(shard)
        with suppress(FileNotFoundError):
            if name := self._names.get(shard):
                return self._disk.read_range(name, offset, length)
        return None

    def discard(self, shard: str) -> None:
        if name := self._names.get(shard):
            self._names[shard] = None
            self._disk.delete(name)

    def _fetch(self, shard: str) -> str | None:
        name = f"{content_id(self._pool.uri_of(shard))}.tar"
        # A cache that cannot be written only makes reading slower.
        with suppress(OSError, KfvisionError), self._disk.lock(f"{name[:2]}.lock"):
            if self._disk.exists(name):
                self._disk.local_path(name).touch()
                return name
            if self._make_room(self._pool.entry(shard).size):
                self._disk.write(name, self._pool.read(shard))
                return name
        return None

    def _make_room(self, size: int) -> bool:
        held = []
        for path in self._disk.local_path("").iterdir():
            with suppress(FileNotFoundError):
                if path.suffix != ".lock":
                    held.append((path.stat().st_mtime, path.stat().st_size, path))
        free = shutil.disk_usage(self._disk.uri).free - _SPARE_BYTES
        room = min(self._limit_bytes - sum(held_size for _, held_size, _ in held), free)
        for used_at, held_size, path in sorted(held):
            if room < size and time.time() - used_at > _UNUSED_S:
                path.unlink(missing_ok=True)
                room += held_size
        return room >= size


def _limit_bytes() -> int:
    text = os.environ.get("KFVISION_CACHE_GB") or _DEFAULT_GB
    try:
        return int(float(text) * 2**30)
    except (ValueError, OverflowError):
        raise InputError(f"KFVISION_CACHE_GB is '{text}'. Set it to a number, such as 20 or 0.") from None
