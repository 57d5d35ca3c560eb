"""Brings files up to date: which of them a sync looks at, how each is compared and copied, and which move at once."""

import fnmatch
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import filterfalse
from typing import Literal, NamedTuple

from kfvision import progress
from kfvision.storage import Entry
from kfvision.storage.parallel import CONNECTIONS, PART_BYTES, in_order, requests_in_order
from kfvision.storage.sync.folder_side import FolderSide
from kfvision.storage.sync.journal import Journal
from kfvision.storage.sync.sides import ChecksumMismatch, Checksums, FileChanged, FileFault, LargeCopy, Side, Verifier

_DRAFT = re.compile(r"(^|/)\.(kfvision-[0-9a-f-]+|[0-9a-f]{32})\.partial$")

_TRIES = 4
_MOST_SMALL_BYTES = 2 * PART_BYTES  # such a file is copied in one piece

_TINY_BYTES, _TINY_AHEAD = 2**18, 256
_SLOW_WRITE_S = 0.001
_HUGE_BYTES = 2**29


Outcome = Literal["unchanged", "copied", "unverified", "vanished"] | FileFault


class KeyFilter:
    """The keys that a sync looks at: those that the patterns leave, or else `only` the given ones."""

    def __init__(self, include: Sequence[str] = (), exclude: Sequence[str] = (), only: Sequence[str] = ()) -> None:
        self.only = frozenset(only)
        self._is_included = _matcher(include) if include else lambda key: not only or key in self.only
        self.is_excluded = _matcher(exclude) if exclude else lambda _: False

    def has(self, key: str) -> bool:
        return self._is_included(key) and not self.is_excluded(key) and not _DRAFT.search(key)


class PendingFile(NamedTuple):
    entry: Entry
    key: str  # in the target
    present: Entry | None
    fetched: tuple[bytes, Checksums] | None = None

    @property
    def is_large(self) -> bool:
        return self.entry.size > _MOST_SMALL_BYTES


_Done = tuple[PendingFile, Outcome]


@dataclass(frozen=True)
class Transfer:
    source: Side
    target: Side
    journal: Journal
    dry_run: bool
    has_bucket: bool

    def fetch(self, pending: PendingFile) -> PendingFile:
        """Reads a small file ahead. `update` deals with one that cannot be read."""
        with suppress(FileChanged, FileFault):
            if is_plain(pending.key):
                return pending._replace(fetched=self.source.read(pending.entry, again=False))
        return pending

    def update(self, pending: PendingFile, advance: Callable[[int], None] = lambda _: None) -> Outcome:
        """`advance` is told the bytes of a large file as they pass."""
        entry, key, present, _ = pending
        earlier_read = ""  # the hash of a read that did not match
        if not is_plain(key):
            return FileFault("its name has an empty part, '.' or '..', and may lead out of the target. Exclude it")
        for _ in range(_TRIES):
            try:
                if present and self._is_same(entry, present):
                    self.journal.set(key, entry.signature, present.signature)
                    return "unchanged"
                return "copied" if self.dry_run else self._copy(pending._replace(entry=entry), earlier_read, advance)
            except ChecksumMismatch as mismatch:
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
        last_source, last_target = self.journal.get(present.key)
        ours = self.source.sha256(entry, trusts_mark=not is_small and last_source in ("", entry.signature))
        theirs = self.target.sha256(present, trusts_mark=not is_small and last_target in ("", present.signature))
        return ours == theirs

    def _copy(self, pending: PendingFile, earlier_read: str, advance: Callable[[int], None]) -> Outcome:
        entry, key, _, fetched = pending
        if pending.is_large:
            expected = self.source.expected(entry)
            large = LargeCopy(expected, Verifier(expected, earlier_read), self.journal, advance)
            signature, is_verified = self.target.write_large(key, self.source, entry, large), large.is_verified
        else:
            content, expected = fetched if fetched and not earlier_read else self.source.read(entry, bool(earlier_read))
            verifier = Verifier(expected, earlier_read)
            verifier.update(content)
            is_verified = verifier.finish()
            signature = self.target.write(key, content, verifier.sha256)
        self.journal.set(key, entry.signature, signature)
        return "copied" if is_verified else "unverified"


