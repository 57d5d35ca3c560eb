"""What lists such as ImageSets/Main/train.txt declare: which images are the data, and the split of each."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from kfvision.data.labels.folds import TRAINVAL, check_are_no_folds
from kfvision.data.labels.nearby import below, folder_of, home_of, upwards
from kfvision.data.labels.paths import ListedNames, split_of_folder, split_of_path, stem_of
from kfvision.data.labels.reading import MAX_LIST_BYTES, lines_of, read_bytes, text_unless_unrelated, with_suffix
from kfvision.data.source.beside import is_derived
from kfvision.data.source.files import LabelledFile, Source
from kfvision.data.source.splits import SPLITS, split_named
from kfvision.errors import printable
from kfvision.media import IMAGES
from kfvision.storage import Entry

_SPLIT = "(train|trainval|training|val|valid|validation|test|testing)"
_USUAL_NAME = re.compile(rf"{_SPLIT}(\d{{4}})?\.txt", re.IGNORECASE)
_SAYS_LIST = re.compile(rf"(my_)?{_SPLIT}([-_]?(list|files|images|ids|names|set|split|dev))*\d*\.txt", re.IGNORECASE)
_NAME_AND_CLASS = re.compile(r"[^\s,;]+([\s,;]+\w+|([\s,;]+-?\d+)*)[\s,;]*")
_TRIED_LINES = 100


class Place(NamedTuple):
    """A list, or a folder that settings name."""

    name: str
    split: str
    images: Sequence[Entry]
    is_stale: bool = False  # much of what it stands for may lie elsewhere


class Declared:
    """The images that have a label file are `labelled`. Notes on faulty lists go to `notes`."""

    def __init__(self, source: Source, labelled: Iterable[Entry], notes: list[str]) -> None:
        self.splits: dict[Entry, str] = {}
        self.wholly_unlabelled: set[Entry] = set()  # declared, in a folder that has no labels
        self.lost_lists: list[Place] = []  # those beside a list for train that name no image
        self.labelled = sorted(set(labelled))
        self._source, self._notes = source, notes
        self._folders = set(map(folder_of, self.labelled))
        self._complete: dict[str, set[str | None]] = {}  # by home: the splits whose folders hold nothing undeclared
        self._names = cache(self._index)

    def split_of(self, image: Entry, label_file: Entry | None = None) -> str | None:
        """A list overrules a folder."""
        return self.splits.get(image) or split_of_folder(image) or (label_file and split_of_folder(label_file))

    def has(self, image: Entry, label_file: Entry | None = None) -> bool:
        """Where the training images are declared, any other counts only in the folder of a split that is not."""
        if not self._complete or image in self.splits:
            return True
        split = self.split_of(image, label_file)
        return not any(split in self._complete.get(folder, ()) for folder in upwards(folder_of(image)))

    def has_labels_beside(self, image: Entry) -> bool:
        return folder_of(image) in self._folders

    def add(self, home: str, places: Sequence[Place], are_lists: bool = False) -> None:
        """An image in several places is on the side furthest from training, which also takes val out of trainval."""
        trained = {image for place in places if place.split == "train" for image in place.images}
        stated: set[str | None] = {None}
        for place in sorted(places, key=lambda place: SPLITS.index(place.split)):
            if place.split != "train" and trained and len(place.images) >= len(trained) and trained <= {*place.images}:
                self._notes.append(printable(f"{place.name} has all training images, so it is no {place.split} split."))
            elif place.images:
                # A list says nothing of a folder named train in which it lists no image.
                stated.update(map(split_of_folder, place.images) if are_lists else [place.split])
                self.splits |= dict.fromkeys(place.images, place.split)
        if trained and not any(place.is_stale for place in places):
            self._complete.setdefault(home, set()).update(stated)

    def add_lists(self, label_files: Collection[Entry] = ()) -> None:
        """Those among the source's text files. Each speaks of the labelled images nearest to it."""
        by_home: dict[str, dict[Entry, str]] = defaultdict(dict)
        for entry in with_suffix(self._source, ".txt"):
            if entry not in label_files and (split := self._split_in_name(entry)):
                by_home[home_of(entry, self.labelled)][entry] = split
        for home, lists in sorted(by_home.items()):
            main = {one: split for one, split in lists.items() if "/main/" in f"/{one.key.lower()}"}  # VOC's own task
            places = self._lists_that_count(home, main or lists)
            check_are_no_folds({(one.name, one.split): set(one.images) for one in places}, self._source.store.uri)
            self.lost_lists += [place for place in places if place.is_stale and not place.images]
            self.add(home, places, are_lists=True)

    def read_list(self, entry: Entry, split: str, home: str, must_be_one: bool = True) -> Place | None:
        """Unless it `must_be_one`, None for a file whose first lines are mostly not the names of images."""
        content = read_bytes(self._source, entry, MAX_LIST_BYTES)
        text = text_unless_unrelated(self._source, entry, content, lambda text: _is_like_a_list(_lines(text)))
        lines, base = _lines(text or ""), folder_of(entry)
        if text is None:
            return None
        if not must_be_one:
            fit = [bool(self._find([line, _joined(line)], base, split, home)) for line in lines[:_TRIED_LINES]]
            if 2 * sum(fit) <= len(fit):
                return None
        found = {line: self._find(_names_in(line), base, split, home) for line in lines}
        images, lost = [one for own in found.values() for one in own], [line for line in found if not found[line]]
        if not images and not _is_like_a_list(lines):
            return None
        if lost or not lines:
            what = f"{len(lost):,} images that are not there, such as {lost[0]}" if lost else "no image"
            self._notes.append(f"{printable(entry.key)} lists {what}.")
        self.wholly_unlabelled.update(one for one in images if not self.has_labels_beside(one))
        return Place(entry.key, split, images, len(lost) > len(images))

    def _split_in_name(self, entry: Entry) -> str | None:
        name = posixpath.basename(entry.key)
        split = split_named(TRAINVAL.sub("train", name))
        is_list = split and entry.size <= MAX_LIST_BYTES and stem_of(name) not in self._stems
        return split if is_list or is_named_like_a_list(entry) else None

    @cached_property
    def _stems(self) -> set[str]:
        return {stem_of(image.key) for image in self._source.media}

    def _lists_that_count(self, home: str, lists: dict[Entry, str]) -> list[Place]:
        """A name such as val_errors.txt may stand for anything, so it counts only for what nothing else gives."""
        usual = {one: split for one, split in lists.items() if is_named_like_a_list(one)}
        places = list(filter(None, (self.read_list(one, split, home) for one, split in usual.items())))
        given = {place.split for place in places if place.images}
        others = {one: split for one, split in lists.items() if split not in given and one not in usual}
        if others and (given or not are_splits(map(split_of_folder, below(home, self.labelled)))):
            settled = {image for place in places for image in place.images} if are_splits(given) else set()
            read = list(filter(None, (self.read_list(one, split, home, False) for one, split in others.items())))
            sides = {(posixpath.dirname(one.name), one.split == "train") for one in (*places, *read) if one.images}
            for place in read:
                folder, name = posixpath.split(place.name)
                has_partner = (folder, place.split != "train") in sides
                if _SAYS_LIST.fullmatch(name) or (has_partner and settled.isdisjoint(place.images)):
                    places.append(place)
                else:
                    self._notes.append(printable(f"{place.name} is not taken for the list of a split."))
        with_train = {posixpath.dirname(place.name) for place in places if place.split == "train" and place.images}
        return [place for place in places if place.images or posixpath.dirname(place.name) in with_train]

    def _find(self, names: Iterable[str], base: str, split: str, home: str) -> Sequence[Entry]:
        """Masks and previews have the images' names too, so the folders that have labels come first."""
        for name in names:
            if found := self._names(home, True).find(name, base):
                return (self._names(home, True).find(name, base, split) or found) if len(found) > 1 else found
            if len(found := self._names(home, False).find(name, base)) == 1:
                return found
        return []

    def _index(self, home: str, with_labels: bool) -> ListedNames:
        images = [one for one in below(home, self._source.media) if self.has_labels_beside(one) == with_labels]
        return ListedNames([one for one in images if with_labels or not is_derived(one.key)], IMAGES.has_suffix)


