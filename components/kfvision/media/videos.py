"""One way to read a video file, for preparation, evaluation and serving alike.

A video is read by its timestamps, at a fixed rate. A zip of images stands for a folder of frames.
"""

import errno
import io
import posixpath
import re
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile, pairwise
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from kfvision.media.images import (
    IMAGE_SUFFIXES,
    MAX_PIXELS,
    MAX_SIDE,
    Pixels,
    UnreadableImage,
    check_file_size,
    pixels_in,
    read_image,
    room_for,
    turn_upright,
)

_FRAME = re.compile(rf"(?!\.).*\d.*\.({IMAGE_SUFFIXES})", re.IGNORECASE)

Size = tuple[int, int]

# Those from MPEG on cannot be read, but count as videos so that they are reported rather than passed over.
VIDEO_SUFFIXES = "mp4|m4v|mov|3gp|avi|mkv|webm|mpe?g|wmv|flv|m2?ts|ogv"
MAX_SECONDS = 1800
MAX_DECODING_CPU_S = 900
# A closed list: FFmpeg's playlists would open other files and addresses.
_OPTIONS = {"format_whitelist": "mov,avi,matroska", "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
_OPENING = threading.Lock()  # FFmpeg decodes frames to learn their size, before there is room for them
_FRAMES_HELD = 3  # the frames that a decoder refers to take about the memory of so many images
_MAY_GROW_TO = 4096 * 4096  # pixels, where later frames are larger than the first
_PADDING = 128  # a decoder's, on each side's length
_MOST_EARLY_S = 1 / 60  # timestamps are rounded, and 29.97 frames a second drift against 30
_SLACK_S = 0.2
_TOO_LONG = f"it is longer than the limit of {MAX_SECONDS // 60} minutes; cut it into clips"
_TRUNCATED = "damaged video: it is truncated"
_ZIP, _MATROSKA = b"PK\x03\x04", b"\x1aE\xdf\xa3"
_ORIENTATIONS = {  # EXIF's, by the signs of a display matrix
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Timeline(NamedTuple):
    rate: float  # frames in a second, whatever the file's own rate is
    step: int  # of those, every so many are read


class Frame(NamedTuple):
    pixels: Pixels  # upright and shrunk
    source_size: Size


def starts_like_video(head: bytes) -> bool:
    is_still = head[8:12] in (b"avif", b"heic", b"heix", b"mif1", b"M4A ")
    is_mov = head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide") and not is_still
    return is_mov or head[8:12] == b"AVI " or head.startswith(_MATROSKA)


def read_frames(content: bytes, timeline: Timeline, size_for: Callable[[int, int], Size]) -> Iterator[Frame]:
    """At least one. A frame that is shown at several ticks comes again as the same object.

    The iterator holds a share of `room_for` until it ends, so a thread reads one video at a time.
    """
    if not content:
        raise UnreadableImage("the file is empty")
    check_file_size(len(content))
    deadline = time.thread_time() + MAX_DECODING_CPU_S

    def check_time() -> None:
        if time.thread_time() > deadline:
            raise UnreadableImage(
                f"decoding it takes longer than the limit of {MAX_DECODING_CPU_S} s; cut or shrink it"
            )

    return (_from_zip if content.startswith(_ZIP) else _from_container)(content, timeline, size_for, check_time)


def is_frame(key: str) -> bool:
    """Whether a file in a folder or a zip can be one of a video's frames."""
    return _FRAME.fullmatch(posixpath.basename(key)) is not None


def in_frame_order(names: Iterable[str]) -> list[str]:
    """9.jpg comes before 10.jpg, and 0.25.jpg before 0.5.jpg. They must be one series."""
    ordered = sorted(names, key=lambda name: (_numbers(name), name))
    series = {_series(name): name for name in reversed(ordered)}
    if len(series) > 1:
        first, second = sorted(series.values())[:2]
        raise UnreadableImage(f"its frames are not one series ({first}, {second}); keep one in a folder")
    return ordered


def _from_container(
    content: bytes, timeline: Timeline, size_for: Callable[[int, int], Size], check_time: Callable[[], None]
) -> Iterator[Frame]:
    import av

    try:
        with _OPENING:
            container: Any = av.open(io.BytesIO(content), options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        is_known = starts_like_video(content[:16])
        reason = (
            "damaged video: its index is missing or broken" if is_known else "not an MP4, MOV, AVI, MKV or WebM file"
        )
        raise UnreadableImage(reason) from None
    with container:
        if _stated_bytes(content[:128]) > len(content):
            raise UnreadableImage(_TRUNCATED)
        covers = av.stream.Disposition.attached_pic
        tracks = [one for one in (container.streams.best("video"), *container.streams.video) if one]
        stream = next((one for one in tracks if not one.disposition & covers), None)
        if stream is None:
            raise UnreadableImage("the file holds no video")
        if stream.codec_context is None:
            raise UnreadableImage("its codec cannot be read; save it as H.264")
        width, height = stream.codec_context.width, stream.codec_context.height
        if width * height > MAX_PIXELS:
            raise UnreadableImage(f"its frames have more than the limit of {MAX_PIXELS:,} pixels")
        if max(width, height) > MAX_SIDE:
            raise UnreadableImage(f"a side of its frames is longer than the limit of {MAX_SIDE:,} pixels")
        if _stated_seconds(container, stream) > MAX_SECONDS:
            raise UnreadableImage(_TOO_LONG)
        stream.thread_count = 1  # files are decoded side by side
        stream.codec_context.options["max_pixels"] = str(max(_MAY_GROW_TO, (width + _PADDING) * (height + _PADDING)))
        with room_for(_FRAMES_HELD * width * height):
            yield from _shrunk_frames(_timed(container, stream, check_time), stream, timeline, size_for)


def _shrunk_frames(
    timed: Iterator[tuple[float, Any]], stream: Any, timeline: Timeline, size_for: Callable[[int, int], Size]
) -> Iterator[Frame]:
    import av

    shrink: _Shrinker | None = None
    last_decoded = None
    try:
        for decoded in _at_ticks(timed, timeline.step / timeline.rate):
            shrink = shrink or _Shrinker(decoded, stream.sample_aspect_ratio or 1, size_for)
            if decoded is not last_decoded:
                last_decoded, frame = decoded, shrink(decoded)
            yield frame
    except av.FFmpegError as error:
        if error.errno == errno.EOPNOTSUPP:
            raise UnreadableImage("its colour space cannot be converted; save it as BT.709") from None
        raise UnreadableImage(f"damaged video: {error.strerror}") from None
    if shrink is None:
        raise UnreadableImage("the file holds no frame that can be decoded")


def _stated_bytes(head: bytes) -> int:
    """FFmpeg takes the end of a half-copied AVI or Matroska file for the video's. A recorder may state no size."""
    if head.startswith(b"RIFF"):
        return int.from_bytes(head[4:8], "little") % (2**32 - 1)
    size = head.partition(b"\x18\x53\x80\x67")[2] if head.startswith(_MATROSKA) else b""
    length = 9 - size[0].bit_length() if size else 0
    unknown = (1 << 7 * length) - 1
    return (int.from_bytes(size[:length]) & unknown) % (unknown or 1)


def _stated_seconds(container: Any, stream: Any) -> float:
    """Of the video track alone, since the sound may be longer. 0 if the file has none that can be believed."""
    if container.format.name.startswith("mov"):
        return float((stream.duration or 0) * stream.time_base)
    if container.format.name == "avi":
        return 0
    whole = (container.duration or 0) / 1e6
    own = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
    if own:
        whole = min(whole, 3600 * int(own[1]) + 60 * int(own[2]) + float(own[3]))
    return whole - float((stream.start_time or 0) * stream.time_base) if own or len(container.streams) == 1 else 0


def _timed(container: Any, stream: Any, check_time: Callable[[], None]) -> Iterator[tuple[float, Any]]:
    """The frames that really decode, with seconds that rise from 0; then the end, with no frame."""
    usual, start, last, lasts = 1 / float(stream.guessed_rate or 30), None, 0.0, 0.0
    is_avi = container.format.name == "avi"  # it has no times of display: FFmpeg guesses them in the order of decoding
    packets = container.demux(stream)
    if stream.codec_context.name not in ("h264", "hevc"):  # the others make grey frames of a cut between key frames
        packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
    for packet in packets:
        check_time()
        if packet.is_corrupt:
            raise UnreadableImage(_TRUNCATED)
        for frame in packet.decode():
            stamp = frame.dts if is_avi else frame.pts
            stated = float((stamp or 0) * stream.time_base)
            if start is None:
                start = stated
            else:
                last = stated - start if stated - start > last else last + usual
            if frame.is_corrupt:
                raise UnreadableImage(f"damaged video: its frame at {last:.2f} s cannot be decoded whole")
            lasts = float((frame.duration or 0) * stream.time_base) or usual
            yield last, frame
    lost = (start or 0) - float((stream.start_time or 0) * stream.time_base)
    if start is not None and lost + last + lasts < 0.9 * _stated_seconds(container, stream) - _SLACK_S:
        raise UnreadableImage(f"{_TRUNCATED} at {last:.1f} s")
    yield last + lasts, None


def _at_ticks(timed: Iterator[tuple[float, Any]], period: float) -> Iterator[Any]:
    """What a player shows at each tick."""
    tick = 0
    for (since, shown), (until, _) in pairwise(timed):
        if until > MAX_SECONDS + 1:
            raise UnreadableImage(_TOO_LONG)
        while not tick or tick * period < until - min((until - since) / 2, _MOST_EARLY_S) - 1e-6:
            yield shown
            tick += 1


class _Shrinker:
    """The first frame sets the size and the rotation for all."""

    def __init__(self, first: Any, pixel_aspect: Any, size_for: Callable[[int, int], Size]) -> None:
        from av.video.reformatter import VideoReformatter

        self._orientation, self._reformatter = 1, VideoReformatter()
        matrix = first.side_data.get("DISPLAYMATRIX")
        if matrix is not None:
            turn = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
            self._orientation = _ORIENTATIONS.get(tuple(np.sign(turn) * (abs(turn) > abs(turn).max() / 2)), 1)
        shown = first.height, max(1, round(first.width * pixel_aspect))
        self._source_size, self._size = shown[::-1] if self._orientation >= 5 else shown, size_for(*shown)

    def __call__(self, frame: Any) -> Frame:
        height, width = self._size
        rgb = self._reformatter.reformat(frame, width, height, "rgb24", interpolation="BICUBIC", threads=1)
        return Frame(turn_upright(np.array(rgb.to_ndarray()), self._orientation), self._source_size)


def _from_zip(
    content: bytes, timeline: Timeline, size_for: Callable[[int, int], Size], check_time: Callable[[], None]
) -> Iterator[Frame]:
    try:
        archive, source_size = zipfile.ZipFile(io.BytesIO(content)), None
        names = in_frame_order(filter(is_frame, archive.namelist()))
        if not names or len(names) / timeline.rate > MAX_SECONDS:
            raise UnreadableImage(_TOO_LONG if names else "the zip holds no frames")
        for number in range(0, len(names), timeline.step):
            check_time()
            file = _unzipped(archive, archive.getinfo(names[number]))
            try:
                with room_for(pixels_in(file)):
                    frame = _shrunk_image(file, size_for)
            except UnreadableImage as error:
                raise UnreadableImage(f"frame {number + 1} of {len(names)}: {error}") from None
            source_size = source_size or frame.source_size
            if frame.source_size != source_size:
                raise UnreadableImage(f"frame {number + 1} has another size than the first")
            yield frame
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError) as error:
        raise UnreadableImage(f"not a whole zip of frames ({error})") from None


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """No more than the size that it states. Python can stop there only for deflate."""
    check_file_size(member.file_size)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnreadableImage("its frames are not compressed with deflate; zip them the usual way")
    with archive.open(member) as file:
        return file.read(member.file_size)


def _shrunk_image(content: bytes, size_for: Callable[[int, int], Size]) -> Frame:
    image = Image.fromarray(read_image(content))
    size = image.height, image.width
    return Frame(np.array(image.resize(size_for(*size)[::-1], Image.Resampling.BICUBIC)), size)


def _numbers(name: str) -> list[float]:
    stem = posixpath.splitext(posixpath.basename(name))[0]
    return [float(stem)] if re.fullmatch(r"\d+\.\d+", stem) else list(map(int, re.findall(r"\d{1,30}", stem)))


def _series(name: str) -> tuple[str, str]:
    """The folder, and the name without its numbers. In cam1_0007.jpg, the first is part of a word, and stays."""
    folder, file = posixpath.split(name.lower())
    word = re.match(r"[a-z]+\d{1,2}(?=_\d)|", file)
    kept = word.end() if word else 0
    return folder, file[:kept] + re.sub(r"\d+([-.]\d+)*", "0", file[kept:])
