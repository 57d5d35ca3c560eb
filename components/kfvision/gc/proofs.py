"""Ways to tell from its content that kfvision wrote a file. For other content, each proof is false or raises."""

import hashlib
import json
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow.compute as pc
import yaml

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.inference.bundle import RECORD, TRAINED_KEYS, WEIGHTS, Bundle, read_trained_keys
from kfvision.storage import Store
from kfvision.storage.records import parse_record, read_record, read_table, reading_table
from kfvision.workspace import ALIVE

_LARGE_RECORD_BYTES = 2**20

_LARGEST_HEADER_BYTES = 100 * 2**20  # safetensors' own limit
_MEMBER_NAME = re.compile(rb"[0-9a-f]{64}\.\w+\0")
_REPORT_START = re.compile(rb'\s*<!doctype html>\s*<html lang="en">.*<title>[^<]*, version \d+</title>', re.DOTALL)
_LOG_END = re.compile(rb"Pipeline \S*'kfvision'\S* finished with status \S*FAILURE[^\n]*\Z")


class File(NamedTuple):
    size: int
    age_s: float
    is_linked: bool  # it is a link, or lies behind one


@dataclass
class Folder:
    """One folder of a workspace, as gc has listed it. Any file in it may be a user's, or damaged."""

    store: Store
    files: dict[str, File]  # only those with a name that kfvision gives here
    _records: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.store.name

    @property
    def age_s(self) -> float:
        return min(file.age_s for file in self.files.values())

    def has_mark(self, key: str) -> bool:
        return key in self.files and self.files[key].size == 0

    def head(self, key: str, length: int) -> bytes:
        return self.part(key, 0, length)

    def tail(self, key: str, length: int) -> bytes:
        return self.part(key, max(0, self.files[key].size - length), length)

    def part(self, key: str, offset: int, length: int) -> bytes:
        return bytes(self.store.read_range(key, offset, max(0, min(length, self.files[key].size - offset))))

    def record(self, key: str, kind: str) -> dict[str, Any] | None:
        """None unless the file is a sound record of that kind."""
        with ignoring_bad_content():
            if (key, kind) not in self._records:
                if self.files[key].size > _LARGE_RECORD_BYTES and b'"kfvision.' not in self.head(key, 1024):
                    return None  # a user's annotations may be larger than the memory
                self._records[key, kind] = read_record(self.store, key, kind)
            return self._records[key, kind]
        return None

    def text(self, key: str, kind: str, *path: str) -> str | None:
        """The text at that place in a record, if it is there."""
        value: Any = self.record(key, kind)
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value if isinstance(value, str) else None


Proof = Callable[[Folder, str], bool]


