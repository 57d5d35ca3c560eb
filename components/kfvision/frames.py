"""Which images of a folder or a zip are a video's frames, and in which order."""

import posixpath
import re
from collections.abc import Iterable

from kfvision.images import IMAGE_SUFFIXES, UnreadableImage

_FRAME = re.compile(rf"(?!\.).*\d.*\.({IMAGE_SUFFIXES})", re.IGNORECASE)


def is_frame(key: str) -> bool:
    return _FRAME.fullmatch(posixpath.basename(key)) is not None


def in_frame_order(names: Iterable[str]) -> list[str]:
    """9.jpg comes before 10.jpg, and 0.25.jpg before 0.5.jpg. They must be one series."""
    ordered = sorted(names, key=lambda name: (_numbers(name), name))
    series = {_series(name): name for name in reversed(ordered)}
    if len(series) > 1:
        first, second = sorted(series.values())[:2]
        raise UnreadableImage(f"its frames are not one series ({first}, {second}); keep one in a folder")
    return ordered


def _numbers(name: str) -> list[float]:
    stem = posixpath.splitext(posixpath.basename(name))[0]
    return [float(stem)] if re.fullmatch(r"\d+\.\d+", stem) else list(map(int, re.findall(r"\d{1,30}", stem)))


def _series(name: str) -> tuple[str, str]:
    """The folder, and the name without its numbers. In cam1_0007.jpg, the first is part of a word, and stays."""
    folder, file = posixpath.split(name.lower())
    word = re.match(r"[a-z]+\d{1,2}(?=_\d)|", file)
    kept = word.end() if word else 0
    return folder, file[:kept] + re.sub(r"\d+([-.]\d+)*", "0", file[kept:])
