"""Pairs a label file with the image of the same name, wherever that lies."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from urllib.parse import unquote

from kfvision.data.labels.paths import split_of_path, stem_of
from kfvision.data.source.beside import is_derived_name
from kfvision.storage import Entry

_MOST_COMPARED = 8  # folders that have an image of one name
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio's, whose exports may come without images
_LABEL_FOLDERS = ("labels", "annotations")


class ImagesByStem:
    def __init__(self, images: Iterable[Entry]) -> None:
        self._by_stem: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))  # then by folder
        self._folders: set[str] = set()
        for image in images:
            folder = posixpath.dirname(image.key)
            self._by_stem[stem_of(image.key)][folder].append(image)
            self._folders.add(folder)
        self._folders_with_name: dict[str, set[str]] = defaultdict(set)
        for folder in self._folders:
            for name in folder.split("/"):
                self._folders_with_name[name].add(folder)
        self._nearness = lru_cache(4096)(self._measure)

    def nearest(self, label_key: str) -> Sequence[Entry]:
        """All that fit equally well: in the same folder, or else in the most folders of the same names."""
        stem, own = stem_of(label_key), posixpath.dirname(label_key)
        spellings = stem, unquote(stem), _UPLOAD_PREFIX.sub("", unquote(stem))
        by_folder, suffix = next(filter(None, map(self._by_stem.get, spellings)), None), ""
        if not by_folder:  # a.jpg.txt
            stem, suffix = posixpath.splitext(stem)
            by_folder = self._by_stem.get(stem, {})
        folders = self._likely(by_folder, own)
        if len(folders) > _MOST_COMPARED:
            return [images[0] for images in islice(by_folder.values(), 2)]
        nearness = {
            image: measure
            for folder in folders
            if (measure := self._nearness(folder, own))
            for image in by_folder[folder]
            if image.key.casefold().endswith(suffix)
        }
        best = max(nearness.values(), default=None)
        return sorted(image for image, measure in nearness.items() if measure == best)

    def _likely(self, by_folder: dict[str, list[Entry]], own: str) -> Sequence[str]:
        """Every video has a frame 1. So of many folders, only those count that share the label's rarest names."""
        if len(by_folder) <= _MOST_COMPARED:
            return list(by_folder)
        folders = None
        for named in sorted((self._folders_with_name[name] for name in reversed(own.split("/"))), key=len):
            folders = (by_folder.keys() & named if folders is None else folders & named) or folders
            if folders and len(folders) <= _MOST_COMPARED:
                break
        return list(islice(folders or by_folder, _MOST_COMPARED + 1))

    def _measure(self, image_folder: str, label_folder: str) -> tuple[int, ...] | None:
        """None if the images of that folder cannot be meant."""
        theirs, ours, split = image_folder.split("/"), label_folder.split("/"), split_of_path(label_folder)
        if (split and split_of_path(image_folder) not in (split, None)) or self._is_a_neighbours(theirs, ours):
            return None
        is_derived = any(is_derived_name(name) for name in theirs if name not in ours)
        is_yolos = image_folder != label_folder == re.sub(r"(.*\b)images\b", r"\1labels", image_folder)
        return is_yolos, not is_derived, theirs == ours, len(set(theirs) & set(ours))

    def _is_a_neighbours(self, theirs: list[str], ours: list[str]) -> bool:
        """As images/v2 is to labels/v1, if there is an images/v1."""
        swapped = (
            [*theirs[:at], name, *theirs[at + 1 :]]
            for at in range(len(theirs))
            for name in ours
            if theirs[at] not in ours and name not in theirs and name.lower() not in _LABEL_FOLDERS
        )
        return any(folder != ours and "/".join(folder) in self._folders for folder in swapped)
