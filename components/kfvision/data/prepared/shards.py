"""A pool of immutable tar shards in WebDataset's layout, each with an index that is written after it.

A pool holds each sample at most once per writer, under its key, whatever its path, label or split.
Every read is checked. A reader that meets damage marks the shard, and the next prepare flags the damaged samples in
its index, and stores them anew. The shard itself stays, since other datasets may read its sound samples.
"""

import io
import re
import sys
import tarfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kfvision.identity import content_id
from kfvision.storage import Entry, Store
from kfvision.storage.parallel import read_each
from kfvision.storage.records import Damaged, read_table, write_table

ORIGINALS = "originals"  # the pool of test samples' source files, byte for byte

CATALOG, OUTDATED = "pool.catalog", "pool.outdated"  # see Catalog
_SUSPECT = ".suspect"  # an empty file beside a shard in which a reader has met damage
_IS_DAMAGED = "is_damaged"  # a column that an index gets then. Its rows stay, since their hash is its name
_NAME = re.compile(r"[0-9a-f]{20}\.(tar|parquet|suspect)")  # any other file is a user's
_SHARD_BYTES = 64 * 2**20
_SHARD_SAMPLES = 8192
FEWEST_TO_MERGE = 4
_ALWAYS_LISTED = 64  # shards
_SAMPLES_PER_LISTED_SHARD = 20


class Geometry(NamedTuple):
    height: int = 0  # as stored
    width: int = 0
    source_height: int = 0  # upright
    source_width: int = 0
    orientation: int = 1  # the source's EXIF tag, which has been applied; 0 if it was not recorded
    frames: int = 1


_NOT_DECODED = Geometry()


_INDEX_SCHEMA = pa.schema(
    [
        ("key", pa.binary(32)),
        ("refusal", pa.string()),
        *((name, pa.int64()) for name in ("offset", "length", "crc32")),
        *((name, pa.int32()) for name in Geometry._fields),
        ("fingerprint", pa.binary()),
    ]
)


_CATALOG_SCHEMA = pa.schema(
    [*_INDEX_SCHEMA, ("shard", pa.string()), ("stamp", pa.string())]
)  # a stamp is an index's state


class Position(NamedTuple):
    shard: str
    offset: int
    length: int
    crc32: int


class Stored(NamedTuple):
    position: Position
    sizes: Geometry
    fingerprint: bytes | None


class _TarMember(NamedTuple):
    key: bytes
    suffix: str
    content: bytes
    sizes: Geometry
    fingerprint: bytes | None


class ShardWriter:
    def __init__(self, pool: Store) -> None:
        self._pool = pool
        self._members: list[_TarMember] = []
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
        self._members.append(_TarMember(key, suffix, content, sizes, fingerprint))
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
        write_table(self._pool, f"{name}.parquet", "shard-index", pa.Table.from_pylist(rows, _INDEX_SCHEMA))
        self.written.append(f"{name}.parquet")