def transfer_all(transfer: Transfer, pending: list[PendingFile]) -> Iterator[_Done]:
    small, large = [one for one in pending if not one.is_large], [one for one in pending if one.is_large]
    if small:
        with progress.Bar("Syncing", len(small), "files") as bar:
            for done in _transfer_small(transfer, small):
                bar.advance()
                yield done
    if large:
        with progress.Bar("Syncing large files", sum(one.entry.size >> 20 for one in large), "MiB") as bar:
            yield from _transfer_large(transfer, large, bar)


def is_plain(key: str) -> bool:
    """Whether it names one place below the target, on a disk as in a bucket."""
    return "\0" not in key and not {"", ".", ".."} & set(key.split("/"))


def _transfer_small(transfer: Transfer, small: list[PendingFile]) -> Iterator[_Done]:
    """Threads that each make many short system calls spend most of their time on passing the GIL around.

    So this thread writes the tiny downloads, unless the disk turns out to be one that has to be waited for.
    """

    def update(one: PendingFile) -> _Done:
        return one, transfer.update(one)

    def is_tiny_download(one: PendingFile) -> bool:
        return downloads and not one.present and one.entry.size <= _TINY_BYTES

    downloads = transfer.has_bucket and isinstance(transfer.target, FolderSide) and not transfer.dry_run
    spare_s = 0.1
    # After an interrupt, a notebook keeps the traceback, which would keep the threads of an unclosed generator.
    with closing(in_order(transfer.fetch, filter(is_tiny_download, small), CONNECTIONS, _TINY_AHEAD)) as fetched:
        for one in fetched:
            began_at = time.monotonic()
            yield update(one)
            spare_s += _SLOW_WRITE_S - (time.monotonic() - began_at)
            if spare_s < 0:
                yield from in_order(update, fetched, CONNECTIONS)
    rest = filterfalse(is_tiny_download, small)
    yield from requests_in_order(update, rest) if transfer.has_bucket else in_order(update, rest, 2, 1024)


def _transfer_large(transfer: Transfer, large: list[PendingFile], bar: progress.Bar) -> Iterator[_Done]:
    """Two at a time, since no part moves while a file is hashed, begun or finished.

    A huge one stays in this thread, where a signal can end its hashing.
    """
    is_over = threading.Event()
    moved_mib: deque[int] = deque()

    def update(one: PendingFile, count: Callable[[int], None]) -> _Done:
        left_mib = one.entry.size >> 20

        def advance(size: int) -> None:
            nonlocal left_mib
            if is_over.is_set():
                raise CancelledError
            step = min(size >> 20, left_mib)
            count(step)
            left_mib -= step

        outcome = transfer.update(one, advance)
        advance(one.entry.size)
        return one, outcome

    threads = ThreadPoolExecutor(2)
    try:
        for future in [threads.submit(update, one, moved_mib.append) for one in large if one.entry.size < _HUGE_BYTES]:
            while wait([future], 0.2).not_done or moved_mib:  # only this thread may report progress
                bar.advance(sum(moved_mib.popleft() for _ in range(len(moved_mib))))
            yield future.result()
        yield from (update(one, bar.advance) for one in large if one.entry.size >= _HUGE_BYTES)
    finally:
        is_over.set()
        threads.shutdown(cancel_futures=True)


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A pattern stands for a file, or a folder with all in it. Without a slash inside, it does so at any depth."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    names = [pattern.removeprefix("./").removesuffix("/") for pattern in patterns]
    starts = [start for name in names for start in ([name.lstrip("/")] if "/" in name else [name, f"*/{name}"])]
    starts += [re.sub(r"(^|/)\*\*/", r"\1", start) for start in starts if "**/" in start]  # also no folder at all
    pattern = re.compile("|".join(fnmatch.translate(start + end) for start in starts for end in ("", "/*")))
    return lambda key: pattern.match(key) is not None
