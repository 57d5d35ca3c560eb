"""A prepared dataset: a manifest of keys, labels, splits and positions over the shard pools, by split and key."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.data.prepared.audit import KeptSample
from kfvision.data.prepared.samples import Split
from kfvision.data.prepared.shard_reader import ShardReader
from kfvision.data.prepared.shards import ORIGINALS, Position, Stored
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.data.source.files import Label
from kfvision.data.source.splits import SPLITS
from kfvision.identity import content_id
from kfvision.storage import Store, open_store
from kfvision.storage.records import (
    Damaged,
    read_record,
    read_sound_record,
    read_table,
    reading_table,
    write_record,
    write_table,
)
from kfvision.workspace import Workspace

_POSITION = [("shard", pa.dictionary(pa.int32(), pa.string())), *((name, pa.int64()) for name in Position._fields[1:])]
_SIZES = ("height", "width", "source_height", "source_width")
_FOR_LOADING = ("label", *Position._fields, *_SIZES)
_FOR_SCORING = ("key", "label", "path", *(f"original_{name}" for name in Position._fields))
_SCHEMA = pa.schema(
    [
        ("key", pa.binary(32)),
        ("label", pa.large_string()),  # JSON
        ("split", pa.dictionary(pa.int32(), pa.string())),
        ("path", pa.large_string()),  # where the file lay when the manifest was written; no part of the id
        *_POSITION,
        *((name, pa.int32()) for name in _SIZES),
        *((f"original_{name}", kind) for name, kind in _POSITION),
        ("frames", pa.int32()),  # read only for videos, since the first datasets of images lack it
    ]
)


class Original(NamedTuple):
    key: bytes
    label: Label
    path: str
    content: bytes


class Dataset:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.workspace = Workspace.holding(store)
        record = read_record(store, "dataset.json", "dataset")
        self.id: str = record["id"]
        self.task: str = record["task"]
        self.classes: list[str] = record["classes"]
        self.split_sizes: dict[str, int] = record["splits"]
        self.defined: dict[str, Any] = record.get("defined", {})
        self.form = StoredForm(**record["form"])
        self._pool = self.workspace.shards(record["pool"])

    @classmethod
    def open(cls, uri: str) -> "Dataset":
        return cls(open_store(uri))

    def sibling(self, dataset_id: str) -> "Dataset | None":
        """Another one, if this workspace has it."""
        store = self.workspace.dataset(dataset_id)
        return Dataset(store) if store.exists("dataset.json") else None

    def split(self, name: str) -> Split:
        return self.splits(name)[0]

    def splits(self, *names: str) -> list[Split]:
        columns = ["key", *_FOR_LOADING, *(["frames"] if self.form.is_video else [])]
        return [Split(rows, self._pool, self.form) for rows in self._rows(names, columns)]

    def shard_bytes(self, *splits: str) -> int:
        """The size of all shards that hold a sample of these splits."""
        names = {
            name for rows in self._rows(splits, ["shard"]) for name in rows["shard"].cast("string").unique().to_pylist()
        }
        return sum(entry.size for entry in self._pool.walk() if entry.key in names)

    def paths(self, split: str, numbers: Sequence[int]) -> list[str]:
        paths: list[str] = self._rows([split], ["path"])[0]["path"].take(pa.array(numbers, pa.int64())).to_pylist()
        return paths

    def labels_of(self, split: str) -> Iterator[Label]:
        """Nothing is read until the first is asked for."""
        for batch in self._rows([split], ["label"])[0].to_batches(1024):
            yield from map(json.loads, batch["label"].to_pylist())

    def labels(self) -> pa.Table:
        """Each sample's `key`, `label` as JSON, `split`, and `group`, which is null for a sample in none."""
        schema = pa.schema({"key": pa.binary(32)} | dict.fromkeys(("label", "split", "group"), pa.large_string()))
        with reading_table(self.store, "manifest.parquet", "dataset") as file:
            table = file.read(schema.names)
        if "group" not in table.column_names:
            table = table.append_column("group", pa.nulls(len(table)))
        return table.cast(schema)

    def test_originals(self, only: Collection[bytes] | None = None) -> Iterator[Original]:
        return self.originals("test", only)

    def originals(self, split: str, only: Collection[bytes] | None = None) -> Iterator[Original]:
        """Of val or test. A manifest from release 0.1.0 has none of val, until its data is prepared again."""
        with closing(ShardReader(self.workspace.shards(ORIGINALS), caches=only is None)) as reader:
            for batch in self._rows([split], _FOR_SCORING)[0].drop_null().to_batches(64):
                rows = [row for row in batch.to_pylist() if only is None or row["key"] in only]
                positions = (Position(*(row[f"original_{name}"] for name in Position._fields)) for row in rows)
                reads = [reader.start(position) for position in positions]
                for row, read in zip(rows, reads, strict=True):
                    yield Original(row["key"], json.loads(row["label"]), row["path"], bytes(read.result()))

    def first_test_originals(self, count: int) -> list[Original]:
        return list(self.test_originals(set(self._rows(["test"], ["key"])[0]["key"][:count].to_pylist())))

    def offsets(self) -> Iterator[tuple[tuple[str, str], list[int]]]:
        """What it reads, by pool and shard."""
        for pool, prefix in self._pools().items():
            with reading_table(self.store, "manifest.parquet", "dataset") as file:
                table = file.read([f"{prefix}shard", f"{prefix}offset"]).rename_columns(["shard", "offset"]).drop_null()
            grouped = table.unify_dictionaries().group_by("shard").aggregate([("offset", "list")])
            for shard, offsets in zip(grouped["shard"], grouped["offset_list"], strict=True):
                yield (pool, shard.as_py()), offsets.as_py()

    def move_samples(self, pool: str, moves: Mapping[tuple[str, int], Position]) -> None:
        """After gc has rewritten shards. The id holds no positions, so it stays."""
        left = {(pool, shard) for shard, _ in moves}
        if not any(place in left for place, _ in self.offsets()):
            return
        table = read_table(self.store, "manifest.parquet", "dataset")
        names = [self._pools()[pool] + name for name in Position._fields]
        positions = [moves.get(old[:2], old) for old in zip(*(table[name].to_pylist() for name in names), strict=True)]
        for name, column in zip(names, zip(*positions, strict=True), strict=True):
            table = table.set_column(
                table.schema.get_field_index(name), name, pa.array(column, _SCHEMA.field(name).type)
            )
        write_table(self.store, "manifest.parquet", "dataset", table)

    def _pools(self) -> dict[str, str]:
        """With the prefix of their columns."""
        return {self._pool.name: "", ORIGINALS: "original_"}

    def _rows(self, splits: Sequence[str], columns: Sequence[str]) -> list[pa.Table]:
        """A split's rows are adjacent, so only their row groups are decoded."""
        with reading_table(self.store, "manifest.parquet", "dataset") as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            starts, tables = list(accumulate(sizes, initial=0)), []
            for split in splits:
                first = sum(self.split_sizes[earlier] for earlier in SPLITS[: SPLITS.index(split)])
                count = self.split_sizes[split]
                groups = [at for at in range(len(sizes)) if starts[at] < first + count and starts[at + 1] > first]
                groups = groups or [0]  # an empty split still has its columns
                tables.append(file.read_row_groups(groups, columns).slice(first - starts[groups[0]], count))
        return tables


