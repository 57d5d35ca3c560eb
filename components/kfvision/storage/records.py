"""Stored files that carry their format's name, its version and a checksum: JSON records and Parquet tables.

A record's checksum is that of its values, so new line ends do no harm. A table's is that of all its other bytes.
Files from before checksums have none, and neither have the chart's settings. A checksum is known both by its name and
by the start of its value, so that damage to one of them cannot make a file pass for one of those.
"""

import base64
import binascii
import json
import zlib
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
    "known-copies": 1,
    "snapshot": 1,
    "shard-index": 2,
    "shard-catalog": 1,
    "dataset": 1,
    "starting-point": 1,
    "training": 1,
    "checkpoint": 1,
    "features": 1,
    "bundle": 1,
    "calibration": 1,
    "decision": 1,
    "drift-reference": 1,
    "predictions": 1,
    "prediction-plan": 1,
    "scores": 1,
    "verdict": 1,
    "retraining": 1,
    "registry-entry": 1,
    "version-samples": 1,
    "check-samples": 1,
    "settings": 1,
    "sync-index": 1,
    "archive-index": 1,
}

_RECORD_CHECKSUM, _TABLE_CHECKSUM, _CRC = "checksum", "kfvision.checksum", "kfvision-crc32:"
_BLANK = b"00000000"
REMEDIES = {
    "workspace": "Delete this one file: the next run writes it again.",
    "snapshot": "Start the run again, which takes a new snapshot.",
    "training": "Repeat the command that trained it, which makes it again.",
    "dataset": "Run prepare on the same data and recipe, which makes it again.",
    "bundle": "Copy the model again, or repeat the command that trained it, which makes it again.",
}
REMEDIES |= dict.fromkeys(("calibration", "decision", "drift-reference"), REMEDIES["bundle"])


class NewerFormat(InputError):
    """The file is sound, and was written by a later release."""


class Damaged(InputError):
    """A stored file is not what was written, or is missing. A caller that can make it again does so."""


def damaged(uri: str, kind: str, error: Exception | None = None) -> Damaged:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else "it is damaged"
    remedy = REMEDIES.get(kind, "Restore it, or delete its folder so that it is made again.")
    return Damaged(f"{uri} cannot be read: {cause}. {remedy}")


def dump_record(kind: str, body: Mapping[str, Any]) -> str:
    record = {**_stamp(kind), **body}
    return json.dumps({**record, _RECORD_CHECKSUM: _checksum_of(record)}, indent=1, allow_nan=False)


def parse_record(text: str | bytes, kind: str, uri: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except ValueError as error:
        raise damaged(uri, kind) from error
    if not isinstance(record, dict):
        raise damaged(uri, kind)
    has_checksum = _RECORD_CHECKSUM in record or any(
        isinstance(value, str) and value.startswith(_CRC) for value in record.values()
    )
    checksum = record.pop(_RECORD_CHECKSUM, None)
    _check(record, checksum == _checksum_of(record) if has_checksum else None, kind, uri)
    return {name: value for name, value in record.items() if name not in _stamp(kind)}


def write_record(store: Store, key: str, kind: str, body: Mapping[str, Any]) -> None:
    store.write(key, dump_record(kind, body).encode())


def read_record(store: Store, key: str, kind: str) -> dict[str, Any]:
    try:
        return parse_record(store.read(key), kind, store.uri_of(key))
    except OSError as error:
        raise damaged(store.uri_of(key), kind, error) from error


def read_sound_record(store: Store, key: str, kind: str) -> dict[str, Any] | None:
    """None if it is missing or damaged, for a caller that then makes it again or does without."""
    try:
        return read_record(store, key, kind)
    except Damaged:
        return None


def write_table(store: Store, key: str, kind: str, table: "pa.Table") -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink, stamped = pa.BufferOutputStream(), table.replace_schema_metadata({"kfvision": json.dumps(_stamp(kind))})
    with pq.ParquetWriter(sink, stamped.schema, compression="zstd") as writer:
        writer.write_table(stamped)
        writer.add_key_value_metadata({_TABLE_CHECKSUM: _CRC.encode() + _BLANK})
    content = sink.getvalue().to_pybytes()
    start = content.rindex(_CRC.encode()) + len(_CRC)
    store.write(key, b"".join([content[:start], _crc_around(content, start), content[start + len(_BLANK) :]]))


def read_table(store: Store, key: str, kind: str) -> "pa.Table":
    with reading_table(store, key, kind) as file:
        table = file.read()
        table.validate(full=True)  # all that a file without a checksum can be checked for
        return table


@contextmanager
def reading_table(store: Store, key: str, kind: str) -> Iterator["pq.ParquetFile"]:
    """For decoding only a part. The whole file is checked all the same."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        content = store.read(key)
        is_sound = _is_sound_table(content)
        if is_sound is False:
            raise damaged(store.uri_of(key), kind)
        file = pq.ParquetFile(pa.BufferReader(content))
        _check(json.loads((file.schema_arrow.metadata or {}).get(b"kfvision", "{}")), is_sound, kind, store.uri_of(key))
        if is_sound is None and not _names_agree(file):
            raise damaged(store.uri_of(key), kind)
        yield file
    except (OSError, pa.ArrowException, binascii.Error, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise damaged(store.uri_of(key), kind, error) from error


def _stamp(kind: str) -> dict[str, Any]:
    return {"format": f"kfvision.{kind}", "format_version": VERSIONS[kind]}


def _checksum_of(record: Mapping[str, Any]) -> str:
    return f"{_CRC}{zlib.crc32(json.dumps(record).encode()):08x}"


def _crc_around(content: bytes, start: int) -> bytes:
    """The CRC of all but the checksum's own digits, which lie at `start`."""
    view = memoryview(content)
    return b"%08x" % zlib.crc32(view[start + len(_BLANK) :], zlib.crc32(view[:start]))


def _is_sound_table(content: bytes) -> bool | None:
    """None if it has no checksum."""
    found = content.rfind(_CRC.encode())
    if found < 0:
        return False if _TABLE_CHECKSUM.encode() in content else None
    start = found + len(_CRC)
    return content[start : start + len(_BLANK)] == _crc_around(content, start)


def _names_agree(file: "pq.ParquetFile") -> bool:
    """A table holds its columns' names twice, so damage to them shows without a checksum."""
    import pyarrow as pa

    copy = base64.b64decode((file.metadata.metadata or {}).get(b"ARROW:schema", b""))
    return bool(pa.ipc.read_schema(pa.py_buffer(copy)).names == file.schema_arrow.names)


def _check(stamp: object, is_sound: bool | None, kind: str, uri: str) -> None:
    if not isinstance(stamp, dict) or stamp.get("format") != f"kfvision.{kind}":
        if is_sound:
            raise InputError(f"{uri} is not a kfvision {kind} file. Check the path.")
        raise damaged(uri, kind)
    version, known = stamp.get("format_version"), range(1, VERSIONS[kind] + 1)
    if not isinstance(version, int) or version < 1:
        raise damaged(uri, kind)
    # What is damaged gets overwritten. So a later version is believed, unless one flipped bit would explain it.
    if version not in known and (is_sound or all((version ^ ours).bit_count() > 1 for ours in known)):
        raise NewerFormat(
            f"{uri} has {kind} format {version}, and this kfvision reads up to {VERSIONS[kind]}. Upgrade kfvision."
        )
    if version not in known or is_sound is False:
        raise damaged(uri, kind)