@contextmanager
def ignoring_bad_content() -> Iterator[None]:
    """Ends the block if a file is not what its name says. A service that fails still raises."""
    with suppress(InputError, OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        yield


def is_empty(folder: Folder, key: str) -> bool:
    return folder.has_mark(key)


def is_record(kind: str) -> Proof:
    return lambda folder, key: folder.record(key, kind) is not None


def is_table(kind: str) -> Proof:
    def proof(folder: Folder, key: str) -> bool:
        if folder.head(key, 4) != b"PAR1":
            return False
        with reading_table(folder.store, key, kind):
            return True

    return proof


def is_shard_index(pool: Folder, key: str) -> bool:
    return bool(_index_rows(pool, key))


def is_shard(pool: Folder, key: str) -> bool:
    """It begins and ends where its index says. One that a killed writer left without an index is read whole."""
    index = key.removesuffix(".tar") + ".parquet"
    if not _MEMBER_NAME.match(pool.head(key, tarfile.BLOCKSIZE)):
        return False
    if index not in pool.files:
        return _id_of_tar(pool, key) == key.removesuffix(".tar")
    members = [row for row in _index_rows(pool, index) if row["offset"] is not None]
    end = members[-1]["offset"] + members[-1]["length"]
    padding = pool.files[key].size - end
    return (
        pool.head(key, 64) == members[0]["key"].hex().encode()
        and 0 < padding < 2 * tarfile.RECORDSIZE
        and not any(pool.part(key, end, padding))
    )


def is_archive_blob(folder: Folder, key: str) -> bool:
    """The index places a member at its very end, with the checksum that those bytes have."""
    members = read_table(folder.store, "members.parquet", "archive-index").filter(pc.field("blob") == key)
    last = members.sort_by([("offset", "descending"), ("length", "descending")]).slice(0, 1).to_pylist()[0]
    return bool(
        last["offset"] + last["length"] == folder.files[key].size
        and zlib.crc32(folder.part(key, last["offset"], last["length"])) == last["crc32"]
    )


def is_checkpoint(training: Folder, key: str) -> bool:
    text = _tensors_header(training, key)["__metadata__"]["kfvision.checkpoint"]
    step = parse_record(text, "checkpoint", key)["history"]["step"]
    is_draft = key.startswith("checkpoints/.")
    return is_draft or key == f"checkpoints/step-{step:09}.safetensors"


def is_trained_keys(training: Folder, key: str) -> bool:
    if _tensors_header(training, key)["keys"]["shape"][1:] != [32]:
        return False
    read_trained_keys(training.store.child(key).parent())
    return True


def is_bundle_weights(training: Folder, key: str) -> bool:
    if training.record(f"bundle/{RECORD}", "bundle") is None:
        return False
    Bundle(training.store.child("bundle")).read_weights_file()
    return True


def is_heartbeat(training: Folder, key: str) -> bool:
    """The first release gave them no stamp."""
    return set(json.loads(training.head(key, 2**20))) >= {"rank", "pid", "at", "phase", "beats", "failure"}


def is_profile(training: Folder, key: str) -> bool:
    return bool(_recipe_of(training)["profile"]["start_step"]) and b'"traceEvents"' in training.head(key, 2**16)


def is_tensorboard_log(training: Folder, key: str) -> bool:
    log = _recipe_of(training)["log"]
    return bool(log["tensorboard"] or log["per_rank"]) and b"brain.Event:" in training.head(key, 64)


def copied_weights(folder: Folder) -> list[str]:
    """The files whose hash is the folder's name: plain weights, a checkpoint with its keys, or a bundle."""
    keys, digests = [], b""
    for key in (WEIGHTS, TRAINED_KEYS, RECORD):
        keys.append(key)
        digests += hashlib.sha256(folder.store.read(key)).digest()
        if hashlib.sha256(digests).hexdigest() == folder.name:
            return keys
    return []


def is_recipe(folder: Folder, key: str) -> bool:
    """Its name is the hash of its values, and nobody has added a comment."""
    content = folder.head(key, 2**20)
    try:
        recipe = yaml.safe_load(content)
    except yaml.YAMLError:
        return False
    is_untouched = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True).encode() == content
    return is_untouched and key == f"{content_id(recipe)}.yaml"


def is_report(folder: Folder, key: str) -> bool:
    """A copy that a person has put aside has no mark beside it."""
    return (
        folder.has_mark(ALIVE)
        and bool(_REPORT_START.match(folder.head(key, 2048)))
        and b"<p>Training <code>" in folder.tail(key, 4096)
    )


def is_preview(folder: Folder, key: str) -> bool:
    """Likewise."""
    return (
        folder.has_mark(ALIVE)
        and b'<meta name="generator" content="kfvision preview">' in folder.head(key, 256)
        and b"Dataset <code>" in folder.tail(key, 256)
    )


def is_page(folder: Folder, key: str) -> bool:
    """Likewise."""
    return folder.has_mark(ALIVE) and b'<meta name="generator" content="kfvision page">' in folder.head(key, 256)


def is_pipeline_log(folder: Folder, key: str) -> bool:
    return bool(_LOG_END.search(folder.tail(key, 1024)))


def _index_rows(pool: Folder, key: str) -> list[dict[str, Any]]:
    """Empty unless their hash is the file's name."""
    if pool.head(key, 4) != b"PAR1":
        return []
    table = read_table(pool.store, key, "shard-index")
    rows: list[dict[str, Any]] = table.select(["key", "offset", "length", "crc32"]).to_pylist()
    return rows if key == content_id([(row["key"].hex(), row["crc32"]) for row in rows]) + ".parquet" else []


def _id_of_tar(pool: Folder, key: str) -> str | None:
    members = []
    try:
        with pool.store.reading(key) as path, tarfile.open(path, "r:") as tar:
            for member in tar:
                file = tar.extractfile(member)
                members.append((member.name.partition(".")[0], zlib.crc32(file.read() if file else b"")))
    except tarfile.TarError:
        return None
    return content_id(members)


def _tensors_header(folder: Folder, key: str) -> Any:
    """By range, because safetensors opens only a whole local file, and a checkpoint may have gigabytes."""
    length = int.from_bytes(folder.head(key, 8), "little")
    return json.loads(folder.part(key, 8, length)) if length <= _LARGEST_HEADER_BYTES else {}


def _recipe_of(training: Folder) -> Any:
    return (training.record("job.json", "training") or {})["recipe"]
