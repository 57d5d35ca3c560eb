"""A table of results that can be computed again, as Parquet files that are only ever added to."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from kfvision.storage.parallel import in_order, read_each
from kfvision.storage.ranged_file import RangedFile
from kfvision.storage.records import Damaged, read_table, write_table
from kfvision.storage.store import Entry, Store

_FILE = re.compile(r"[0-9a-f]{20}\.parquet")
_ADD_EVERY_S, _ADD_FROM_BYTES = 15, 32 * 2**20  # what a kill can cost, and what waits in memory
_FILES_AT_ONCE = 8


class GrowingTable:
    """Any number of runs may read it and add to it at once."""

    def __init__(self, store: Store, kind: str) -> None:
        self._store, self._kind = store, kind
        self._added_at = time.monotonic()
        self._key_starts: dict[Entry, NDArray[np.uint64]] = {}

    def parts(self, names: Iterable[str] | None = None) -> Iterator[pa.Table]:
        """These files, or all. A damaged one counts as missing."""
        names = [entry.key for entry in self._files()] if names is None else names
        return filter(None, in_order(self._read, names, _FILES_AT_ONCE))

    def index(self) -> "KeyIndex":
        """It reads only the column `key`, which is a small share of a file, and only of files that it has not met."""
        files = self._files()
        new = [entry for entry in files if entry not in self._key_starts]
        self._key_starts.update(zip(new, read_each(self._store, self._read_key_starts, new), strict=True))
        return KeyIndex({entry.key: self._key_starts[entry] for entry in files})

    def is_due(self, waiting_bytes: int) -> bool:
        return waiting_bytes >= _ADD_FROM_BYTES or time.monotonic() - self._added_at >= _ADD_EVERY_S

    def add(self, part: pa.Table, rows_id: str) -> None:
        """`rows_id` is a `content_id` of the rows' keys, so two runs that write the same name have the same to say."""
        write_table(self._store, f"{rows_id}.parquet", self._kind, part)
        self._added_at = time.monotonic()

    def _read(self, name: str) -> pa.Table | None:
        try:
            return read_table(self._store, name, self._kind)
        except Damaged:
            return None

    def _files(self) -> list[Entry]:
        return sorted(entry for entry in self._store.walk() if _FILE.fullmatch(entry.key))

    def _read_key_starts(self, entry: Entry) -> NDArray[np.uint64]:
        try:
            return _starts_of(pq.ParquetFile(RangedFile(self._store, entry)).read(["key"])["key"].to_pylist())
        except (OSError, pa.ArrowException, LookupError, TypeError, ValueError):  # damaged, or gone
            return _starts_of([])


class KeyIndex:
    """Which files may hold a sample key. It is only a hint: a checksum needs the whole file."""

    def __init__(self, starts_by_file: Mapping[str, NDArray[np.uint64]]) -> None:
        starts = np.concatenate([_starts_of([]), *starts_by_file.values()])
        files = np.arange(len(starts_by_file), dtype=np.int32).repeat([len(one) for one in starts_by_file.values()])
        order = np.argsort(starts)
        self._names, self._starts, self._files = list(starts_by_file), starts[order], files[order]

    def files_with(self, keys: Iterable[bytes]) -> list[str]:
        starts = _starts_of(keys)
        firsts, ends = np.searchsorted(self._starts, starts), np.searchsorted(self._starts, starts, "right")
        numbers = {number for first, end in zip(firsts, ends, strict=True) for number in self._files[first:end]}
        return [self._names[number] for number in sorted(numbers)]


def _starts_of(keys: Iterable[bytes]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(key[:8] for key in keys), np.uint64)
