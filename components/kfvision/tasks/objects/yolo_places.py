"""Looks up the folders and lists that a data.yaml gives for each split. It may be from another machine."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache

from kfvision.data.labels.nearby import below, excluding, folder_of, home_of, upwards
from kfvision.data.labels.paths import split_of_path
from kfvision.data.labels.reading import with_suffix
from kfvision.data.labels.split_lists import Declared, Place
from kfvision.data.source.files import Source
from kfvision.data.source.splits import SPLITS
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.tasks.objects.yolo_settings import Settings


class Places:
    def __init__(self, source: Source, declared: Declared, label_files: Collection[Entry], notes: list[str]) -> None:
        self._source, self._declared, self._notes = source, declared, notes
        self._lists = {entry.key: entry for entry in with_suffix(source, ".txt") if entry not in label_files}
        self._by_tail = cache(self._index)
        self._found: dict[Settings, list[tuple[Place, Entry | None]]] = {}  # each with its list, if it is one

    def look_up(self, settings: Settings) -> None:
        """Gives the settings their `images`. Nothing is declared yet, since other settings may rule."""
        home = home_of(settings.entry, self._declared.labelled)
        found = self._found[settings] = []
        for split, written in sorted(settings.places, key=lambda pair: SPLITS.index(pair[0])):
            place = posixpath.normpath(written.replace("\\", "/"))
            trained = set() if split == "train" else settings.images
            images, listed = self._at(place, split, settings, home, trained)
            if listed and (read := self._declared.read_list(listed, split, home)):
                found.append((read, listed))
            else:
                # The folder of a split may be absent, but any other name may have been changed.
                is_stale = not images and (split == "train" or split_of_path(place) is None)
                found.append((Place(place, split, images, is_stale), None))
            settings.images |= set(found[-1][0].images)

    def declare(self, every: Sequence[Settings]) -> None:
        said: dict[Entry, tuple[str, Settings]] = {}
        for settings in every:
            places = [place for place, _ in self._found[settings]]
            for place, listed in self._found[settings]:
                if not place.images and not listed:
                    note = f"{settings.origin} gives {place.name} for {place.split}, and that is not among the data."
                    self._notes.append(note)
                elif not listed and not any(map(self._declared.has_labels_beside, place.images)):
                    self._declared.wholly_unlabelled.update(place.images)
            self._declared.add(home_of(settings.entry, self._declared.labelled), places)
            for image in sorted(settings.images & self._declared.splits.keys()) if len(every) > 1 else ():
                split, first = said.setdefault(image, (self._declared.splits[image], settings))
                if split != self._declared.splits[image]:
                    both = [one.origin for one in every if image in one.images]
                    choices = (f"\n  {one}: {excluding(other for other in both if other != one)}" for one in both)
                    raise InputError(
                        f"In {printable(self._source.store.uri)}, {first.origin} has {printable(image.key)} in "
                        f"{split}, and {settings.origin} in {self._declared.splits[image]}. Say which counts:"
                        + "".join(choices)
                    )

    def _at(
        self, place: str, split: str, settings: Settings, home: str, trained: set[Entry]
    ) -> tuple[Sequence[Entry], Entry | None]:
        """Its images, or its list: as it is written, or else by as much of its end as is there."""
        whole = posixpath.join(settings.path.replace("\\", "/"), place)
        exact = posixpath.normpath(posixpath.join(folder_of(settings.entry), whole))
        parts = [part for part in whole.split("/") if part not in ("", ".", "..")]
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        for tail, paths in [(place, [exact]), *((tail, self._by_tail(home).get(tail, [])) for tail in tails)]:
            if paths and paths[0] in self._lists:
                return [], self._lists[paths[0]]
            inside = {path: below(path, self._source.media) for path in paths}
            if not split_of_path(tail):  # what is left of ../test/images must not take in train/images
                allowed = (split,) if split != "train" and split_of_path(place) else (split, None)
                for path, images in inside.items():
                    inside[path] = [one for one in images if split_of_path(folder_of(one)[len(home) :]) in allowed]
            if paths != [exact] and trained and trained <= {one for images in inside.values() for one in images}:
                break
            if depths := [path.count("/") for path in inside if inside[path]]:
                return [one for path in inside if path.count("/") == depths[0] for one in inside[path]], None
        return [], None

    def _index(self, home: str) -> dict[str, list[str]]:
        """The folders and text files below it by each end of their paths, the outermost first."""
        paths = {above for folder in set(map(folder_of, below(home, self._source.media))) for above in upwards(folder)}
        paths.update(one.key for one in below(home, self._source.entries) if one.key in self._lists)
        index = defaultdict(list)
        for path in sorted(paths, key=lambda path: (path.count("/"), path)):
            parts = path.split("/")
            for start in range(len(parts) if len(path) >= len(home) else 0):
                index["/".join(parts[start:])].append(path)
        return index
