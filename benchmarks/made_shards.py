"""Shards and a split made straight from image files, which saves the minutes that prepare would take."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from kfvision.data.prepared.samples import Split
from kfvision.data.prepared.shards import Geometry, ShardWriter, read_index
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.storage import Store, open_store

_FORM = StoredForm(512, 1024, "bilinear", "compressed", "pillow")


def write_shards(folder: Path, files: Iterable[bytes], size: tuple[int, int]) -> pa.Table:
    """Gives the samples' rows. All are of the class `a`."""
    with ShardWriter(pool := open_store(str(folder))) as writer:
        for file in files:
            writer.add(hashlib.sha256(file).digest(), "jpg", file, Geometry(*size, *size))
    stored = sorted(item for name in writer.written for item in read_index(pool, name).items())
    rows = [{"key": key, "label": '"a"', **one.position._asdict(), **one.sizes._asdict()} for key, one in stored]
    table = pa.Table.from_pylist(rows)
    return table.set_column(0, "key", table["key"].cast(pa.binary(32)))


def split_in(pool: Store, rows: pa.Table) -> Split:
    return Split(rows, pool, _FORM)
