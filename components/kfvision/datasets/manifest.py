"""A prepared dataset: a manifest of keys, labels, splits and positions over the shard pools."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kfvision.datasets.audit import Kept
from kfvision.datasets.pixels import StoredForm
from kfvision.datasets.shards import ORIGINALS, Position, ShardReader, Stored
from kfvision.datasets.source import Label
from kfvision.identity import content_id
from kfvision.storage import Store, open_store
from kfvision.storage.formats import read_record, read_table, write_record, write_table
from kfvision.storage.parallel import read_each
from kfvision.workspace import Workspace

_POSITION = [("shard", pa.dictionary(pa.int32(), pa.string())), *((name, pa.int64()) for name in Position._fields[1:])]
_SIZES = ("height", "width", "source_height", "source_width")
_SCHEMA = pa.schema(
    [
        ("key", pa.binary(32)),
        ("label", pa.large_string()),  # JSON
        ("split", pa.dictionary(pa.int32(), pa.string())),
        ("path", pa.large_string()),  # where the file lay when the manifest was written; no part of the id
        *_POSITION,
        *((name, pa.int32()) for name in _SIZES),
        *((f"original_{name}", kind) for name, kind in _POSITION),
    ]
)


class Sample(NamedTuple):
    """All that a task is told about one sample."""

    label: Label  # None in prediction
    size: tuple[int, int]  # height and width of the pixels that a plan cuts from
    source_size: tuple[int, int]  # those of the upright source file, in which labels and predictions are given


class Row(NamedTuple):
    number: int  # within its split
    sample: Sample
    position: Position


class Original(NamedTuple):
    key: bytes
    label: Label
    path: str
    content: bytes


class Split:
    """One split's samples in the order of their keys. Rows stay in Arrow's memory until they are asked for."""

    def __init__(self, table: pa.Table, pool: Store, is_raw: bool) -> None:
        self.is_raw = is_raw
        self.is_local = pool.is_local
        self._pool, self._reader = pool, ShardReader(pool)
        self._table = table.select(["label", *Position._fields, *_SIZES]).combine_chunks()
        self.keys = key_array(table["key"])
        self._verified = np.zeros(len(table), bool)

    def __len__(self) -> int:
        return len(self.keys)

    def rows(self, numbers: Sequence[int]) -> list[Row]:
        columns = self._table.take(pa.array(numbers, pa.int64())).to_pydict().values()
        return [
            Row(number, Sample(json.loads(label), (height, width), (source_height, source_width)), Position(*position))
            for number, label, *position, height, width, source_height, source_width in zip(
                numbers, *columns, strict=True
            )
        ]

    def read(self, rows: Iterable[Row]) -> list[bytearray]:
        """The stored image files. On a local disk, only the first read of each is verified."""
        return read_each(self._pool, self._read, rows)

    def _read(self, row: Row) -> bytearray:
        content = self._reader.read(row.position, verify=not (self.is_local and self._verified[row.number]))
        self._verified[row.number] = True
        return content


class Dataset:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.workspace = Workspace.holding(store)
        record = read_record(store, "dataset.json", "dataset")
        self.id: str = record["id"]
        self.task: str = record["task"]
        self.classes: list[str] = record["classes"]
        self.split_sizes: dict[str, int] = record["splits"]
        self.form = StoredForm(**record["form"])
        self._pool = self.workspace.shards(record["pool"])

    @classmethod
    def open(cls, uri: str) -> "Dataset":
        return cls(open_store(uri))

    def split(self, name: str) -> Split:
        return Split(self._rows_of(name), self._pool, self.form.encoding == "raw")

    def paths(self, split: str, numbers: Sequence[int]) -> list[str]:
        paths: list[str] = self._rows_of(split)["path"].take(pa.array(numbers, pa.int64())).to_pylist()
        return paths

    def test_originals(self, only: Collection[bytes] | None = None) -> Iterator[Original]:
        pool = self.workspace.shards(ORIGINALS)
        reader = ShardReader(pool, caches=only is None)

        def read(row: dict[str, Any]) -> Original:
            content = reader.read(Position(*(row[f"original_{name}"] for name in Position._fields)))
            return Original(row["key"], json.loads(row["label"]), row["path"], bytes(content))

        for batch in self._rows_of("test").to_batches(64):
            yield from read_each(pool, read, (row for row in batch.to_pylist() if only is None or row["key"] in only))

    def _rows_of(self, split: str) -> pa.Table:
        return read_table(self.store, "manifest.parquet", "dataset").filter(pc.field("split") == split)


def key_array(keys: pa.ChunkedArray) -> np.ndarray:
    """A column of keys as a (count, 32) array of bytes."""
    flat = keys.combine_chunks()
    if not len(flat):
        return np.zeros((0, 32), np.uint8)
    return np.frombuffer(flat.buffers()[1], np.uint8, 32 * len(flat), 32 * flat.offset).reshape(-1, 32)


def dataset_id(task: str, form: StoredForm, samples: Sequence[Kept]) -> str:
    rows = hashlib.sha256()
    for sample in samples:
        rows.update(sample.key + json.dumps([sample.label, sample.split], sort_keys=True).encode())
    return content_id(task, form.id, rows.hexdigest())


def write_dataset(
    store: Store,
    facts: Mapping[str, Any],
    form: StoredForm,
    samples: Sequence[Kept],
    pixels: Mapping[bytes, Stored | str],
    originals: Mapping[bytes, Stored | str],
) -> None:
    """Write the manifest, then the record that makes it a dataset.

    A finished dataset is left alone, unless a shard that it names was deleted and its samples lie elsewhere now.
    """
    if store.exists("dataset.json") and _has_all_shards(store, form):
        return
    columns: list[list[Any]] = [[] for _ in _SCHEMA]
    for key, label, split, path in samples:
        stored, original = pixels[key], originals[key] if split == "test" else None
        assert isinstance(stored, Stored)
        original_position = original.position if isinstance(original, Stored) else (None,) * len(_POSITION)
        values = (key, json.dumps(label), split, path, *stored.position, *stored.sizes, *original_position)
        for column, value in zip(columns, values, strict=True):
            column.append(value)
    write_table(store, "manifest.parquet", "dataset", pa.table(columns, schema=_SCHEMA))
    write_record(store, "dataset.json", "dataset", {**facts, "form": asdict(form), "pool": form.id})


def _has_all_shards(store: Store, form: StoredForm) -> bool:
    table, workspace = read_table(store, "manifest.parquet", "dataset"), Workspace.holding(store)
    return all(
        set(table[column].cast(pa.string()).drop_null().unique().to_pylist())
        <= {entry.key for entry in workspace.shards(pool).walk()}
        for column, pool in (("shard", form.id), ("original_shard", ORIGINALS))
    )
