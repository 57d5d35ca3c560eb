"""Text files that list the images of a split, as VOC's ImageSets and Darknet's train.txt do."""

import posixpath
import re
from collections.abc import Iterable, Mapping

from kfvision.datasets.listed_names import ListedNames
from kfvision.datasets.source import Found, Source
from kfvision.datasets.splits import SPLITS, split_named
from kfvision.errors import printable
from kfvision.storage import Entry
from kfvision.tasks.labels.paths import closest_to
from kfvision.tasks.labels.reading import MAX_LIST_BYTES, lines_of, read_text, with_suffix

_NAME = re.compile(r"(train|trainval|training|val|valid|validation|test|testing)(\d{4})?\.txt", re.IGNORECASE)


def find_lists(source: Source) -> dict[Entry, str]:
    lists = {entry: posixpath.basename(entry.key) for entry in with_suffix(source, ".txt")}
    lists = {entry: name for entry, name in lists.items() if _NAME.fullmatch(name)}
    main = {entry: name for entry, name in lists.items() if "/main/" in f"/{entry.key.lower()}"}  # VOC has other tasks'
    return {entry: split_named(name.removesuffix(".txt")) or "train" for entry, name in (main or lists).items()}


def read_lists(source: Source, lists: Mapping[Entry, str], names: ListedNames, notes: list[str]) -> dict[Entry, str]:
    """An image in several lists is on the side furthest from training, which also takes val out of trainval."""
    splits: dict[Entry, str] = {}
    for entry, split in sorted(lists.items(), key=lambda item: SPLITS.index(item[1])):
        lost, base = [], posixpath.dirname(entry.key)
        for line in (lines := list(_listed(read_text(source, entry, MAX_LIST_BYTES)))):
            words = [word.strip('"') for word in re.split(r"[\s,;]+", line)]  # MatterportLayout has a house and a room
            found = names.find(line, base) or names.find("_".join(words), base) or names.find(words[0], "")
            if len(found) > 1:
                found = closest_to(entry.key, names.find(line, base, split) or found)
            splits |= dict.fromkeys(found, split)
            lost += [] if found else [line]
        if lost:
            notes.append(f"{printable(entry.key)} lists {len(lost):,} images that are not there, such as {lost[0]}.")
        elif not lines:
            notes.append(f"{printable(entry.key)} lists no image.")
    return splits


def give_splits(found: Found, splits: Mapping[Entry, str]) -> None:
    """A list overrules a folder."""
    found.files = [one._replace(given_split=splits.get(one.entry, one.given_split)) for one in found.files]


def note_unsplit(found: Found) -> None:
    others = [file.entry.key for file in found.files if not file.given_split]
    if others and any(file.given_split == "train" for file in found.files):
        found.notes.append(
            f"Images in none of the splits count as train: {len(others):,}, such as {printable(others[0])}."
        )


def _listed(text: str) -> Iterable[str]:
    return (line.strip('"') for line in lines_of(text) if line.strip('" ') and not line.startswith("#"))
