"""What one look at the data found, and what is left to do. Prepare's parts and its commit work from this."""

import json
import os
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.data.prepared.shards import ORIGINALS, Catalog
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.data.source.archives import Archive
from kfvision.data.source.files import Files, LabelledFile
from kfvision.data.source.splits import SplitRule
from kfvision.errors import InputError, printable
from kfvision.storage import Entry, Store, open_file, open_store
from kfvision.storage.records import Damaged, read_record, read_table, write_record, write_table
from kfvision.workspace import Workspace

# Paths are bytes because a file's name need not be UTF-8.
_FILES_SCHEMA = pa.schema(
    [
        ("path", pa.binary()),
        ("size", pa.int64()),
        ("signature", pa.string()),
        ("label", pa.string()),
        ("given_split", pa.string()),
        ("group", pa.string()),
        ("key", pa.binary(32)),
        ("refusal", pa.string()),
    ]
)

_LOOKUPS_PER_DECODE = 20  # so a part with much to decode lists the pools, and finds what an earlier try of it stored


class SnapshotFile(NamedTuple):
    file: LabelledFile
    key: bytes | None = None  # None until the file has been read
    refusal: str | None = None  # why it could not be read


@dataclass(frozen=True)
class Snapshot:
    store: Store
    source_uri: str  # the folder or the archive
    archive: str | None  # the id of its index among the workspace's sources
    recipe: dict[str, Any]
    form: StoredForm
    split_rule: SplitRule
    parts: int
    facts: dict[str, Any]  # for the audit
    data_uri: str = ""  # as --data named it, which may be a label file. Empty in a snapshot of release 0.1.0

    @staticmethod
    def new_store(workspace: Workspace) -> Store:
        return workspace.snapshot(f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}")

    @classmethod
    def open(cls, uri: str) -> "Snapshot":
        store = open_store(uri)
        record = read_record(store, "snapshot.json", "snapshot")
        rule = SplitRule(**record["split_rule"] | {"given": frozenset(record["split_rule"]["given"])})
        form = StoredForm(**record["form"])
        rest = record["parts"], record["facts"], record.get("data", "")
        return cls(store, record["source"], record["archive"], record["recipe"], form, rule, *rest)

    @classmethod
    def open_part(cls, uri: str) -> tuple["Snapshot", int]:
        store, name = open_file(uri)
        if store.exists("snapshot.json"):
            snapshot = cls.open(store.uri)
            if store.uri_of(name) in snapshot.part_uris():
                return snapshot, snapshot.part_uris().index(store.uri_of(name))
        raise InputError(f"{uri} is not a part of a snapshot. Pass one item of the snapshot step's Output.")

    def part_uris(self) -> list[str]:
        """Each names its snapshot too, because kfp.local hands a loop's body nothing but the item."""
        return [self.store.uri_of(f"part-{part}") for part in range(self.parts)]

    def save(self) -> None:
        record = {
            "source": self.source_uri,
            "archive": self.archive,
            "recipe": self.recipe,
            "form": asdict(self.form),
            "split_rule": asdict(self.split_rule) | {"given": sorted(self.split_rule.given)},
            "parts": self.parts,
            "facts": self.facts,
            "data": self.data_uri,
        }
        write_record(self.store, "snapshot.json", "snapshot", record)

    @property
    def started_at(self) -> float:
        return datetime.strptime(self.store.name[:15], "%Y%m%dT%H%M%S").replace(tzinfo=UTC).timestamp()

    @property
    def workspace(self) -> Workspace:
        return Workspace.holding(self.store)

    def open_source(self) -> Files:
        return Archive(self.workspace.source(self.archive)) if self.archive else open_store(self.source_uri)

    def write_files(self, name: str, files: list[SnapshotFile]) -> None:
        write_table(self.store, f"{name}.parquet", "snapshot", _to_table(files))

    def read_files(self, name: str) -> list[SnapshotFile]:
        columns = read_table(self.store, f"{name}.parquet", "snapshot").select(_FILES_SCHEMA.names).to_pydict()
        labels = lru_cache(maxsize=2**16)(json.loads)
        return [
            SnapshotFile(
                LabelledFile(Entry(os.fsdecode(path), size, signature), labels(label), split, group), key, refusal
            )
            for path, size, signature, label, split, group, key, refusal in zip(*columns.values(), strict=True)
        ]

    def read_summary(self) -> dict[str, Any]:
        """The parts of the JSON output that its commit stored."""
        summary = {"dataset": read_record(self.store, "dataset.json", "snapshot")}
        run = read_record(self.store, "run.json", "snapshot")
        return summary | {part: run[part] for part in ("preview", "retrain") if run.get(part)}

    def delete_file_lists(self) -> None:
        """They have a row for each file, so a nightly run must not leave them behind."""
        self.store.delete("unchanged.parquet")
        for part in range(self.parts):
            self.store.delete(f"pending-{part}.parquet")
            self.store.delete(f"read-{part}.parquet")


class PoolContents:
    """What the workspace's pools already hold of a snapshot's files, in its stored form."""

    def __init__(self, snapshot: Snapshot, samples: int) -> None:
        pools = snapshot.workspace.shards(snapshot.form.id), snapshot.workspace.shards(ORIGINALS)
        self.pixels, self.originals = (Catalog(pool, samples) for pool in pools)
        self.refusals: dict[bytes, str | None] = {}  # None for a sample whose pixels are stored
        self.copied: set[bytes] = set()  # the keys of the originals
        self._split_rule = snapshot.split_rule

    @classmethod
    def of(cls, snapshot: Snapshot, files: Sequence[SnapshotFile]) -> "PoolContents":
        """For those of the files that have a key. It also brings the pools' catalogs up to date."""
        held = cls(snapshot, len(files))
        held.refusals = held.pixels.refusals([key for _, key, _ in files if key])
        held_out = [key for file, key, _ in files if key and held.lacks_original(key, file)]
        held.copied = set(held.originals.refusals(held_out))
        held.pixels.save()
        held.originals.save()
        return held

    @classmethod
    def for_unread(cls, snapshot: Snapshot, count: int) -> "PoolContents":
        """Such files may turn out to have any key."""
        held = cls(snapshot, count * _LOOKUPS_PER_DECODE)
        held.refusals, held.copied = held.pixels.refusals(), set(held.originals.refusals())
        return held

    def lacks_original(self, key: bytes, file: LabelledFile) -> bool:
        """Val and test samples are also kept as they came, so that a model meets them as it will in serving."""
        return (
            self._split_rule.split_of(key, file.given_split, file.group) != "train"
            and key not in self.copied
            and not self.refusals.get(key)
        )

    def is_complete(self, key: bytes, file: LabelledFile) -> bool:
        return key in self.refusals and not self.lacks_original(key, file)

    def check_are_complete(self, files: Iterable[SnapshotFile]) -> None:
        """Damage may have come to light since the snapshot was taken."""
        for file, key, _ in files:
            if key and not self.is_complete(key, file):
                raise Damaged(
                    f"The stored copy of {printable(file.entry.key)} is damaged or missing. "
                    "Start the run again: prepare stores it anew."
                )


def _to_table(files: list[SnapshotFile]) -> pa.Table:
    rows = [
        (os.fsencode(entry.key), entry.size, entry.signature, json.dumps(label), split, group, key, refusal)
        for (entry, label, split, group), key, refusal in files
    ]
    columns = [[row[index] for row in rows] for index in range(len(_FILES_SCHEMA))]
    return pa.table(columns, schema=_FILES_SCHEMA)
