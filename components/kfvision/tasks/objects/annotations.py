"""What a reader of one format gives, and the small things that all of them need."""

import math
import posixpath
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from kfvision.datasets.label_text import decode
from kfvision.datasets.source import Found, Source
from kfvision.datasets.splits import split_named
from kfvision.errors import InputError, SourceChanged, printable
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each

Object = dict[str, Any]

MAX_SMALL_FILE_BYTES = 16 * 2**20
MAX_OBJECTS = 10_000  # in one image


@dataclass
class Annotations(Found):
    """Its labels also have the `size` that the file states, as width and height, or `relative` for shares of it."""

    category_ids: dict[str, int] = field(default_factory=dict)
    joints: list[str] = field(default_factory=list)
    limbs: list[tuple[str, str]] = field(default_factory=list)
    flip_pairs: list[tuple[str, str]] | None = None
    sigmas: dict[str, float] = field(default_factory=dict)


class Malformed(Exception):
    """One image's annotations cannot be read. The message is the reason."""


def number(value: Any, what: str) -> float:
    """A decimal comma comes from tools that follow the machine's language."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) and "." not in value else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result) or isinstance(value, bool):
        raise Malformed(f"{what} is {'missing' if value is None else f'{value!r:.40}'}, and must be a number")
    return result


def flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("\u200b", "").replace("\ufeff", "").split()))


def extent(xs: Iterable[float], ys: Iterable[float]) -> list[float]:
    xs, ys = list(xs), list(ys)
    return [min(xs), min(ys), max(xs), max(ys)]


def unturned(box: list[float], degrees: Any) -> list[float]:
    """The extent of a box that CVAT has turned about its centre."""
    if not (angle := math.radians(number(degrees or 0, "a rotation"))):
        return box
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), box[2] - box[0], box[3] - box[1]
    across, down = (cos * width + sin * height - width) / 2, (sin * width + cos * height - height) / 2
    return [box[0] - across, box[1] - down, box[2] + across, box[3] + down]


def note_unsplit(found: Found) -> None:
    others = [file.entry.key for file in found.files if not file.given_split]
    if others and any(file.given_split == "train" for file in found.files):
        found.notes.append(
            f"Images in none of the splits count as train: {len(others):,}, such as {printable(others[0])}."
        )


def split_of_path(path: str) -> str | None:
    """By the last part that names one."""
    return next(filter(None, map(split_named, reversed(path.split("/")))), None)


def stem_of(key: str) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(posixpath.basename(key))[0]).casefold()


def with_suffix(source: Source, *suffixes: str) -> list[Entry]:
    return [entry for entry in source.entries if entry.key.lower().endswith(suffixes)]


def read_bytes(source: Source, entry: Entry, limit: int = MAX_SMALL_FILE_BYTES) -> bytes:
    where = printable(source.store.uri_of(entry.key))
    if entry.size > limit:
        raise InputError(f"{where} is larger than the limit of {limit // 2**20:,} MiB. Split it, or move it away.")
    try:
        content = source.store.read_listed(entry)
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"{where} cannot be read: {error.strerror}. Allow reading, or move it away.") from None
    if content is None:
        raise SourceChanged(source.store.uri_of(entry.key))
    return content


def read_all(source: Source, entries: Iterable[Entry]) -> list[bytes]:
    return read_each(source.store, lambda entry: read_bytes(source, entry), entries)


def read_text(source: Source, entry: Entry, limit: int = MAX_SMALL_FILE_BYTES) -> str:
    return decode(read_bytes(source, entry, limit), printable(source.store.uri_of(entry.key)))


def lines_of(text: str) -> list[str]:
    return [line.strip(" \t\xa0\ufeff\u200b\x1a\0") for line in text.splitlines()]