def are_splits(splits: Iterable[str | None]) -> bool:
    """Whether they are train and another."""
    return {"train"} < set(splits) - {None}


def settle_lone_split(source: Source, files: list[LabelledFile]) -> list[LabelledFile]:
    """One split for all files may come from a name that does not mean it.

    A folder such as field_test/ around all the data is no split. And CVAT calls every export train, so where exports
    were sorted into folders, as in test/obj_train_data/, the outer folder counts.
    """
    given = {file.given_split for file in files}
    if len(given) != 1:
        return files
    around = posixpath.commonpath(set(map(folder_of, source.entries)))
    if split_of_path(around) in given - {"train"}:
        return [file._replace(given_split=None) for file in files]
    if given == {split_of_folder(file.entry) for file in files} == {"train"}:
        folders = (folder_of(file.entry).removeprefix(around).split("/") for file in files)
        outer = [next(filter(None, map(split_named, names)), None) for names in folders]
        if are_splits(outer):
            return [file._replace(given_split=split) for file, split in zip(files, outer, strict=True)]
    return files


def is_named_like_a_list(entry: Entry) -> bool:
    return _USUAL_NAME.fullmatch(posixpath.basename(entry.key)) is not None


def _lines(text: str) -> list[str]:
    return [line.strip('"') for line in lines_of(text) if line.strip('" ,;') and not line.startswith("#")]


def _joined(line: str) -> str:
    """MatterportLayout has a house and a room."""
    return re.sub(r'[\s,;"]+', "_", line).strip("_")


def _names_in(line: str) -> Iterable[str]:
    yield line
    first = re.split(r'[\s,;"]+', line)[0]
    if first != line:
        yield _joined(line)
        if IMAGES.has_suffix(first) or _NAME_AND_CLASS.fullmatch(line):
            yield first


def _is_like_a_list(lines: Sequence[str]) -> bool:
    """As a log or a note is not."""
    return all(IMAGES.end_of_name(line) or _NAME_AND_CLASS.fullmatch(line) for line in lines[:_TRIED_LINES])
