"""Data may hold several datasets side by side. A label file or a list then speaks of the images nearest to it."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from kfvision.data.source.beside import is_derived
from kfvision.errors import option, printable
from kfvision.storage import Entry
from kfvision.storage.store import folders_above

K = TypeVar("K")

_IMAGE_FOLDER = re.compile(r"(^|/)(imgs?|(jpeg)?images?|rgb|panos?|panoramas?)(/|$)", re.IGNORECASE)


def folder_of(entry: Entry) -> str:
    return entry.key.rpartition("/")[0]


def upwards(folder: str) -> list[str]:
    """The folder and those above it. The data's own is the empty name."""
    return [*folders_above(f"{folder}/"), ""]


def below(folder: str, entries: Sequence[Entry]) -> Sequence[Entry]:
    """Of sorted entries."""
    return entries[slice(*_span(folder, entries))]


def home_of(entry: Entry, others: Sequence[Entry]) -> str:
    """The nearest folder above a file that holds any of these sorted others."""
    return next((folder for folder in folders_above(entry.key) if range(*_span(folder, others))), "")


def settle_ties(candidates: Mapping[K, Sequence[Entry]]) -> dict[K, Sequence[Entry]]:
    """Where a name fits several images, it means the one in a folder that other names lead to beyond doubt."""
    sure = {folder_of(images[0]) for images in candidates.values() if len(images) == 1}

    def best(images: Sequence[Entry]) -> Sequence[Entry]:
        if in_sure := [one for one in images if folder_of(one) in sure]:
            return in_sure
        images = [one for one in images if not is_derived(one.key)] or images
        shortest = min(images, key=lambda one: len(one.key))
        if "/" in shortest.key and all(f"/{one.key}".endswith(f"/{shortest.key}") for one in images):
            return [shortest]  # the others lie in copies of its folder
        images = [one for one in images if _IMAGE_FOLDER.search(folder_of(one))] or images
        folders = set(map(folder_of, images))
        outermost = posixpath.commonpath(folders)  # images/ before images/small/
        return [one for one in images if folder_of(one) == outermost] if outermost in folders - {""} else images

    return {name: best(images) if len(images) > 1 else images for name, images in candidates.items()}


def no_one_image(images: Iterable[Entry], noun: str = "image") -> str:
    """Why a label whose name fits these is quarantined."""
    keys = [one.key for one in images][:2]
    if not keys:
        return f"its {noun} is not there"
    return f"its name fits both {keys[0]} and {keys[1]}; put one in data.exclude"


def excluding(keys: Iterable[str]) -> str:
    """A bare name would match in every folder."""
    return option("data.exclude", [printable(key if "/" in key else f"./{key}") for key in keys])


def _span(folder: str, entries: Sequence[Entry]) -> tuple[int, int]:
    if not folder:
        return 0, len(entries)
    start, end = (bisect_left(entries, folder + after, key=lambda one: one.key) for after in "/0")  # 0 follows /
    return start, end
