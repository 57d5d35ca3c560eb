"""Whole shards of a remote workspace, kept on this node's disk. One worker fetches a shard, and all of them read it.

Shards that are in use never give way to others. Each epoch reads every sample once, so swapping would gain nothing.
"""

import os
import queue
import re
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from kfvision.errors import InputError, KfvisionError
from kfvision.identity import content_id
from kfvision.machine import cache_folder
from kfvision.storage import Store
from kfvision.storage.folder import FolderStore

_DEFAULT_GB = 20
_SPARE_BYTES = 2 * 2**30  # for checkpoints on their way to the workspace
_TOUCH_EVERY_S, _ASK_AGAIN_S, _UNUSED_S = 60, 600, 3600
_EARLY_SHARE = 0.1  # of a shard that is on its way, so much is read by range. Then its readers wait for it
_FETCHERS = 3
_CACHED = re.compile(r"[0-9a-f]{20}\.tar(\.draft)?")  # the folder may hold a user's files too


@dataclass
class _Held:
    name: str
    early_bytes: float
    is_there: bool = False
    touched_at: float = -_TOUCH_EVERY_S


class ShardCache:
    def __init__(self, pool: Store) -> None:
        self._pool, self._limit_bytes, self._disk = pool, _limit_bytes(), FolderStore(cache_folder() / "shards")
        self._held: dict[str, _Held | None] = {}  # None: its copy failed
        self._refused: set[str] = set()  # for want of room, which another training may free
        self._asks_again_at = 0.0
        self._wanted: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._fetching, self._fetchers = threading.Semaphore(2 * _FETCHERS), threading.Semaphore(_FETCHERS)

    def read_range(self, shard: str, offset: int, length: int) -> bytearray | None:
        """None for a sample that has to be read where it lies."""
        if time.monotonic() > self._asks_again_at:
            self._asks_again_at = time.monotonic() + _ASK_AGAIN_S
            self._refused.clear()
        if shard not in self._held and shard not in self._refused:
            self._admit(shard)
        if (held := self._held.get(shard)) is None:
            return None
        if not held.is_there and not self._disk.exists(held.name):
            if held.early_bytes > 0:
                held.early_bytes -= length
                return None
            self._fetch(shard)
        try:
            if time.monotonic() - held.touched_at > _TOUCH_EVERY_S:
                os.utime(self._disk.uri_of(held.name))
                held.is_there, held.touched_at = True, time.monotonic()
            return self._disk.read_range(held.name, offset, length)
        except OSError:
            self._held[shard] = None
            return None

    def discard(self, shard: str) -> None:
        if held := self._held.get(shard):
            self._held[shard] = None
            self._disk.delete(held.name)

    def _admit(self, shard: str) -> None:
        """A draft of the shard's full size holds its place, so that the workers together keep to the limit."""
        held, name = None, f"{content_id(self._pool.uri_of(shard))}.tar"
        # A cache that cannot be written only makes reading slower.
        with suppress(OSError, KfvisionError):
            size = self._pool.entry(shard).size
            with self._disk.lock("room.lock"):
                is_known = self._disk.exists(name) or self._disk.exists(f"{name}.draft")
                if self._make_room(0 if is_known else size, keep=name):
                    if not is_known:
                        with self._disk.local_path(f"{name}.draft").open("wb") as draft:
                            draft.truncate(size)
                    held = _Held(name, _EARLY_SHARE * size / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if held is None:
            self._refused.add(shard)
        elif self._held.setdefault(shard, held) is held and not self._disk.exists(name):
            self._wanted.put(shard)
            if self._fetchers.acquire(blocking=False):
                threading.Thread(target=self._fetch_wanted, daemon=True).start()

    def _fetch_wanted(self) -> None:
        with suppress(queue.Empty):
            while True:
                self._fetch(self._wanted.get(timeout=1))
        self._fetchers.release()

    def _fetch(self, shard: str) -> None:
        if held := self._held[shard]:
            with suppress(OSError, KfvisionError), self._disk.lock(f"{held.name[:2]}.lock"):
                if not self._disk.exists(held.name):
                    draft = self._disk.local_path(f"{held.name}.draft")
                    with self._fetching, draft.open("r+b") as file:
                        file.write(self._pool.read(shard))
                    with self._disk.lock("room.lock"):  # or a count of the folder could miss it
                        draft.replace(self._disk.local_path(held.name))

    def _make_room(self, size: int, keep: str) -> bool:
        files = []
        for file in os.scandir(self._disk.uri):
            with suppress(FileNotFoundError):
                if _CACHED.fullmatch(file.name):
                    files.append((file.stat(), file.name))
        room = self._limit_bytes - sum(info.st_size for info, _ in files)
        is_over = room < 0  # the limit has been lowered
        promised = sum(info.st_size for info, name in files if name.endswith(".draft"))
        room = min(room, max(0, shutil.disk_usage(self._disk.uri).free - promised - _SPARE_BYTES))
        for info, name in sorted(files, key=lambda file: file[0].st_mtime):
            is_unused = time.time() - info.st_mtime > _UNUSED_S and not name.startswith(keep)
            if (is_over and room < 0) or (room < size and is_unused):
                self._disk.delete(name)
                room += info.st_size
        return room >= size


def _limit_bytes() -> int:
    text = os.environ.get("KFVISION_CACHE_GB") or _DEFAULT_GB
    try:
        return int(float(text) * 2**30)
    except (ValueError, OverflowError):
        raise InputError(f"KFVISION_CACHE_GB is '{text}'. Set it to a number, such as 20 or 0.") from None
