"""What a reader of one format gives, and the small things that all of them need."""

import math
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from kfvision.datasets.source import Found
from kfvision.tasks.labels.reading import number

Object = dict[str, Any]

MAX_OBJECTS = 10_000  # in one image


@dataclass
class Annotations(Found):
    """Its labels also have the `size` that the file states, as width and height, or `relative` for shares of it."""

    category_ids: dict[str, int] = field(default_factory=dict)
    joints: list[str] = field(default_factory=list)
    limbs: list[tuple[str, str]] = field(default_factory=list)
    flip_pairs: list[tuple[str, str]] | None = None
    sigmas: dict[str, float] = field(default_factory=dict)

    def used_category_ids(self) -> dict[str, int]:
        used = {one["label"] for file in self.files for one in file.label["objects"]}
        return {name: self.category_ids[name] for name in sorted(used & self.category_ids.keys())}


def flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("\u200b", "").replace("\ufeff", "").split()))


def extent(xs: Iterable[float], ys: Iterable[float]) -> list[float]:
    xs, ys = list(xs), list(ys)
    return [min(xs), min(ys), max(xs), max(ys)]


def unturned(box: list[float], degrees: Any) -> list[float]:
    """The extent of a box that CVAT has turned about its centre."""
    if not (angle := math.radians(number(degrees or 0, "a rotation"))):
        return box
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), box[2] - box[0], box[3] - box[1]
    across, down = (cos * width + sin * height - width) / 2, (sin * width + cos * height - height) / 2
    return [box[0] - across, box[1] - down, box[2] + across, box[3] + down]
