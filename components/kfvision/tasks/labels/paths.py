"""What a file's path says about it."""

import posixpath
import unicodedata
from collections.abc import Sequence

from kfvision.datasets.splits import split_named
from kfvision.storage import Entry


def split_of_path(path: str) -> str | None:
    """By the last part that names one."""
    return next(filter(None, map(split_named, reversed(path.split("/")))), None)


def split_of_folder(entry: Entry) -> str | None:
    """The file's own name does not count: an image may be called test.jpg."""
    return split_of_path(posixpath.dirname(entry.key))


def stem_of(key: str) -> str:
    return unicodedata.normalize("NFC", posixpath.splitext(posixpath.basename(key))[0]).casefold()


def closest_to(key: str, entries: Sequence[Entry]) -> Sequence[Entry]:
    """Those in the most of its folders, for data that holds several datasets."""
    depths = [len(posixpath.commonprefix([key.split("/")[:-1], entry.key.split("/")[:-1]])) for entry in entries]
    return [entry for entry, depth in zip(entries, depths, strict=True) if depth == max(depths)]
