"""Pairs each image with the file of the same name that holds its annotations, wherever that lies."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence

from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import split_of_path, stem_of


class ImagesByStem:
    def __init__(self, images: Iterable[Entry]) -> None:
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        for image in images:
            self._by_stem[stem_of(image.key)].append(image)

    def nearest(self, annotation_key: str) -> Sequence[Entry]:
        """All that fit equally well: in the same folder, or else in the most folders of the same names."""
        stem, folder = stem_of(annotation_key), posixpath.dirname(annotation_key)
        found = self._by_stem.get(stem) or [
            image  # a.jpg.txt
            for image in self._by_stem.get(posixpath.splitext(stem)[0], ())
            if image.key.casefold().endswith(posixpath.splitext(stem)[1] or "/")
        ]
        split = split_of_path(folder)
        found = [one for one in found if not split or split_of_path(posixpath.dirname(one.key)) in (split, None)]
        if len(found) < 2:
            return found

        def nearness(image: Entry) -> tuple[bool, int, bool]:
            theirs = posixpath.dirname(image.key)
            shared = len(set(theirs.split("/")) & set(folder.split("/")))
            return theirs == folder, shared, "segmentation" not in theirs.lower()  # VOC's masks have the same names

        return [image for image in found if nearness(image) == max(map(nearness, found))]
