"""Pairs each image with the file of the same name that holds its annotations, wherever that lies."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from kfvision.storage import Entry
from kfvision.tasks.labels.paths import split_of_folder, split_of_path, stem_of


class ImagesByStem:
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
