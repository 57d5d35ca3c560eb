"""Finds the file that a label file means. It may leave out the extension or folders, or come from another machine."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from urllib.parse import unquote

from kfvision.data.source.splits import split_named
from kfvision.storage import Entry

_Parts = tuple[str, ...]
_LONGEST_PATH = 4096


class ListedNames:
    """Finds files by the names that a label file gives them."""

    def __init__(self, entries: Iterable[Entry], has_media_suffix: Callable[[str], bool]) -> None:
        self._by_key = {entry.key: entry for entry in entries}
        self._has_suffix = has_media_suffix
        self._by_tail = cache(self._index)
        self._split_of = cache(_split_of)
        folders = {key.rpartition("/")[0] for key in self._by_key}
        self._splits = set(map(self._split_of, folders))
        self._depth = 1 + max((folder.count("/") + bool(folder) for folder in folders), default=0)

    def find(self, name: str, base: str, split: str | None = None, label: str = "") -> Sequence[Entry]:
        """All files that fit equally well. `base` is the label file's folder; its row's split and label break ties."""
        for key in (posixpath.join(base, name), name):
            if key in self._by_key:
                return [self._by_key[key]]
        if len(name) > _LONGEST_PATH:  # any cell of a table is tried
            return []
        path = _nfc(posixpath.normpath(name.replace("\\", "/"))).lstrip("/")
        found = self._by_end(path, base)
        if len(found) > 1 and label:
            folder, file = posixpath.split(path)
            found = self._by_tail_of(posixpath.join(folder, label, file), whole=True) or found
        if split and split in self._splits and not self._split_of(posixpath.dirname(path)):
            own = [entry for entry in found if self._split_of(posixpath.dirname(entry.key)) == split]
            found = own or [entry for entry in found if not self._split_of(posixpath.dirname(entry.key))]
        if len(found) > 1:
            places = (_nfc(posixpath.normpath(posixpath.join(base, path))), path)
            tests: list[Callable[[str], bool]] = [
                lambda key: places[0] in (key, self._without_suffix(key)),
                lambda key: places[1] in (key, self._without_suffix(key)),
                lambda key: any(f"/{one}".endswith(f"/{path}") for one in (key, self._without_suffix(key))),
                lambda key: key.startswith(f"{base}/"),
            ]
            for test in tests:
                found = [entry for entry in found if test(_nfc(entry.key))] or found
        return found

    def _by_end(self, path: str, base: str) -> list[Entry]:
        """The name must be the end of the file's path, or the reverse: cat/1.jpg is never dog/1.jpg."""
        parts = [part for part in path.split("/") if part != ".."]
        found = self._by_tail_of("/".join(parts), whole=True) if len(parts) <= self._depth else []
        if found:
            return found
        for count in range(min(len(parts) - 1, self._depth), 0, -1):
            tail = "/".join(parts[-count:])
            for candidate in (posixpath.join(base, tail), tail):
                found = self._by_tail_of(candidate, whole=False)
                if found:
                    return found
        return []

    def _by_tail_of(self, path: str, whole: bool) -> list[Entry]:
        """With `whole`, files in any folders above; else only those at this very path."""
        parts = self._folded(path)
        found = self._by_tail(len(parts)).get(parts, []) if len(parts) <= self._depth else []
        if self._has_suffix(path):
            suffix = path[path.rindex(".") :].lower()
            found = [entry for entry in found if entry.key.lower().endswith(suffix)]
        return found if whole else [entry for entry in found if entry.key.count("/") == len(parts) - 1]

    def _index(self, count: int) -> dict[_Parts, list[Entry]]:
        index = defaultdict(list)
        for key, entry in self._by_key.items():
            index[self._folded(key)[-count:]].append(entry)
        return index

    def _folded(self, path: str) -> _Parts:
        *folders, stem = _nfc(self._without_suffix(path)).casefold().replace("\xa0", " ").split("/")
        number = re.fullmatch(r"(\d+)(\.0)?", stem)  # a spreadsheet takes 007 for a number
        return *folders, (number[1].lstrip("0") or "0") if number else stem

    def _without_suffix(self, path: str) -> str:
        return path[: path.rindex(".")] if self._has_suffix(path) else path


class ImagesByStem:
    """Pairs an annotation file with the image of the same name, wherever that lies."""

    def __init__(self, images: Iterable[Entry]) -> None:
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        for image in images:
            self._by_stem[stem_of(image.key)].append(image)
        self._folders = {posixpath.dirname(image.key) for same in self._by_stem.values() for image in same}

    def nearest(self, annotation_key: str) -> Sequence[Entry]:
        """All that fit equally well: in the same folder, or else in the most folders of the same names."""
        stem, folder = stem_of(annotation_key), posixpath.dirname(annotation_key)
        found = (
            self._by_stem.get(stem)
            or self._by_stem.get(unquote(stem))
            or [
                image  # a.jpg.txt
                for image in self._by_stem.get(posixpath.splitext(stem)[0], ())
                if image.key.casefold().endswith(posixpath.splitext(stem)[1] or "/")
            ]
        )
        split = split_of_path(folder)
        found = [one for one in found if not split or split_of_folder(one) in (split, None)]
        found = [one for one in found if not self._is_a_neighbours(posixpath.dirname(one.key), folder)]
        if len(found) < 2:
            return found

        def nearness(image: Entry) -> tuple[bool, int, bool]:
            theirs = posixpath.dirname(image.key)
            shared = len(set(theirs.split("/")) & set(folder.split("/")))
            return theirs == folder, shared, not re.search("segmentation|mask", theirs.lower())

        return [image for image in found if nearness(image) == max(map(nearness, found))]

    def _is_a_neighbours(self, image_folder: str, label_folder: str) -> bool:
        """As images/v2 is to labels/v1, if there is an images/v1."""
        theirs, ours = image_folder.split("/"), label_folder.split("/")
        swapped = (
            "/".join([*theirs[:at], name, *theirs[at + 1 :]])
            for at in range(len(theirs))
            for name in ours
            if theirs[at] not in ours and name not in theirs
        )
        return any(folder in self._folders and folder != label_folder for folder in swapped)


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


def _split_of(folder: str) -> str | None:
    return next(filter(None, map(split_named, folder.split("/"))), None)


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