def dataset_id(task: str, form: StoredForm, samples: Sequence[KeptSample], defined: Mapping[str, Any]) -> str:
    rows = hashlib.sha256()
    for sample in samples:
        row = [sample.label, sample.split, *([sample.group] if sample.group else [])]
        rows.update(sample.key + json.dumps(row, sort_keys=True).encode())
    return content_id(task, form.id, rows.hexdigest(), *([defined] if defined else []))


def write_dataset(
    store: Store,
    facts: Mapping[str, Any],
    form: StoredForm,
    samples: Sequence[KeptSample],
    pixels: Mapping[bytes, Stored | str],
    originals: Mapping[bytes, Stored | str],
) -> None:
    """Write the manifest, then the record that makes it a dataset.

    Each is left alone if it is what would be written. So damage is mended, and so are positions in a deleted shard.
    """
    columns: list[list[Any]] = [[] for _ in _SCHEMA]
    ordered = sorted(samples, key=lambda sample: SPLITS.index(sample.split))
    for key, label, split, path, _ in ordered:
        stored, original = pixels[key], originals[key] if split != "train" else None
        assert isinstance(stored, Stored)
        original_position = original.position if isinstance(original, Stored) else (None,) * len(_POSITION)
        sizes = (getattr(stored.sizes, name) for name in _SIZES)
        values = (key, json.dumps(label), split, path, *stored.position, *sizes, *original_position)
        for column, value in zip(columns, (*values, stored.sizes.frames), strict=True):
            column.append(value)
    table = pa.table(columns, schema=_SCHEMA)
    if any(sample.group for sample in samples):
        table = table.append_column("group", pa.array([sample.group for sample in ordered], pa.large_string()))
    if not _holds_manifest(store, table):
        write_table(store, "manifest.parquet", "dataset", table)
    record = {**facts, "form": asdict(form), "pool": form.id}
    if read_sound_record(store, "dataset.json", "dataset") != record:
        write_record(store, "dataset.json", "dataset", record)


def _holds_manifest(store: Store, table: pa.Table) -> bool:
    """By its values, since an early manifest has no checksum."""
    try:
        with reading_table(store, "manifest.parquet", "dataset") as file:
            counted = sum(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
            stored = file.read()
            stored.validate(full=True)
    except Damaged:
        return False
    if counted != len(table) or not stored.schema.equals(table.schema):
        return False
    plain = pa.schema((one.name, pa.string()) if pa.types.is_dictionary(one.type) else one for one in table.schema)
    return bool(stored.cast(plain).equals(table.cast(plain)))
