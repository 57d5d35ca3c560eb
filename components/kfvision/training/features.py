"""A frozen backbone's features of the inference view, stored by sample key."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.storage.growing_table import GrowingTable


class StoredFeatures:
    """Those of some samples, in one array. `keys` is a (count, 32) array of bytes."""

    def __init__(self, store: Store, keys: NDArray[np.uint8], width: int) -> None:
        self._table, self._keys = GrowingTable(store, "features"), keys
        self.values = np.empty((len(keys), width), np.float32)
        self.is_known = np.zeros(len(keys), bool)
        self._unsaved: list[int] = []

    def read(self, on_progress: Callable[[], None] = lambda: None) -> None:
        keys = _as_strings(self._keys)
        order = np.argsort(keys)
        for table in self._table.parts():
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
        if self._table.is_due(len(self._unsaved) * self.values[0].nbytes):
            self.save()

    def save(self) -> None:
        if self._unsaved:
            keys, values = self._keys[self._unsaved], self.values[self._unsaved]
            columns = {
                "key": pa.array([key.tobytes() for key in keys], pa.binary(32)),
                "features": pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]),
            }
            self._table.add(pa.table(columns), content_id(keys.tobytes().hex()))
        self._unsaved = []


def _as_strings(keys: NDArray[np.uint8]) -> NDArray[Any]:
    return np.ascontiguousarray(keys).view("S32").ravel()
