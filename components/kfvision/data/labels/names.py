"""Finds the files that one label file names. It may name them as a labelling tool's server knows them."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import takewhile
from urllib.parse import unquote

from kfvision.data.labels.nearby import below, folder_of, settle_ties, upwards
from kfvision.data.labels.paths import ListedNames, closest_to, stem_of
from kfvision.data.labels.strays import stray_words
from kfvision.data.source.files import Source
from kfvision.storage import Entry

_Name = tuple[str, str | None]  # with the split that its label has
_Found = dict[_Name, Sequence[Entry]]

_ELSEWHERE = re.compile(r"^(/|\w+:)|(^|/)(upload|images)/\d+/[^/]+$")  # an absolute path, or Label Studio's own
# Label Studio puts eight characters before the name of an upload, and its downloader eight more.
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?(?P<stored>(?:[0-9a-f]{8}-)?(?P<original>[^/]+))$")
_DOWNLOADED = re.compile(r"^[0-9a-f]{8}__")


class NearestNames:
    """Looks below the label file's folder, and then further up. Folders of predictions and previews come last."""

    def __init__(self, source: Source) -> None:
        self._root = source.root
        self._pools = [one for one in source.media if not stray_words(folder_of(one))], source.media
        self._files = cache(lambda pool, folder: _Files(source, below(folder, self._pools[pool])))

    def find_each(self, names: Sequence[_Name], label_file: Entry, have_moved: bool = False) -> list[Sequence[Entry]]:
        """All files that fit each name equally well. If they `have_moved`, their folders may have other names."""
        names = [(name.replace("\\", "/"), split) for name, split in names]
        by_folder = defaultdict(list)
        for name in dict.fromkeys(names):
            by_folder[posixpath.dirname(name[0])].append(name)
        stated = {_last_folder(path) for path, _ in names if not _UPLOAD.search(path)} - {""}
        base, found = self._root or folder_of(label_file), _Found()
        for together in by_folder.values():
            # Else the label of a deleted image would go to a namesake in the next dataset.
            best = _Found()
            for files in self._nearest_first(base):
                here = {name: own for name in together if (own := files.find(*name, base, stated, have_moved))}
                best = max(best, here, key=len)
                if 2 * len(best) > len(together):
                    break
            found |= best
        if have_moved:
            found = {name: closest_to(label_file.key, own) if len(own) > 1 else own for name, own in found.items()}
        # A name that stands twice may well mean two files.
        counts = Counter(names)
        found |= settle_ties({name: own for name, own in found.items() if counts[name] == 1})
        _settle_claims(found)
        return [found.get(name, ()) for name in names]

    def _nearest_first(self, base: str) -> Iterator["_Files"]:
        for pool in range(1 + (len(self._pools[0]) < len(self._pools[1]))):
            for folder in upwards(base):
                if (files := self._files(pool, folder)).entries:
                    yield files


class _Files:
    def __init__(self, source: Source, entries: Sequence[Entry]) -> None:
        self.entries, self._names = entries, ListedNames(entries, source.medium.has_suffix)
        self._folders = {_last_folder(f"{folder}/") for folder in set(map(folder_of, entries))} - {""}
        self._depth = 1 + max((entry.key.count("/") for entry in entries), default=0)

    def find(self, path: str, split: str | None, base: str, stated: set[str], has_moved: bool) -> Sequence[Entry]:
        """`stated` are the folders that the label file's paths end in."""
        if not has_moved and (found := self._names.find(path, base, split)):
            return found
        plain = unquote(path.partition("?d=")[2] or path)
        if not has_moved and not _ELSEWHERE.search(path):
            return self._names.find(plain, base, split)
        if upload := _UPLOAD.search(plain):
            return self._stored_as(upload["stored"]) or self._stored_as(upload["original"])
        found = (
            self._by_end(path, base, split)
            or self._by_end(plain, base, split)
            or self._stored_as(posixpath.basename(plain))
        )
        return [one for one in found if self._may_have_moved(plain, one.key, stated)]

    def _stored_as(self, name: str) -> Sequence[Entry]:
        return self._by_stored_name.get(_stored(name), ())

    def _by_end(self, path: str, base: str, split: str | None) -> Sequence[Entry]:
        """By the longest end of the path that any file has."""
        parts = path.split("/")[-self._depth :]
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        return next(filter(None, (self._names.find(end, base, split) for end in ends)), ())

    def _may_have_moved(self, path: str, key: str, stated_folders: set[str]) -> bool:
        """A folder may have been renamed, but cat/1.jpg is never dog/1.jpg where both folders are known."""
        stated, real = _last_folder(path), _last_folder(key)
        return stated == real or not (stated in self._folders or (stated and real in stated_folders))

    @cached_property
    def _by_stored_name(self) -> dict[str, list[Entry]]:
        index = defaultdict(list)
        for entry in self.entries:
            index[_stored(_DOWNLOADED.sub("", posixpath.basename(entry.key)))].append(entry)
        return index


def _settle_claims(found: _Found) -> None:
    """Where several paths lead to one file, it belongs to the one that shares more of its path than any other does."""
    claims = defaultdict(list)
    for name, files in found.items():
        if len(files) == 1:
            claims[files[0]].append(name)
    for file, names in claims.items():
        if len({posixpath.normpath(path) for path, _ in names}) > 1:
            shared = {path: _shared_parts(path, file.key) for path, _ in names}
            second = sorted(shared.values())[-2]
            found |= {name: () for name in names if shared[name[0]] <= second}


def _shared_parts(name: str, key: str) -> int:
    ours, theirs = ([stem_of(path), *reversed(path.casefold().split("/")[:-1])] for path in (unquote(name), key))
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))))


def _last_folder(path: str) -> str:
    return _stored(unquote(path).rpartition("/")[0].rpartition("/")[2]).strip(".")


def _stored(name: str) -> str:
    """A server stores 'my cat (1).jpg' as my_cat_1.jpg."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", name).strip().replace(" ", "_")).casefold()
