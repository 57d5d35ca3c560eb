"""One split of a prepared dataset, as tasks and loaders see it."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kfvision.data.prepared.shards import Position
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.data.source.files import Label
from kfvision.storage import Store


class Sample(NamedTuple):
    """All that a task is told about one sample."""

    label: Label  # None in prediction
    size: tuple[int, int]  # height and width of the pixels that a plan cuts from
    source_size: tuple[int, int]  # those of the upright source file, in which labels and predictions are given
    item: int = 0  # in training, which of its items this is: see `Task.count_items`
    extra: Any = None  # in inference, the value of `Task.extra_input`, if one was given
    frames: int = 1  # of a video: those that `View.frame` counts


class SplitRow(NamedTuple):
    number: int  # within its split
    sample: Sample
    position: Position


class Split:
    """One split's samples in the order of their keys. Rows stay in Arrow's memory until they are asked for."""

    def __init__(self, table: pa.Table, pool: Store, form: StoredForm) -> None:
        self.is_raw, self.is_video = form.encoding == "raw", form.is_video
        self.pool = pool
        self._table = table.drop_columns("key").combine_chunks()
        self.keys = _key_array(table["key"])
        self._item_starts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.keys) if self._item_starts is None else int(self._item_starts[-1])

    def list_items(self, counts: Sequence[int]) -> None:
        """From now on, each row has so many places. Its number and key stay."""
        self._item_starts = np.cumsum([0, *counts])

    def source_sizes(self) -> np.ndarray:
        """The height and width at each place."""
        sizes = np.stack([self._table[name].to_numpy() for name in ("source_height", "source_width")], 1)
        return sizes if self._item_starts is None else sizes.repeat(np.diff(self._item_starts), 0)

    def rows(self, places: Sequence[int]) -> list[SplitRow]:
        if self._item_starts is None:
            return self._numbered(places)
        rows = self._numbered((np.searchsorted(self._item_starts, places, "right") - 1).tolist())
        items = (place - int(self._item_starts[row.number]) for place, row in zip(places, rows, strict=True))
        return [row._replace(sample=row.sample._replace(item=item)) for row, item in zip(rows, items, strict=True)]

    def _numbered(self, numbers: Sequence[int]) -> list[SplitRow]:
        rows = []
        for number, row in zip(numbers, self._table.take(pa.array(numbers, pa.int64())).to_pylist(), strict=True):
            sizes = (row["height"], row["width"]), (row["source_height"], row["source_width"])
            sample = Sample(json.loads(row["label"]), *sizes, frames=row.get("frames", 1))
            rows.append(SplitRow(number, sample, Position(row["shard"], row["offset"], row["length"], row["crc32"])))
        return rows


def _key_array(keys: pa.ChunkedArray) -> np.ndarray:
    """A column of keys as a (count, 32) array of bytes."""
    flat = keys.combine_chunks()
    if not len(flat):
        return np.zeros((0, 32), np.uint8)
    return np.frombuffer(flat.buffers()[1], np.uint8, 32 * len(flat), 32 * flat.offset).reshape(-1, 32)
