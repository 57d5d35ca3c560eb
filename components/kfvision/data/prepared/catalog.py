"""All of a pool's indexes in one table, so that looking samples up does not take a read for each shard ever written.

The indexes stay the truth. A listing shows which of them are new, changed or gone, and only those are read.
A pool that has far more shards than the work at hand is not even listed, unless the catalog lacks a sample that should
be there, or is marked as outdated: by a reader that has met damage, or by gc before it deletes.
"""

import sys
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from kfvision.data.prepared import shards
from kfvision.data.prepared.shards import CATALOG, INDEX_SCHEMA, OUTDATED, SUSPECT, Geometry, Position, Stored
from kfvision.identity import content_id
from kfvision.storage import Entry, Store
from kfvision.storage.parallel import read_each
from kfvision.storage.records import Damaged, read_table, write_table

_KIND = "shard-catalog"
_SCHEMA = pa.schema([*INDEX_SCHEMA, ("shard", pa.string()), ("stamp", pa.string())])  # a stamp is an index's state
FEWEST_TO_MERGE = 4
_ALWAYS_LISTED = 64  # shards
_SAMPLES_PER_LISTED_SHARD = 20


class Catalog:
    def __init__(self, pool: Store, samples: int) -> None:
        """`samples` is the size of the work at hand. The pool is listed if that costs little beside it."""
        self._pool, self._is_listed, self._has_changed = pool, False, False
        self._is_outdated = pool.exists(OUTDATED)  # asked first, since the mark goes after the new table has come
        self._rows = _read(pool)
        if self._is_outdated or self._count_shards() <= max(_ALWAYS_LISTED, samples // _SAMPLES_PER_LISTED_SHARD):
            self._list()

    def find(self, keys: Collection[bytes]) -> dict[bytes, Stored | str]:
        """Where each is stored, or why it could not be. A key that the pool does not know is left out."""
        columns = self._rows_with("key", keys).select([*INDEX_SCHEMA.names, "shard"]).to_pydict()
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
            write_table(self._pool, CATALOG, _KIND, self._rows)
        if self._is_outdated:
            self._pool.delete(OUTDATED)
        self._has_changed = self._is_outdated = False

    def save_new(self, indexes: Collection[str]) -> None:
        """Spares the next step a listing. If another run overwrites them, that step finds them by one."""
        if indexes and not self._is_listed:
            rows, entries = _read(self._pool), read_each(self._pool, self._pool.entry, indexes)
            rows = rows.filter(~pc.field("shard").isin([_shard_of(name) for name in indexes]))
            new = [self._rows_of(entry, self._pool.exists(_shard_of(entry.key))) for entry in entries]
            write_table(self._pool, CATALOG, _KIND, pa.concat_tables([rows, *new]))

    def _count_shards(self) -> int:
        return len(self._rows["shard"].unique())

    def _rows_with(self, column: str, values: Collection[bytes] | Collection[str]) -> pa.Table:
        """Of a sample that is in several shards, the row of the first by name comes last."""
        wanted = pa.array(values, _SCHEMA.field(column).type).unique()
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
        files = shards.list_pool(self._pool)
        if suspects := [name for name, entry in files.items() if name.endswith(SUSPECT) and entry.size == 0]:
            for name in suspects:
                shards.flag_damaged_samples(self._pool, name.removesuffix(SUSPECT))
            files, self._rows = shards.list_pool(self._pool), _read(self._pool)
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
            rows = shards.sound_rows(self._pool, index.key)
        except Damaged:
            return _SCHEMA.empty_table()
        if not has_shard:
            rows = rows.filter(rows["refusal"].is_valid())
        added = (pa.repeat(value, len(rows)) for value in (_shard_of(index.key), _stamp(index, has_shard)))
        return pa.table([*rows.columns, *added], schema=_SCHEMA)


def _read(pool: Store) -> pa.Table:
    with suppress(Damaged):  # or not there yet. The indexes give it again
        return read_table(pool, CATALOG, _KIND).replace_schema_metadata()
    return _SCHEMA.empty_table()


def _shard_of(index_name: str) -> str:
    return index_name.removesuffix(".parquet") + ".tar"


def _stamp(index: Entry, has_shard: bool) -> str:
    return content_id(index.key, index.signature, has_shard)