class Catalog:
    """All of a pool's indexes in one table, so that a look-up does not take a read for each shard ever written.

    The indexes stay the truth. A listing shows which of them are new, changed or gone, and only those are read.
    A pool that has far more shards than the work at hand is not even listed, unless the catalog lacks a sample that
    should be there, or is marked as outdated: by a reader that has met damage, or by gc before it deletes.
    """

    def __init__(self, pool: Store, samples: int) -> None:
        """`samples` is the size of the work at hand. The pool is listed if that costs little beside it."""
        self._pool, self._is_listed, self._has_changed = pool, False, False
        self._is_outdated = pool.exists(OUTDATED)  # asked first, since the mark goes after the new table has come
        self._rows = _read_catalog(pool)
        if self._is_outdated or self._count_shards() <= max(_ALWAYS_LISTED, samples // _SAMPLES_PER_LISTED_SHARD):
            self._list()

    def find(self, keys: Collection[bytes]) -> dict[bytes, Stored | str]:
        """Where each is stored, or why it could not be. A key that the pool does not know is left out."""
        columns = self._rows_with("key", keys).select([*_INDEX_SCHEMA.names, "shard"]).to_pydict()
        return {
            key: refusal or Stored(Position(sys.intern(shard), offset, length, crc32), Geometry(*sizes), fingerprint)
            for key, refusal, offset, length, crc32, *sizes, fingerprint, shard in zip(*columns.values(), strict=True)
        }

    def refusals(self, keys: Collection[bytes] | None = None) -> dict[bytes, str | None]:
        """Likewise, with None for a sample that is stored. By default, of all keys."""
        rows = self._rows if keys is None else self._rows_with("key", keys)
        return dict(zip(rows["key"].to_pylist(), rows["refusal"].to_pylist(), strict=True))

    def holds(self, offsets: Mapping[str, Iterable[int]]) -> bool:
        """They are given by shard. It answers as far as is known without reading the shards."""
        rows = self._rows_with("shard", offsets.keys())
        stored = set(zip(rows["shard"].to_pylist(), rows["offset"].to_pylist(), strict=True))
        return all((shard, offset) in stored for shard, some in offsets.items() for offset in some)

    def save(self) -> None:
        """Only for a run that is preparing. Beside any other, gc may delete what was listed a moment ago."""
        if self._has_changed and (self._count_shards() >= FEWEST_TO_MERGE or self._pool.exists(CATALOG)):
            write_table(self._pool, CATALOG, "shard-catalog", self._rows)
        if self._is_outdated:
            self._pool.delete(OUTDATED)
        self._has_changed = self._is_outdated = False

    def save_new(self, indexes: Collection[str]) -> None:
        """Spares the next step a listing. If another run overwrites them, that step finds them by one."""
        if indexes and not self._is_listed:
            rows, entries = _read_catalog(self._pool), read_each(self._pool, self._pool.entry, indexes)
            rows = rows.filter(~pc.field("shard").isin([_shard_of(name) for name in indexes]))
            new = [self._rows_of(entry, self._pool.exists(_shard_of(entry.key))) for entry in entries]
            write_table(self._pool, CATALOG, "shard-catalog", pa.concat_tables([rows, *new]))

    def _count_shards(self) -> int:
        return len(self._rows["shard"].unique())

    def _rows_with(self, column: str, values: Collection[bytes] | Collection[str]) -> pa.Table:
        """Of a sample that is in several shards, the row of the first by name comes last."""
        wanted = pa.array(values, _CATALOG_SCHEMA.field(column).type).unique()
        rows = self._rows.filter(pc.is_in(self._rows[column], wanted))
        if not self._is_listed and (len(rows[column].unique()) < len(wanted) or self._lacks_a_shard(rows)):
            self._list()
            return self._rows_with(column, values)
        return rows.sort_by([("shard", "descending")])

    def _lacks_a_shard(self, rows: pa.Table) -> bool:
        """In a bucket that would take a request for each, so there a lost shard is noticed when it is read."""
        names = rows["shard"].filter(rows["offset"].is_valid()).unique().to_pylist() if self._pool.is_local else []
        return not all(map(self._pool.exists, names))

    def _list(self) -> None:
        files = _list_pool(self._pool)
        suspects = [name for name, entry in files.items() if name.endswith(_SUSPECT) and entry.size == 0]
        if suspects:
            for name in suspects:
                _flag_damaged_samples(self._pool, name.removesuffix(_SUSPECT))
            files, self._rows = _list_pool(self._pool), _read_catalog(self._pool)
        indexes = [(entry, _shard_of(name) in files) for name, entry in files.items() if name.endswith(".parquet")]
        by_stamp = {_stamp(*index): index for index in indexes}
        kept = self._rows.filter(pc.is_in(self._rows["stamp"], pa.array(by_stamp.keys(), pa.string())))
        unread = sorted(by_stamp.keys() - set(kept["stamp"].unique().to_pylist()))
        new = read_each(self._pool, lambda stamp: self._rows_of(*by_stamp[stamp]), unread)
        self._has_changed = len(kept) < len(self._rows) or any(map(len, new))
        self._rows, self._is_listed = pa.concat_tables([kept, *new]), True

    def _rows_of(self, index: Entry, has_shard: bool) -> pa.Table:
        """The samples of a damaged index count as not stored."""
        try:
            rows = _sound_rows(self._pool, index.key)
        except Damaged:
            return _CATALOG_SCHEMA.empty_table()
        if not has_shard:
            rows = rows.filter(rows["refusal"].is_valid())
        added = (pa.repeat(value, len(rows)) for value in (_shard_of(index.key), _stamp(index, has_shard)))
        return pa.table([*rows.columns, *added], schema=_CATALOG_SCHEMA)


def read_index(pool: Store, name: str) -> dict[bytes, Stored | str]:
    shard, columns = _shard_of(name), _sound_rows(pool, name).to_pydict()
    return {
        key: refusal or Stored(Position(shard, offset, length, crc32), Geometry(*sizes), fingerprint)
        for key, refusal, offset, length, crc32, *sizes, fingerprint in zip(*columns.values(), strict=True)
    }


def mark_suspect(pool: Store, shard: str) -> None:
    pool.write(shard.removesuffix(".tar") + _SUSPECT, b"")
    mark_outdated(pool)


def mark_outdated(pool: Store) -> None:
    """The next look at the pool then lists it."""
    if pool.exists(CATALOG):
        pool.write(OUTDATED, b"")


def _list_pool(pool: Store) -> dict[str, Entry]:
    """Its shards, their indexes and their marks."""
    return {entry.key: entry for entry in pool.walk() if _NAME.fullmatch(entry.key)}


def _sound_rows(pool: Store, index_name: str) -> pa.Table:
    table = _read_index_table(pool, index_name)
    if _IS_DAMAGED in table.column_names:
        table = table.filter([not flag for flag in table[_IS_DAMAGED].to_pylist()])
    return table.select(_INDEX_SCHEMA.names)


def _flag_damaged_samples(pool: Store, stem: str) -> None:
    try:
        shard = memoryview(pool.read(f"{stem}.tar"))
    except FileNotFoundError:
        shard = memoryview(b"")

    def is_damaged(row: dict[str, Any]) -> bool:
        return row["refusal"] is None and zlib.crc32(shard[row["offset"] :][: row["length"]]) != row["crc32"]

    try:
        index = _read_index_table(pool, f"{stem}.parquet").select(_INDEX_SCHEMA.names)
    except Damaged:
        pool.delete(CATALOG)  # it may still have this index's rows, and no listing would show that they are wrong
    else:
        flags = [is_damaged(row) for row in index.to_pylist()]
        if any(flags):
            write_table(pool, f"{stem}.parquet", "shard-index", index.append_column(_IS_DAMAGED, pa.array(flags)))
    pool.delete(stem + _SUSPECT)


def _read_index_table(pool: Store, name: str) -> pa.Table:
    table = read_table(pool, name, "shard-index")
    if "orientation" not in table.column_names:  # format 1
        for column, value in (("orientation", 0), ("frames", 1)):
            table = table.append_column(column, pa.repeat(value, len(table)))
    return table


def _write_tar(archive: io.BytesIO, members: list[_TarMember]) -> Iterator[dict[str, Any]]:
    # USTAR, because WebDataset readers trip over the extra headers of Python's default format.
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for key, suffix, content, sizes, fingerprint in members:
            info = tarfile.TarInfo(f"{key.hex()}.{suffix}")
            info.size = len(content)
            values = (
                key,
                None,
                archive.tell() + tarfile.BLOCKSIZE,
                len(content),
                zlib.crc32(content),
                *sizes,
                fingerprint,
            )
            tar.addfile(info, io.BytesIO(content))
            yield dict(zip(_INDEX_SCHEMA.names, values, strict=True))


def _read_catalog(pool: Store) -> pa.Table:
    try:
        return read_table(pool, CATALOG, "shard-catalog").replace_schema_metadata()
    except Damaged:  # or not there yet. The indexes give it again
        return _CATALOG_SCHEMA.empty_table()


def _shard_of(index_name: str) -> str:
    return index_name.removesuffix(".parquet") + ".tar"


def _stamp(index: Entry, has_shard: bool) -> str:
    return content_id(index.key, index.signature, has_shard)
