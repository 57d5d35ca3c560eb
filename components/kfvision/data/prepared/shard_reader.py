"""Checked reads of samples from a pool's shards: inline from this node's disk, and many at once from afar."""

import fcntl
import math
import os
import re
import shutil
import tarfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from kfvision.data.prepared.shards import Position, mark_suspect
from kfvision.errors import InputError, KfvisionError, Unavailable
from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.storage.folder import FolderStore, is_across_network
from kfvision.storage.parallel import PART_BYTES
from kfvision.storage.records import Damaged
from kfvision.system.machine import cache_folder

_SPARE_BYTES = 2 * 2**30  # for checkpoints on their way to the workspace
_MODEST_BYTES, _SPARE_SHARE = 20 * 2**30, 0.1  # with no limit set, a larger cache leaves so much of the disk free
_LOOK_EVERY_S, _TOUCH_EVERY_S, _ASK_AGAIN_S = 1, 60, 600
_UNUSED_S, _FORGOTTEN_S = 3600, 7 * 86400
_EARLY_SHARE = 0.1  # of a shard that is arriving, so much is read by range. Then its readers wait for it
_FETCHES_OF_A_PROCESS, _FETCHES_OF_A_NODE = 6, 32
_CACHED = re.compile(r"[0-9a-f]{20}\.tar(\.draft)?")  # the folder may hold a user's files too

T = TypeVar("T")

# For 5,000 samples a second at 50 ms each. Each read has a thread, and a pod may have few thousands of those.
_READS_OF_A_PROCESS, _READS_OF_A_NODE = 256, 1024


class PendingRead(NamedTuple, Generic[T]):
    result: Callable[[], T]
    is_remote: bool  # it is not from this node's disk, and so is under way in a thread


@dataclass
class _CachedShard:
    name: str
    is_damaged: bool = False
    touched_at: float = -math.inf
    missed_at: float = -math.inf
    asked_at: float = -math.inf
    least_size: int = 0
    bytes_missed: int = 0
    arrival: threading.Event | None = None  # from the start of its fetch


