"""A table of results that can be computed again, as Parquet files that are only ever added to."""

import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kfvision.storage.parallel import in_order
from kfvision.storage.records import Damaged, read_table, write_table
from kfvision.storage.store import Store

if TYPE_CHECKING:
    import pyarrow as pa

_FILE = re.compile(r"[0-9a-f]{20}\.parquet")
_ADD_EVERY_S, _ADD_FROM_BYTES = 15, 32 * 2**20  # what a kill can cost, and what waits in memory
_FILES_AT_ONCE = 8


class GrowingTable:
    """Any number of runs may read it and add to it at once."""

    def __init__(self, store: Store, kind: str) -> None:
        self._store, self._kind = store, kind
        self._added_at = time.monotonic()

    def parts(self) -> Iterator["pa.Table"]:
        """A damaged file counts as missing."""
        names = sorted(entry.key for entry in self._store.walk() if _FILE.fullmatch(entry.key))
        return filter(None, in_order(self._read, names, _FILES_AT_ONCE))

    def is_due(self, waiting_bytes: int) -> bool:
        return waiting_bytes >= _ADD_FROM_BYTES or time.monotonic() - self._added_at >= _ADD_EVERY_S

    def add(self, part: "pa.Table", rows_id: str) -> None:
        """`rows_id` is a `content_id` of the rows' keys, so two runs that write the same name have the same to say."""
        write_table(self._store, f"{rows_id}.parquet", self._kind, part)
        self._added_at = time.monotonic()

    def _read(self, name: str) -> "pa.Table | None":
        try:
            return read_table(self._store, name, self._kind)
        except Damaged:
            return None
