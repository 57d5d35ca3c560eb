"""One way to read an image or a video, for preparation, evaluation and serving alike."""

import re
from collections.abc import Callable

from kfvision.media.images import IMAGE_SUFFIXES, starts_like_image
from kfvision.media.videos import VIDEO_SUFFIXES, starts_like_video


class Medium:
    """One of the two kinds of file that a sample can be, and how it is told from other files."""

    def __init__(self, noun: str, suffixes: str, starts_like: Callable[[bytes], bool]) -> None:
        self.noun, self.plural, self.starts_like = noun, f"{noun}s", starts_like
        self._suffix, self._in_line = (re.compile(rf"\.({suffixes}){end}", re.I) for end in ("$", r'"?(?=\s|$)'))

    def has_suffix(self, name: str) -> bool:
        return self._suffix.search(name) is not None

    def end_of_name(self, line: str) -> int | None:
        found = self._in_line.search(line)
        return found.end() if found else None


IMAGES = Medium("image", IMAGE_SUFFIXES, starts_like_image)


VIDEOS = Medium("video", VIDEO_SUFFIXES, starts_like_video)