class ShardReader:
    """Make it in the process that reads, since a fork takes none of its threads along."""

    def __init__(self, pool: Store, caches: bool = True, readers: int = 1) -> None:
        """`readers` is the number of processes on this node that read the same shards."""
        self._pool = pool
        self._own_disk = pool if isinstance(pool, FolderStore) and not is_across_network(pool.uri) else None
        self.cache = ShardCache(pool, readers) if caches and not self._own_disk else None
        at_once = max(4, min(_READS_OF_A_PROCESS, _READS_OF_A_NODE // readers))
        self._threads = ThreadPoolExecutor(at_once, "read")  # it grows only as far as reads wait

    def start(self, member: Position, fills_cache: bool = True) -> PendingRead[bytearray]:
        place = self._on_disk(member.shard, fills_cache)
        if place:
            disk, name = place
            disk.expect_range(name, member.offset, member.length)
        return self._pending(partial(self.read, member), is_remote=place is None)

    def start_parts(self, member: Position, read: Callable[[], T], fills_cache: bool = True) -> PendingRead[T]:
        """`read` calls `read_part` on the member."""
        return self._pending(read, is_remote=self._on_disk(member.shard, fills_cache) is None)

    def close(self) -> None:
        """Drops the reads and fetches that have not begun. The threads end when those under way are done."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self.cache:
            self.cache.drop_waiting_fetches()

    def read(self, position: Position) -> bytearray:
        return self.read_part(position, 0, position.length, lambda content: zlib.crc32(content) == position.crc32)

    def read_part(self, member: Position, start: int, length: int, is_sound: Callable[[bytearray], bool]) -> bytearray:
        shard, offset = member.shard, member.offset + start

        def read_sound(store: Store, key: str) -> bytearray | None:
            content = store.read_range(key, offset, length)
            return content if len(content) == length and is_sound(content) else None

        name = self.cache.find_or_await(shard, offset, length) if self.cache else None
        if self.cache and name:
            with suppress(OSError):
                content = read_sound(self.cache.disk, name)
                if content is not None:
                    return content
            self.cache.discard(shard)
        with suppress(FileNotFoundError):
            content = read_sound(self._pool, shard)
            if content is not None:
                return content
        raise self._damaged(member)

    def members(self, positions: Sequence[Position]) -> Iterator[tuple[str, bytes]]:
        """The suffix and content of each. All lie in one shard."""
        shard = self._pool.read(positions[0].shard) if positions else b""
        for position in positions:
            header = shard[position.offset - tarfile.BLOCKSIZE : position.offset]
            name = header.partition(b"\0")[0].decode(errors="replace")
            content = shard[position.offset : position.offset + position.length]
            if zlib.crc32(content) != position.crc32:
                raise self._damaged(position)
            yield name.partition(".")[2], content

    def _on_disk(self, shard: str, fills_cache: bool) -> tuple[FolderStore, str] | None:
        if self.cache:
            name = self.cache.find(shard, fetches=fills_cache)
            return (self.cache.disk, name) if name and self.cache.is_near else None
        return (self._own_disk, shard) if self._own_disk else None

    def _pending(self, read: Callable[[], T], is_remote: bool) -> PendingRead[T]:
        return PendingRead(self._threads.submit(read).result if is_remote else read, is_remote)

    def _damaged(self, position: Position) -> Damaged:
        with suppress(KfvisionError):
            mark_suspect(self._pool, position.shard)
        return Damaged(
            f"The shard {self._pool.uri_of(position.shard)} is damaged or missing. "
            "Run again on the same data: prepare stores its damaged samples anew."
        )


class ShardCache:
    """Whole shards of a bucket or a network volume, on this node's disk. One process fetches a shard, and all read it.

    Shards that are in use never give way to others. Each epoch reads every sample once, so swapping would gain nothing.
    """

    def __init__(self, pool: Store, readers: int = 1) -> None:
        """`readers` is the number of processes on this node that read the same shards."""
        self._pool, self._readers, self._limit_bytes = pool, readers, _limit_bytes()
        self.disk = FolderStore(cache_folder() / "shards")
        self._copies: dict[str, _CachedShard] = {}
        self._refused_at = -math.inf  # for want of room, which another training may free
        self._wanted: dict[str, _CachedShard] = {}  # in the order of their turns
        self._free_turns = max(1, min(_FETCHES_OF_A_PROCESS, _FETCHES_OF_A_NODE // readers))
        self._turns = threading.Lock()
        if self._limit_bytes is not None and self.disk.is_folder():  # the limit may have been lowered
            with suppress(OSError, KfvisionError), self.disk.lock("room.lock"):
                self._make_room(0)
        self.is_near = not is_across_network(self.disk.uri)
        if not self.is_near:  # such as a home on NFS: it may have a quota, and is no nearer than another volume
            if pool.is_local:
                self._limit_bytes = 0
            elif self._limit_bytes is None:
                self._limit_bytes = _MODEST_BYTES

    @property
    def is_full(self) -> bool:
        return self._limit_bytes == 0 or time.monotonic() - self._refused_at < _ASK_AGAIN_S

    def find(self, shard: str, fetches: bool = True) -> str | None:
        """The name of the shard's copy on the disk. If there is none, it `fetches` one, but never waits."""
        copy, now = self._copy_of(shard), time.monotonic()
        if copy.is_damaged or self._limit_bytes == 0:
            return None
        if now - copy.touched_at < _TOUCH_EVERY_S:
            return copy.name
        if now - copy.missed_at > _LOOK_EVERY_S:
            with suppress(OSError):
                os.utime(self.disk.uri_of(copy.name))
                copy.touched_at = now
                return copy.name
            copy.missed_at = now
        if fetches and not (self.is_full or now - copy.asked_at < _ASK_AGAIN_S):
            copy.asked_at = now
            with self._turns:
                self._wanted[shard] = copy
                self._start_fetches()
        return None

    def find_or_await(self, shard: str, offset: int, length: int) -> str | None:
        """For a read that would else go to the pool. It waits only for a shard that is arriving right now."""
        copy = self._copy_of(shard)
        copy.least_size = max(copy.least_size, offset + length)
        if copy.arrival and copy.bytes_missed > _EARLY_SHARE * copy.least_size / self._readers:
            copy.arrival.wait()
        copy.bytes_missed += length
        return self.find(shard, fetches=False)

    def drop_waiting_fetches(self) -> None:
        with self._turns:
            self._wanted.clear()

    def discard(self, shard: str) -> None:
        copy = self._copy_of(shard)
        copy.is_damaged = True
        with suppress(OSError):
            self.disk.delete(copy.name)

    def _copy_of(self, shard: str) -> _CachedShard:
        return self._copies.get(shard) or self._copies.setdefault(
            shard, _CachedShard(f"{content_id(self._pool.uri_of(shard))}.tar")
        )

    def _start_fetches(self) -> None:
        """Each is a daemon, since a process that has read all that it needs should not wait for them."""
        while self._wanted and self._free_turns:
            shard = next(iter(self._wanted))
            copy = self._wanted.pop(shard)
            copy.arrival = threading.Event()
            self._free_turns -= 1
            threading.Thread(target=self._take_turn, args=(shard, copy, copy.arrival), daemon=True).start()

    def _take_turn(self, shard: str, copy: _CachedShard, arrival: threading.Event) -> None:
        try:
            if not self.disk.exists(copy.name) and self._admit(shard, copy.name):
                self._fetch(shard, copy.name)
        except (FileNotFoundError, Unavailable):
            pass  # another process has finished it, or the readers will meet the same error
        except (OSError, KfvisionError):  # a cache that cannot be written only makes reading slower
            self._refused_at = time.monotonic()
        finally:
            copy.missed_at = -math.inf
            arrival.set()
            with self._turns:
                self._free_turns += 1
                self._start_fetches()

    def _admit(self, shard: str, name: str) -> bool:
        """A draft of the shard's full size holds its place, so that the processes together keep to the limit."""
        draft = f"{name}.draft"
        if self.is_full and not self.disk.exists(draft):
            return False
        size = self._pool.entry(shard).size
        with self.disk.lock("room.lock"):
            if self.disk.exists(name) or self.disk.exists(draft):
                return True
            if not self._make_room(size):
                self._refused_at = time.monotonic()
                return False
            with self.disk.local_path(draft).open("wb") as file:
                file.truncate(size)
        return True

    def _fetch(self, shard: str, name: str) -> None:
        draft = self.disk.local_path(f"{name}.draft")
        with draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if self.disk.exists(name):
                return
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, size, PART_BYTES):
                file.write(self._pool.read_range(shard, offset, min(PART_BYTES, size - offset)))
            file.flush()
            with self.disk.lock("room.lock"):  # or a count of the folder could miss it
                draft.replace(self.disk.local_path(name))

    def _make_room(self, size: int) -> bool:
        files = []
        for file in os.scandir(self.disk.uri):
            with suppress(FileNotFoundError):
                if _CACHED.fullmatch(file.name):
                    files.append((file.stat(), file.name))
        held = sum(info.st_size for info, _ in files)
        promised = sum(info.st_size for info, name in files if name.endswith(".draft"))
        disk = shutil.disk_usage(self.disk.uri)
        most = held + disk.free - promised  # if the cache took all that is free
        limit = max(_MODEST_BYTES, most - _SPARE_SHARE * disk.total) if self._limit_bytes is None else self._limit_bytes
        room = min(limit, most - _SPARE_BYTES) - held
        for info, name in sorted(files, key=lambda file: file[0].st_mtime):
            idle_s = time.time() - info.st_mtime
            is_over = held > limit if self._limit_bytes is not None else held > _MODEST_BYTES and idle_s > _FORGOTTEN_S
            if is_over or (size and room < size and idle_s > _UNUSED_S):
                self.disk.delete(name)
                room, held = room + info.st_size, held - info.st_size
        return room >= size


def _limit_bytes() -> int | None:
    text = os.environ.get("KFVISION_CACHE_GB")
    if not text:
        return None
    try:
        return max(0, int(float(text) * 2**30))
    except (ValueError, OverflowError):
        raise InputError(f"KFVISION_CACHE_GB is '{text}'. Set it to a number, such as 20 or 0.") from None
