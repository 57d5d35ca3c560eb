"""Brings one file up to date."""

import fnmatch
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse
from typing import Literal, NamedTuple

from kfvision import progress
from kfvision.storage import Entry
from kfvision.storage.parallel import CONNECTIONS, PART_BYTES, in_order, requests_in_order
from kfvision.storage.sync.folder_side import FolderSide
from kfvision.storage.sync.index import SyncIndex
from kfvision.storage.sync.sides import Check, Expected, FileChanged, FileFault, LargeCopy, Mismatch, Side

# MERGED: Which keys a sync looks at, and which it refuses to write.

_DRAFT = re.compile(r"(^|/)\.(kfvision-[0-9a-f-]+|[0-9a-f]{32})\.partial$")


class KeyFilter:
    def __init__(self, include: Sequence[str], exclude: Sequence[str]) -> None:
        self._is_included = _matcher(include) if include else lambda _: True
        self.is_excluded = _matcher(exclude) if exclude else lambda _: False

    def has(self, key: str) -> bool:
        return self._is_included(key) and not self.is_excluded(key) and not _DRAFT.search(key)

    @classmethod
    def of_files(cls, keys: Sequence[str]) -> "KeyFilter":
        key_filter = cls((), ())
        key_filter._is_included = frozenset(keys).__contains__
        return key_filter


def is_plain(key: str) -> bool:
    """Whether it names one place below the target, on a disk as in a bucket."""
    return "\0" not in key and not {"", ".", ".."} & set(key.split("/"))


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A pattern stands for a file, or a folder with all in it. Without a slash inside, it does so at any depth."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    names = [pattern.removeprefix("./").removesuffix("/") for pattern in patterns]
    starts = [start for name in names for start in ([name.lstrip("/")] if "/" in name else [name, f"*/{name}"])]
    starts += [re.sub(r"(^|/)\*\*/", r"\1", start) for start in starts if "**/" in start]  # also no folder at all
    pattern = re.compile("|".join(fnmatch.translate(start + end) for start in starts for end in ("", "/*")))
    return lambda key: pattern.match(key) is not None


# MERGED: (the main part)

_TRIES = 4
_MOST_SMALL_BYTES = 2 * PART_BYTES  # such a file is copied in one piece


class Pending(NamedTuple):
    entry: Entry
    key: str  # in the target
    present: Entry | None
    fetched: tuple[bytes, Expected] | None = None

    @property
    def is_large(self) -> bool:
        return self.entry.size > _MOST_SMALL_BYTES


Outcome = Literal["unchanged", "copied", "unverified", "vanished"] | FileFault


@dataclass(frozen=True)
class Transfer:
    source: Side
    target: Side
    index: SyncIndex
    dry_run: bool
    has_bucket: bool

    def fetch(self, pending: Pending) -> Pending:
        """Reads a small file ahead. `settle` deals with one that cannot be read."""
        with suppress(FileChanged, FileFault):
            if is_plain(pending.key):
                return pending._replace(fetched=self.source.read(pending.entry, again=False))
        return pending

    def settle(self, pending: Pending, advance: Callable[[int], None] = lambda _: None) -> Outcome:
        """`advance` is told the bytes of a large file as they pass."""
        (entry, key, present, _), earlier_read = pending, ""
        if not is_plain(key):
            return FileFault("its name has an empty part, '.' or '..', and may lead out of the target. Exclude it")
        for _ in range(_TRIES):
            try:
                if present and self._is_same(entry, present):
                    self.index.set(key, entry.signature, present.signature)
                    return "unchanged"
                return "copied" if self.dry_run else self._copy(pending._replace(entry=entry), earlier_read, advance)
            except Mismatch as mismatch:
                earlier_read, fault = mismatch.sha256, "its content does not match its checksum. Upload it again"
            except FileChanged:
                present, fault = None, "it keeps changing. Sync again when it is written"
                try:
                    entry = self.source.entry(entry.key)
                except FileNotFoundError:
                    return "vanished"
            except FileFault as error:
                return error
        return FileFault(fault)

    def _is_same(self, entry: Entry, present: Entry) -> bool:
        if entry.size != present.size or not present.signature:
            return False
        is_small = entry.size <= _MOST_SMALL_BYTES  # a larger object's ETag is seldom an MD5
        if self.has_bucket and is_small and self.source.md5(entry) == self.target.md5(present):
            return True
        trusts_marks = [
            not is_small and known in ("", now.signature)
            for known, now in zip(self.index.get(present.key), (entry, present), strict=True)
        ]
        return self.source.sha256(entry, trusts_marks[0]) == self.target.sha256(present, trusts_marks[1])

    def _copy(self, pending: Pending, earlier_read: str, advance: Callable[[int], None]) -> Outcome:
        entry, key, _, fetched = pending
        if pending.is_large:
            expected = self.source.expected(entry)
            large = LargeCopy(expected, Check(expected, earlier_read), self.index, advance)
            signature, is_verified = self.target.write_large(key, self.source, entry, large), large.is_verified
        else:
            content, expected = fetched if fetched and not earlier_read else self.source.read(entry, bool(earlier_read))
            (check := Check(expected, earlier_read)).update(content)
            is_verified, signature = check.finish(), self.target.write(key, content, check.sha256)
        self.index.set(key, entry.signature, signature)
        return "copied" if is_verified else "unverified"


