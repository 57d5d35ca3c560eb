"""Which GIFs among a video dataset's files are its videos. Others are previews of them, or still frames."""

import io
import posixpath
import re
from collections.abc import Callable, Sequence

from PIL import GifImagePlugin

from kfvision.storage import Entry

ReadRange = Callable[[str, int, int], bytearray]

_TRIED = 3
_TO_THE_SECOND_FRAME = 4 * 2**20


def is_gif(key: str) -> bool:
    return key[-4:].lower() == ".gif"


def video_gifs(gifs: Sequence[Entry], videos: Sequence[str], read_range: ReadRange) -> list[Entry]:
    """All of them, where they far outnumber the other `videos`. Else those that are numbered like the videos in
    their folder, as 3.gif is beside 1.mp4 and 2.mp4, unless any has a video's own name."""
    if gifs and len(gifs) <= 2 * len(videos):
        stems = {*videos, *map(_stem, videos)}
        series = set(map(_series, videos))
        are_previews = any(_stem(gif.key) in stems for gif in gifs)
        gifs = [] if are_previews else [gif for gif in gifs if _series(gif.key) in series]
    return list(gifs) if are_animated(gifs, read_range) else []


def are_animated(gifs: Sequence[Entry], read_range: ReadRange) -> bool:
    """By a few of them, since no header says so. Prepare quarantines a still one among animated ones."""
    tried = {gifs[len(gifs) * at // _TRIED] for at in range(_TRIED)} if gifs else set()
    return 2 * sum(_is_animated(gif, read_range) for gif in tried) > len(tried)


def _is_animated(gif: Entry, read_range: ReadRange) -> bool:
    try:
        start = read_range(gif.key, 0, min(gif.size, _TO_THE_SECOND_FRAME))
        return bool(GifImagePlugin.GifImageFile(io.BytesIO(start)).is_animated)
    except Exception:  # Pillow has no one class for a damaged file
        return False


def _stem(key: str) -> str:
    return posixpath.splitext(key)[0]


def _series(key: str) -> tuple[str, str]:
    folder, name = posixpath.split(_stem(key))
    return folder, re.sub(r"\d+", "0", name)
