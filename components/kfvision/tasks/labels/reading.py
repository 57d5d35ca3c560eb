"""Label files as text, and their values as numbers."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from kfvision.datasets.source import Source
from kfvision.errors import InputError, SourceChanged, printable
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each
from kfvision.text import Undecodable, ascii_in, decode

MAX_SMALL_FILE_BYTES = 16 * 2**20  # one image's labels, or settings
MAX_LIST_BYTES = 256 * 2**20  # a line for each sample


class Malformed(Exception):
    """One sample's labels cannot be read. The message is the reason."""


def number(value: Any, what: str) -> float:
    """A decimal comma comes from tools that follow the machine's language."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) and "." not in value else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result) or isinstance(value, bool):
        raise Malformed(f"{what} is {'missing' if value is None else f'{value!r:.40}'}, and must be a number")
    return result


def with_suffix(source: Source, *suffixes: str) -> list[Entry]:
    return [entry for entry in source.entries if entry.key.lower().endswith(suffixes)]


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