# MERGED: Which files of a sync move at the same time, and in which thread.

_TINY_BYTES, _TINY_AHEAD = 2**18, 256
_SLOW_WRITE_S = 0.001
_HUGE_BYTES = 2**29

Settled = tuple[Pending, Outcome]


def settle_all(transfer: Transfer, pending: list[Pending]) -> Iterator[Settled]:
    small, large = [one for one in pending if not one.is_large], [one for one in pending if one.is_large]
    if small:
        with progress.Bar("Syncing", len(small), "files") as bar:
            for settled in _settle_small(transfer, small):
                bar.advance()
                yield settled
    if large:
        with progress.Bar("Syncing large files", sum(one.entry.size >> 20 for one in large), "MiB") as bar:
            yield from _settle_large(transfer, large, bar)


def _settle_small(transfer: Transfer, small: list[Pending]) -> Iterator[Settled]:
    """Threads that each make many short system calls spend most of their time on passing the GIL around.

    So this thread writes the tiny downloads, unless the disk turns out to be one that has to be waited for.
    """

    def settle(one: Pending) -> Settled:
        return one, transfer.settle(one)

    def is_tiny_download(one: Pending) -> bool:
        return downloads and not one.present and one.entry.size <= _TINY_BYTES

    downloads = transfer.has_bucket and isinstance(transfer.target, FolderSide) and not transfer.dry_run
    fetched, spare_s = in_order(transfer.fetch, filter(is_tiny_download, small), CONNECTIONS, _TINY_AHEAD), 0.1
    for one in fetched:
        began_at = time.monotonic()
        yield settle(one)
        spare_s += _SLOW_WRITE_S - (time.monotonic() - began_at)
        if spare_s < 0:
            yield from in_order(settle, fetched, CONNECTIONS)
    rest = filterfalse(is_tiny_download, small)
    yield from requests_in_order(settle, rest) if transfer.has_bucket else in_order(settle, rest, 2, 1024)


def _settle_large(transfer: Transfer, large: list[Pending], bar: progress.Bar) -> Iterator[Settled]:
    """Two at a time, since no part moves while a file is hashed, begun or finished.

    A huge one stays in this thread, where a signal can end its hashing.
    """
    is_over = threading.Event()
    moved_mib: deque[int] = deque()

    def settle(one: Pending, count: Callable[[int], None]) -> Settled:
        left_mib = one.entry.size >> 20

        def advance(size: int) -> None:
            nonlocal left_mib
            if is_over.is_set():
                raise CancelledError
            count(step := min(size >> 20, left_mib))
            left_mib -= step

        outcome = transfer.settle(one, advance)
        advance(one.entry.size)
        return one, outcome

    threads = ThreadPoolExecutor(2)
    try:
        for future in [threads.submit(settle, one, moved_mib.append) for one in large if one.entry.size < _HUGE_BYTES]:
            while wait([future], 0.2).not_done or moved_mib:  # the caller may have silenced this thread
                bar.advance(sum(moved_mib.popleft() for _ in range(len(moved_mib))))
            yield future.result()
        yield from (settle(one, bar.advance) for one in large if one.entry.size >= _HUGE_BYTES)
    finally:
        is_over.set()
        threads.shutdown(cancel_futures=True)
