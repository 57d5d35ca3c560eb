"""Finds the file that a label file means. It may leave out the extension or folders, or come from another machine."""

import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple
from urllib.parse import unquote

from kfvision.data.source.beside import is_derived, is_plain_name
from kfvision.data.source.splits import split_named
from kfvision.storage import Entry

_Parts = tuple[str, ...]
_LABELS_FOLDER = re.compile(r"(^|/)(annotations?|labels?|trimaps?)/", re.IGNORECASE)
_LONGEST_PATH = 4096
_MOST_NAMESAKES = 64  # weighing more for every row would take time with the square of the files


class Mention(NamedTuple):
    """A file's name in a label file, with what its row says that can break a tie."""

    name: str
    split: str | None = None
    label: str = ""


class ListedNames:
    """Finds files by the names that a label file gives them. `root` is the folder that `data.root` names."""

    def __init__(self, entries: Iterable[Entry], has_media_suffix: Callable[[str], bool], root: str = "") -> None:
        self._by_key = {entry.key: entry for entry in sorted(entries)}
        self._has_suffix, self._root = has_media_suffix, root
        self._by_tail, self._split_of = cache(self._index), cache(split_of_path)
        folders = set(map(posixpath.dirname, self._by_key))
        self._splits = set(map(self._split_of, folders))
        self._depth = 1 + max((folder.count("/") + bool(folder) for folder in folders), default=0)

    def find_each(self, mentions: Sequence[Mention], base: str) -> list[Sequence[Entry]]:
        """For all the names in one label file, which tell more together than each alone."""
        found = [self.find(name, base, split, label) if name else () for name, split, label in mentions]
        if not any(found):  # the paths are those of a labelling tool's server, or the folder was renamed
            return [self._by_file_name(mention, base) for mention in mentions]
        homes = Counter(posixpath.dirname(one[0].key) for one in found if len(one) == 1)
        if len(homes) == 1 and 2 * homes.total() >= len(found):  # namesakes elsewhere are something else
            found = [[entry for entry in one if posixpath.dirname(entry.key) in homes] or one for one in found]
        return found

    def find(self, name: str, base: str, split: str | None = None, label: str = "") -> Sequence[Entry]:
        """All files that fit equally well. `base` is the label file's folder."""
        base = self._root or base
        for key in (posixpath.join(base, name), name):
            if key in self._by_key:
                return [self._by_key[key]]
        if len(name) > _LONGEST_PATH:  # any cell of a table is tried
            return []
        path = _nfc(posixpath.normpath(name.replace("\\", "/"))).lstrip("/")
        parts = [part for part in path.split("/") if part != ".."]
        # The name must be the end of the file's path, or the reverse: cat/1.jpg is never dog/1.jpg.
        found = self._ending_in(parts, base) or self._at_the_end_of(parts, base)
        if len(found) > 1 and label:
            found = self._ending_in([*parts[:-1], label, parts[-1]], base) or found
        if len(found) > _MOST_NAMESAKES:
            return found[:_MOST_NAMESAKES]
        if split in self._splits - {None} and not self._split_of(posixpath.dirname(path)):
            splits = {entry: self._split_of(posixpath.dirname(entry.key)) for entry in found}
            found = [one for one in found if splits[one] == split] or [one for one in found if not splits[one]]
        ranks = [self._rank(entry, path, base) for entry in found] if len(found) > 1 else []
        return [entry for entry, rank in zip(found, ranks, strict=True) if rank == max(ranks)] if ranks else found

    def _by_file_name(self, mention: Mention, base: str) -> Sequence[Entry]:
        path = unquote(mention.name.partition("?d=")[2] or mention.name.partition("?")[0]).replace("\\", "/")
        folder, name = posixpath.split(path)
        split = mention.split or self._split_of(folder)
        for tail in (posixpath.join(posixpath.basename(folder), name), name) if self._has_suffix(name) else ():
            if found := self.find(tail, base, split, mention.label):
                return [one for one in found if not split or split_of_folder(one) in (split, None)]
        return ()

    def _rank(self, entry: Entry, path: str, base: str) -> tuple[bool, ...]:
        spellings = _nfc(entry.key), self._without_suffix(_nfc(entry.key))
        return (
            _nfc(posixpath.normpath(posixpath.join(base, path))) in spellings,
            path in spellings,
            not is_derived(entry.key),
            any(f"/{one}".endswith(f"/{path}") for one in spellings),
            is_plain_name(entry.key.partition("/")[0]),
        )

    def _ending_in(self, parts: list[str], base: str) -> Sequence[Entry]:
        """Of the files whose paths end so, those below the label file if there are any."""
        found = self._by_tail(len(parts)).get(self._folded("/".join(parts)), []) if len(parts) <= self._depth else []
        if 1 < len(found) <= _MOST_NAMESAKES:
            found = _without_masks(found)
        if len(found) > 1 and base:
            first, end = (bisect_left(found, (base + mark,)) for mark in "/0")  # "0" follows "/"
            return found[first:end] or found
        return found

    def _at_the_end_of(self, parts: list[str], base: str) -> Sequence[Entry]:
        for count in range(min(len(parts) - 1, self._depth), 0, -1):
            for whole in ([*base.split("/"), *parts[-count:]], parts[-count:]):
                near = self._ending_in(whole, base)[:_MOST_NAMESAKES]
                if found := [one for one in near if one.key.count("/") == len(whole) - 1]:
                    return found
        return []

    def _index(self, count: int) -> dict[_Parts, list[Entry]]:
        """By the last parts of their paths, with the suffix and without it."""
        index = defaultdict(list)
        for key, entry in self._by_key.items():
            *parts, suffix = self._folded("/".join(key.split("/")[-count:]))
            for ending in {suffix, ""}:
                index[*parts, ending].append(entry)
        return index

    def _folded(self, path: str) -> _Parts:
        bare = self._without_suffix(path)
        *folders, stem = _nfc(bare).casefold().replace("\xa0", " ").split("/")
        number = re.fullmatch(r"(\d+)(\.0)?", stem)  # a spreadsheet takes 007 for a number
        return *folders, (number[1].lstrip("0") or "0") if number else stem, path[len(bare) :].lower()

    def _without_suffix(self, path: str) -> str:
        return path[: path.rindex(".")] if self._has_suffix(path) else path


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
    deepest = max(depths, default=0)
    return [entry for entry, depth in zip(entries, depths, strict=True) if depth == deepest]


def _without_masks(namesakes: list[Entry]) -> list[Entry]:
    """A name with no suffix fits both images/a.jpg and annotations/a.png."""
    photos = [one.key for one in namesakes if not (is_derived(one.key) or _LABELS_FOLDER.search(one.key))]
    suffixes = {posixpath.splitext(key)[1] for key in photos}
    return [one for one in namesakes if posixpath.splitext(one.key)[1] in suffixes] or namesakes


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
