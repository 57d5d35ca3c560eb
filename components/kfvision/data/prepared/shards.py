"""A pool of immutable tar shards in WebDataset's layout, each with an index that is written after it.

A pool holds each sample at most once per writer, under its key, whatever its path, label or split.
Every read is checked. A reader that meets damage marks the shard, and the next prepare flags the damaged samples in
its index, and stores them anew. The shard itself stays, since other datasets may read its sound samples.
"""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.identity import content_id
from kfvision.storage import Entry, Store
from kfvision.storage.records import Damaged, read_table, write_table

ORIGINALS = "originals"  # the pool of test samples' source files, byte for byte

CATALOG, OUTDATED = "pool.catalog", "pool.outdated"  # see catalog.py
SUSPECT = ".suspect"  # an empty file beside a shard in which a reader has met damage
_IS_DAMAGED = "is_damaged"  # a column that an index gets then. Its rows stay, since their hash is its name
_NAME = re.compile(r"[0-9a-f]{20}\.(tar|parquet|suspect)")  # any other file is a user's
_SHARD_BYTES = 64 * 2**20
_SHARD_SAMPLES = 8192


class Geometry(NamedTuple):
    height: int = 0  # as stored
    width: int = 0
    source_height: int = 0  # upright
    source_width: int = 0
    orientation: int = 1  # the source's EXIF tag, which has been applied; 0 if it was not recorded
    frames: int = 1


_NOT_DECODED = Geometry()
INDEX_SCHEMA = pa.schema(
    [
        ("key", pa.binary(32)),
        ("refusal", pa.string()),
        *((name, pa.int64()) for name in ("offset", "length", "crc32")),
        *((name, pa.int32()) for name in Geometry._fields),
        ("fingerprint", pa.binary()),
    ]
)


class Position(NamedTuple):
    shard: str
    offset: int
    length: int
    crc32: int


class Stored(NamedTuple):
    position: Position
    sizes: Geometry
    fingerprint: bytes | None


class _Member(NamedTuple):
    key: bytes
    suffix: str
    content: bytes
    sizes: Geometry
    fingerprint: bytes | None


def list_pool(pool: Store) -> dict[str, Entry]:
    """Its shards, their indexes and their marks."""
    return {entry.key: entry for entry in pool.walk() if _NAME.fullmatch(entry.key)}


def read_index(pool: Store, name: str) -> dict[bytes, Stored | str]:
    shard, columns = name.removesuffix(".parquet") + ".tar", sound_rows(pool, name).to_pydict()
    return {
        key: refusal or Stored(Position(shard, offset, length, crc32), Geometry(*sizes), fingerprint)
        for key, refusal, offset, length, crc32, *sizes, fingerprint in zip(*columns.values(), strict=True)
    }


def sound_rows(pool: Store, index_name: str) -> pa.Table:
    table = _read_index_table(pool, index_name)
    if _IS_DAMAGED in table.column_names:
        table = table.filter([not flag for flag in table[_IS_DAMAGED].to_pylist()])
    return table.select(INDEX_SCHEMA.names)


def mark_suspect(pool: Store, shard: str) -> None:
    pool.write(shard.removesuffix(".tar") + SUSPECT, b"")
    mark_outdated(pool)


def mark_outdated(pool: Store) -> None:
    """The next look at the pool then lists it."""
    if pool.exists(CATALOG):
        pool.write(OUTDATED, b"")


def _read_index_table(pool: Store, name: str) -> pa.Table:
    table = read_table(pool, name, "shard-index")
    if "orientation" not in table.column_names:  # format 1
        for column, value in (("orientation", 0), ("frames", 1)):
            table = table.append_column(column, pa.repeat(value, len(table)))
    return table


def flag_damaged_samples(pool: Store, stem: str) -> None:
    try:
        shard = memoryview(pool.read(f"{stem}.tar"))
    except FileNotFoundError:
        shard = memoryview(b"")

    def is_damaged(row: dict[str, Any]) -> bool:
        return row["refusal"] is None and zlib.crc32(shard[row["offset"] :][: row["length"]]) != row["crc32"]

    try:
        index = _read_index_table(pool, f"{stem}.parquet").select(INDEX_SCHEMA.names)
    except Damaged:
        pool.delete(CATALOG)  # it may still have this index's rows, and no listing would show that they are wrong
    else:
        flags = [is_damaged(row) for row in index.to_pylist()]
        if any(flags):
            write_table(pool, f"{stem}.parquet", "shard-index", index.append_column(_IS_DAMAGED, pa.array(flags)))
    pool.delete(stem + SUSPECT)


class ShardWriter:
    def __init__(self, pool: Store) -> None:
        self._pool = pool
        self._members: list[_Member] = []
        self._refusals: dict[bytes, str] = {}
        self._bytes = 0
        self.written: list[str] = []  # the names of the indexes

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()  # after a failure or a stop too: every member is whole, and need not be decoded again

    def add(
        self,
        key: bytes,
        suffix: str,
        content: bytes,
        sizes: Geometry = _NOT_DECODED,
        fingerprint: bytes | None = None,
    ) -> None:
        self._members.append(_Member(key, suffix, content, sizes, fingerprint))
        self._bytes += len(content)
        if self._bytes >= _SHARD_BYTES or len(self._members) >= _SHARD_SAMPLES:
            self.flush()

    def refuse(self, key: bytes, reason: str) -> None:
        self._refusals[key] = reason

    def flush(self) -> None:
        members, refusals = self._members, self._refusals
        self._members, self._refusals, self._bytes = [], {}, 0
        if not members and not refusals:
            return
        archive = io.BytesIO()
        rows = [*_write_tar(archive, members), *({"key": key, "refusal": why} for key, why in refusals.items())]
        name = content_id([(row["key"].hex(), row.get("crc32")) for row in rows])
        if members:
            self._pool.write(f"{name}.tar", archive.getvalue())
        write_table(self._pool, f"{name}.parquet", "shard-index", pa.Table.from_pylist(rows, INDEX_SCHEMA))
        self.written.append(f"{name}.parquet")


def _write_tar(archive: io.BytesIO, members: list[_Member]) -> Iterator[dict[str, Any]]:
    # USTAR, because WebDataset readers trip over the extra headers of Python's default format.
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for key, suffix, content, sizes, fingerprint in members:
            info = tarfile.TarInfo(f"{key.hex()}.{suffix}")
            info.size = len(content)
            values = (key, None, tar.offset + tarfile.BLOCKSIZE, len(content), zlib.crc32(content), *sizes, fingerprint)
            tar.addfile(info, io.BytesIO(content))
            yield dict(zip(INDEX_SCHEMA.names, values, strict=True))
