"""A frozen backbone's features of the inference view, stored by sample key. Their files are only ever added to."""

import hashlib
import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.storage import Store
from kfvision.storage.parallel import in_order
from kfvision.storage.records import Damaged, read_table, write_table

FILE = re.compile(r"[0-9a-f]{20}\.parquet")

_SAVE_EVERY_S, _SAVE_FROM_BYTES = 15, 64 * 2**20
_FILES_AT_ONCE = 4


class StoredFeatures:
    """Those of some samples, in one array. `keys` is a (count, 32) array of bytes."""

    def __init__(self, store: Store, keys: NDArray[np.uint8], width: int) -> None:
        self._store, self._keys = store, keys
        self.values = np.empty((len(keys), width), np.float32)
        self.is_known = np.zeros(len(keys), bool)
        self._unsaved: list[int] = []
        self._saved_at = time.monotonic()

    def read(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """A damaged file counts as missing, so its features are computed again."""
        keys = _as_strings(self._keys)
        order = np.argsort(keys)
        names = sorted(entry.key for entry in self._store.walk() if FILE.fullmatch(entry.key))
        for table in filter(None, in_order(self._read_file, names, _FILES_AT_ONCE)):
            theirs = np.array(table["key"].to_pylist(), "S32")
            places = order[np.searchsorted(keys, theirs, sorter=order).clip(max=len(keys) - 1)]
            is_wanted = (keys[places] == theirs) & ~self.is_known[places]
            values = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
            self.values[places[is_wanted]] = values[is_wanted]
            self.is_known[places[is_wanted]] = True
            on_progress()

    def add(self, places: list[int], values: NDArray[np.float32]) -> None:
        self.values[places], self.is_known[places] = values, True
        self._unsaved += places

    def save_if_due(self) -> None:
        is_large = len(self._unsaved) * self.values[0].nbytes >= _SAVE_FROM_BYTES
        if is_large or time.monotonic() - self._saved_at >= _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            keys, values = self._keys[self._unsaved], self.values[self._unsaved]
            columns = {
                "key": pa.array([key.tobytes() for key in keys], pa.binary(32)),
                "features": pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]),
            }
            name = f"{hashlib.sha256(keys.tobytes()).hexdigest()[:20]}.parquet"
            write_table(self._store, name, "features", pa.table(columns))
        self._unsaved, self._saved_at = [], time.monotonic()

    def _read_file(self, name: str) -> pa.Table | None:
        try:
            return read_table(self._store, name, "features")
        except Damaged:
            return None


def _as_strings(keys: NDArray[np.uint8]) -> NDArray[Any]:
    return np.ascontiguousarray(keys).view("S32").ravel()
