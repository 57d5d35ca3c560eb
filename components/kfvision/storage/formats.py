"""Stored files that carry their format's name and version: JSON records and Parquet tables."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kfvision.errors import InputError
from kfvision.storage.store import Store

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

# A reader must go on opening every version up to the one listed here.
VERSIONS = {
    "workspace": 1,
    "source-index": 1,
    "snapshot": 1,
    "shard-index": 2,
    "dataset": 1,
    "starting-point": 1,
    "training": 1,
    "checkpoint": 1,
    "bundle": 1,
    "scores": 1,
    "verdict": 1,
    "retraining": 1,
    "registry-entry": 1,
    "version-samples": 1,
    "settings": 1,
    "sync-index": 1,
    "archive-index": 1,
}


class NewerFormat(InputError):
    """The file is sound, and was written by a later release."""


class Damaged(InputError):
    """A stored file is not what was written, or is missing. A caller that can make it again does so."""


def dump_record(kind: str, body: Mapping[str, Any]) -> str:
    return json.dumps({**_stamp(kind), **body}, indent=1, allow_nan=False)


def parse_record(text: str | bytes, kind: str, uri: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except ValueError as error:
        raise _unreadable(uri, error) from error
    _check_stamp(record, kind, uri)
    return {name: value for name, value in record.items() if name not in _stamp(kind)}


def write_record(store: Store, key: str, kind: str, body: Mapping[str, Any]) -> None:
    store.write(key, dump_record(kind, body).encode())


def read_record(store: Store, key: str, kind: str) -> dict[str, Any]:
    try:
        return parse_record(store.read(key), kind, store.uri_of(key))
    except OSError as error:
        raise _unreadable(store.uri_of(key), error) from error


def write_table(store: Store, key: str, kind: str, table: "pa.Table") -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink, stamped = pa.BufferOutputStream(), table.replace_schema_metadata({"kfvision": json.dumps(_stamp(kind))})
    pq.write_table(stamped, sink, compression="zstd")
    store.write(key, sink.getvalue().to_pybytes())


def read_table(store: Store, key: str, kind: str) -> "pa.Table":
    with reading_table(store, key, kind) as file:
        return file.read()


@contextmanager
def reading_table(store: Store, key: str, kind: str) -> Iterator["pq.ParquetFile"]:
    """For decoding only a part."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(store.read(key)))
        _check_stamp(json.loads((file.schema_arrow.metadata or {}).get(b"kfvision", "{}")), kind, store.uri_of(key))
        yield file
    except (OSError, pa.ArrowException) as error:
        raise _unreadable(store.uri_of(key), error) from error


def _stamp(kind: str) -> dict[str, Any]:
    return {"format": f"kfvision.{kind}", "format_version": VERSIONS[kind]}


def _check_stamp(stamp: object, kind: str, uri: str) -> None:
    if not isinstance(stamp, dict) or stamp.get("format") != f"kfvision.{kind}":
        raise InputError(f"{uri} is not a kfvision {kind} file. Check the path.")
    version = stamp.get("format_version")
    if not isinstance(version, int) or version > VERSIONS[kind]:
        raise NewerFormat(
            f"{uri} has {kind} format {version}, and this kfvision reads up to {VERSIONS[kind]}. Upgrade kfvision."
        )


def _unreadable(uri: str, error: Exception) -> Damaged:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else "it is damaged"
    return Damaged(f"{uri} cannot be read: {cause}. Restore it, or delete its folder so that it is made again.")
