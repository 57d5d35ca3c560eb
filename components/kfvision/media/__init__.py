"""One way to read an image or a video, for preparation, evaluation and serving alike."""

import re
from collections.abc import Callable

from kfvision.media.containers import SHARED_SUFFIXES, VIDEO_SUFFIXES, starts_like_video
from kfvision.media.images import IMAGE_SUFFIXES, starts_like_image


class Medium:
    """One of the two kinds of file that a sample can be, and how it is told from other files."""

    def __init__(self, noun: str, suffixes: str, starts_like: Callable[[bytes], bool], shared: str = "") -> None:
        """Other kinds of file have the `shared` suffixes too."""
        self.noun, self.plural, self.starts_like = noun, f"{noun}s", starts_like
        every = "|".join(filter(None, (suffixes, shared)))
        self._suffix, self._in_line = (re.compile(rf"\.({every}){end}", re.I) for end in ("$", r'"?(?=\s|$)'))
        self._own_suffix = re.compile(rf"\.({suffixes})$", re.I)

    def has_suffix(self, name: str) -> bool:
        return self._suffix.search(name) is not None

    def is_told_by_name(self, name: str) -> bool:
        return self._own_suffix.search(name) is not None

    def end_of_name(self, line: str) -> int | None:
        found = self._in_line.search(line)
        return found.end() if found else None


IMAGES = Medium("image", IMAGE_SUFFIXES, starts_like_image)


VIDEOS = Medium("video", VIDEO_SUFFIXES, starts_like_video, SHARED_SUFFIXES)
