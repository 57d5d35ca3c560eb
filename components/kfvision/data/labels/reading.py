"""Label files as bytes, text and numbers."""

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError, SourceChanged, printable
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each
from kfvision.system.text import Undecodable, ascii_in, decode

MAX_SMALL_FILE_BYTES = 16 * 2**20  # one image's labels, or settings
MAX_LIST_BYTES = 256 * 2**20  # a line for each sample
_HEAD_BYTES = 2**16


class Malformed(Exception):
    """One sample's labels cannot be read. The message is the reason."""


def with_suffix(source: Source, *suffixes: str) -> list[Entry]:
    return [entry for entry in source.entries if entry.key.lower().endswith(suffixes)]


def small_files(source: Source, suffix: str) -> list[Entry]:
    """Those that may hold one image's labels."""
    return [entry for entry in with_suffix(source, suffix) if entry.size <= MAX_SMALL_FILE_BYTES]


def files_that_start(source: Source, is_right: Callable[[str], object], *suffixes: str) -> list[Entry]:
    """The label files whose first bytes pass the test. If the user has named a label file, no other counts."""
    entries = [entry for entry in with_suffix(source, *suffixes) if source.label_file in (None, entry)]
    fits = read_each(source.store, lambda entry: bool(is_right(ascii_head(source, entry, _HEAD_BYTES))), entries)
    return [entry for entry, fit in zip(entries, fits, strict=True) if fit]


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


def values_in(line: str, fewest: int) -> list[str]:
    """Commas part the values only where nothing else gives the `fewest` that a line has."""
    words = [word.strip(',"') for word in line.replace(";", " ").split()]
    if len(list(filter(None, words))) < fewest:
        words = re.split(r'[\s,"]+', line)
    return list(filter(None, words))


def parse_json(text: str, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(text.strip("\x1a\0\ufeff"), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"the JSON is not whole ({error})") from None


def number(value: Any, what: str) -> float:
    """A decimal comma comes from tools that follow the machine's language."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) and "." not in value else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result) or isinstance(value, bool):
        raise Malformed(f"{what} is {'missing' if value is None else f'{value!r:.40}'}, and must be a number")
    return result


def note_unsplit(found: Found) -> None:
    others = [file.entry.key for file in found.files if not file.given_split]
    if others and any(file.given_split == "train" for file in found.files):
        found.notes.append(
            f"Images in none of the splits count as train: {len(others):,}, such as {printable(others[0])}."
        )
