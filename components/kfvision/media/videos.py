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
from itertools import chain, dropwhile, pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from kfvision.media import containers
from kfvision.media.images import (
    IMAGE_SUFFIXES,
    MAX_PIXELS,
    MAX_SIDE,
    SNIFF_BYTES,
    Pixels,
    UnreadableImage,
    check_file_size,
    pixels_in,
    read_image,
    room_for,
    starts_like_image,
    turn_upright,
)

_FRAME = re.compile(rf"(?!\.).*\d.*\.({IMAGE_SUFFIXES})", re.IGNORECASE)

Size = tuple[int, int]

MAX_SECONDS = 1800
MAX_DECODING_CPU_S = 900
_OPENING = threading.Lock()  # FFmpeg decodes frames to learn their size, before there is room for them
_FRAMES_HELD = 3  # the frames that a decoder refers to take about the memory of so many images
_MAY_GROW_TO = 4096 * 4096  # pixels, where later frames are larger than the first
_PADDING = 128  # a decoder's, on each side's length
_MOST_EARLY_S = 1 / 60  # timestamps are rounded, and 29.97 frames a second drift against 30
_SLACK_S = 0.2
_LONGEST_PAUSE_S = 10  # in a broadcast stream, a longer one is a jump of its clock. FFmpeg's own rule
_TOO_LONG = f"it is longer than the limit of {MAX_SECONDS // 60} minutes; cut it into clips"
_TRUNCATED = "damaged video: it is truncated"
_STILL = "it is a still image, not a video"
_ZIP = b"PK\x03\x04"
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

    options = {
        "format_whitelist": containers.readable(),
        "protocol_whitelist": "none",  # whatever the content names, FFmpeg can open no file and no address
        "max_pixels": str(MAX_PIXELS),
    }
    try:
        with _OPENING:
            container: Any = av.open(io.BytesIO(content), options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise UnreadableImage(_why_it_does_not_open(content[:SNIFF_BYTES])) from None
    with container:
        if containers.is_cut_short(container.format.name, content):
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
        if containers.stated_seconds(container, stream) > MAX_SECONDS:
            raise UnreadableImage(_TOO_LONG)
        stream.thread_count = 1  # files are decoded side by side
        stream.codec_context.options["max_pixels"] = str(max(_MAY_GROW_TO, (width + _PADDING) * (height + _PADDING)))
        with room_for(_FRAMES_HELD * width * height):
            decoded = _decoded(container, stream, containers.fewest_frames(container.format.name, content), check_time)
            yield from _shrunk_frames(_timed(decoded, container, stream), stream, timeline, size_for)


def _why_it_does_not_open(head: bytes) -> str:
    if head[8:12] == b"WEBP":
        return "it is a WebP image, which FFmpeg cannot read as a video; save an animated one as GIF or MP4"
    if starts_like_image(head):
        return _STILL
    if containers.starts_like_video(head):
        return "damaged video: its index is missing or broken"
    return "not a video file"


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


def _decoded(container: Any, stream: Any, fewest: int, check_time: Callable[[], None]) -> Iterator[Any]:
    """The frames that really decode, in the order of display."""
    name, count = container.format.name, 0
    # PyAV ends with packets from no place in the file, and may fail among them if a stream has begun late.
    packets: Iterator[Any] = takewhile(lambda packet: packet.size or packet.pos is not None, container.demux(stream))
    packets = (packet for packet in packets if packet.size)  # Theora repeats a frame with an empty one
    # A cut between key frames gives errors or grey frames, unless H.264 or HEVC has its parameters in a header.
    starts_anywhere = stream.codec_context.name in ("h264", "hevc") and name not in containers.WITHOUT_HEADER
    if not starts_anywhere and name != "swf":  # which marks no key frames
        packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
    for packet in chain(packets, [None]):
        check_time()
        # A transport stream has such a packet wherever two recordings were joined.
        if packet is not None and packet.is_corrupt and name != "mpegts":
            raise UnreadableImage(_TRUNCATED)
        for frame in stream.decode(packet):
            count += 1
            yield frame
    if 0 < count < fewest:
        raise UnreadableImage(_STILL)


def _timed(frames: Iterator[Any], container: Any, stream: Any) -> Iterator[tuple[float, Any]]:
    """Each frame with seconds that rise from 0; then the end, with no frame."""
    usual, last, lasts = 1 / float(stream.guessed_rate or 30), 0.0, 0.0
    start: float | None = None  # the file's time at our 0
    may_jump = container.format.name in containers.WITH_JUMPING_CLOCK
    is_rough = container.format.name in containers.WITH_ROUGH_TIMES
    for frame in frames:
        stated, duration = containers.stated_times(container, stream, frame)
        step = max(lasts, usual) if is_rough else usual
        now = last + step if lasts else 0.0  # unless it has a time that can be believed
        if stated is not None:
            if start is None or (may_jump and stated - start > now + _LONGEST_PAUSE_S):
                start = stated - now
            elif stated - start > (now + _SLACK_S if is_rough else last):
                now = stated - start
        if frame.is_corrupt:
            raise UnreadableImage(f"damaged video: its frame at {now:.2f} s cannot be decoded whole")
        last, lasts = now, duration or usual
        yield now, frame
    if not lasts:
        return
    lost = (start or 0) - float((stream.start_time or 0) * stream.time_base)
    if lost + last + lasts < 0.9 * containers.stated_seconds(container, stream) - _SLACK_S:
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
