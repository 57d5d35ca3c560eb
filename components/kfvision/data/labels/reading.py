"""Label files as bytes, text and numbers, and the text files that list the images of a split."""

import math
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from kfvision.data.labels.paths import ListedNames, closest_to
from kfvision.data.source.files import Found, Source
from kfvision.data.source.splits import SPLITS, split_named
from kfvision.errors import InputError, SourceChanged, printable
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each
from kfvision.system.text import Undecodable, ascii_in, decode

MAX_SMALL_FILE_BYTES = 16 * 2**20  # one image's labels, or settings
MAX_LIST_BYTES = 256 * 2**20  # a line for each sample

_SPLIT_LIST = re.compile(r"(train|trainval|training|val|valid|validation|test|testing)(\d{4})?\.txt", re.IGNORECASE)


class Malformed(Exception):
    """One sample's labels cannot be read. The message is the reason."""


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
    return text_of(source, entry.key, read_bytes(source, entry, limit))


def text_of(source: Source, key: str, content: bytes, declared: str | None = None, is_whole: bool = True) -> str:
    """`declared` is the encoding that the file itself names. The recipe's key overrules it."""
    where = printable(source.store.uri_of(key))
    return decode(content, where, source.text_encoding or declared, "data.text_encoding", is_whole)


def text_unless_unrelated(
    source: Source, entry: Entry, content: bytes, has_labels: Callable[[str], object]
) -> str | None:
    """A file that cannot be decoded stops the run if its ASCII `has_labels`. Any other such file gives None."""
    try:
        return text_of(source, entry.key, content)
    except Undecodable:
        if entry == source.label_file or has_labels(ascii_in(content)):
            raise
        return None


def ascii_head(source: Source, entry: Entry, length: int) -> str:
    """Enough to tell a file's kind, whatever its encoding."""
    return ascii_in(bytes(source.store.read_range(entry.key, 0, length)))


def lines_of(text: str) -> list[str]:
    return [line.strip(" \t\xa0\ufeff\u200b\x1a\0") for line in text.splitlines()]


def number(value: Any, what: str) -> float:
    """A decimal comma comes from tools that follow the machine's language."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) and "." not in value else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result) or isinstance(value, bool):
        raise Malformed(f"{what} is {'missing' if value is None else f'{value!r:.40}'}, and must be a number")
    return result


def find_lists(source: Source) -> dict[Entry, str]:
    """Each file that lists a split, as VOC's ImageSets and Darknet's train.txt do, with that split."""
    lists = {entry: posixpath.basename(entry.key) for entry in with_suffix(source, ".txt")}
    lists = {entry: name for entry, name in lists.items() if _SPLIT_LIST.fullmatch(name)}
    main = {entry: name for entry, name in lists.items() if "/main/" in f"/{entry.key.lower()}"}  # VOC has other tasks'
    return {entry: split_named(name.removesuffix(".txt")) or "train" for entry, name in (main or lists).items()}


def read_lists(source: Source, lists: Mapping[Entry, str], names: ListedNames, notes: list[str]) -> dict[Entry, str]:
    """An image in several lists is on the side furthest from training, which also takes val out of trainval."""
    splits: dict[Entry, str] = {}
    for entry, split in sorted(lists.items(), key=lambda item: SPLITS.index(item[1])):
        lost, base = [], posixpath.dirname(entry.key)
        lines = list(_listed(read_text(source, entry, MAX_LIST_BYTES)))
        for line in lines:
            words = [word.strip('"') for word in re.split(r"[\s,;]+", line)]  # MatterportLayout has a house and a room
            found = names.find(line, base) or names.find("_".join(words), base) or names.find(words[0], "")
            if len(found) > 1:
                found = closest_to(entry.key, names.find(line, base, split) or found)
            splits |= dict.fromkeys(found, split)
            if not found:
                lost.append(line)
        if lost:
            notes.append(f"{printable(entry.key)} lists {len(lost):,} images that are not there, such as {lost[0]}.")
        elif not lines:
            notes.append(f"{printable(entry.key)} lists no image.")
    return splits


def give_splits(found: Found, splits: Mapping[Entry, str]) -> None:
    """A list overrules a folder."""
    found.files = [one._replace(given_split=splits.get(one.entry, one.given_split)) for one in found.files]


def note_unsplit(found: Found) -> None:
    others = [file.entry.key for file in found.files if not file.given_split]
    if others and any(file.given_split == "train" for file in found.files):
        found.notes.append(
            f"Images in none of the splits count as train: {len(others):,}, such as {printable(others[0])}."
        )


def _listed(text: str) -> Iterable[str]:
    return (line.strip('"') for line in lines_of(text) if line.strip('" ') and not line.startswith("#"))
