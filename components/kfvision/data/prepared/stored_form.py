"""The form in which shards hold an image, or a video's frames.

A video is stored as a table, and then each frame as an image file of its own, so that any clip is cheap to read.
"""

import io
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from kfvision.data.duplicates.fingerprints import fingerprint
from kfvision.data.prepared.shards import Geometry
from kfvision.identity import PIXELS_REVISION, content_id
from kfvision.media.images import Pixels, UnreadableImage, read_image
from kfvision.media.videos import Frame, Timeline, read_frames
from kfvision.recipe.schema import Interpolation

_JPEG_QUALITY = 90
_LOSSLESS_UP_TO_PIXELS = 96 * 96  # JPEG's blocks would be large features of a smaller image

ReadPart = Callable[[int, int, Callable[[bytearray], bool]], bytearray]  # from an offset, a length and their check
_MAX_STORED_BYTES = 2**30
_ROW = struct.Struct("<III")  # a frame's offset after the table, its length and its CRC
_CHECK = struct.Struct("<I")  # the table's own CRC, which comes first
_THUMBNAIL = 16


@dataclass(frozen=True)
class StoredForm:
    short_side: int
    long_side: int
    interpolation: Interpolation
    encoding: Literal["compressed", "raw"]
    decoder: Literal["dali", "pillow", "draft", "pyav"]  # their pixels differ a little
    frame_rate: float = 0  # these two are a video's `Timeline`
    frame_step: int = 0

    @property
    def id(self) -> str:
        return content_id(PIXELS_REVISION, {name: value for name, value in asdict(self).items() if value})

    @property
    def is_video(self) -> bool:
        return bool(self.frame_rate)

    def frames_of(self, video: bytes) -> Iterator[Frame]:
        return read_frames(video, Timeline(self.frame_rate, self.frame_step), self.size_for)

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """Shrunk to fit both limits, and never enlarged."""
        scale = min(1, self.short_side / min(height, width), self.long_side / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def encode(self, pixels: Pixels) -> tuple[str, bytes]:
        """A file suffix and the file's content. Raw pixels are a PPM file: a short header, then the array."""
        height, width, _ = pixels.shape
        if self.encoding == "raw":
            return "ppm", b"P6\n%d %d\n255\n" % (width, height) + pixels.tobytes()
        file = io.BytesIO()
        if height * width <= _LOSSLESS_UP_TO_PIXELS and not self.is_video:
            Image.fromarray(pixels).save(file, "PNG", compress_level=1)
            return "png", file.getvalue()
        if self.decoder == "draft":
            from simplejpeg import encode_jpeg  # a served model has this module, but not that library

            return "jpg", encode_jpeg(np.ascontiguousarray(pixels), _JPEG_QUALITY, colorsubsampling="420")
        Image.fromarray(pixels).save(file, "JPEG", quality=_JPEG_QUALITY)
        return "jpg", file.getvalue()


class StoredClip(NamedTuple):
    content: bytes
    geometry: Geometry
    fingerprint: bytes | None


def raw_pixels(file: bytearray, size: tuple[int, int]) -> Pixels:
    """The array in a raw file, without a copy."""
    return np.frombuffer(file, np.uint8)[-size[0] * size[1] * 3 :].reshape(*size, 3)


def store_video(content: bytes, form: StoredForm) -> StoredClip:
    rows, files, size, last = list[bytes](), list[bytes](), 0, None
    for frame in form.frames_of(content):
        if frame is not last:  # one that is held for several ticks is stored once
            _, file = form.encode(frame.pixels)
            files.append(file)
            row = _ROW.pack(size, len(file), zlib.crc32(file))
            size, last = size + len(file), frame
        if size > _MAX_STORED_BYTES:
            raise UnreadableImage("its frames would take more than the limit of 1 GiB; cut it into clips")
        rows.append(row)
    table = b"".join(rows)
    geometry = Geometry(frame.pixels.shape[0], frame.pixels.shape[1], *frame.source_size, frames=len(rows))
    return StoredClip(b"".join([_CHECK.pack(zlib.crc32(table)), table, *files]), geometry, _fingerprint(files))


def read_stored_frames(read: ReadPart, count: int, numbers: Sequence[int]) -> list[bytearray]:
    """In two reads: the table of all `count` frames, and the stretch that holds those wanted."""
    head = _CHECK.size + count * _ROW.size
    table = read(0, head, lambda part: _CHECK.unpack_from(part)[0] == zlib.crc32(part[_CHECK.size :]))
    rows = [_ROW.unpack_from(table, _CHECK.size + number * _ROW.size) for number in numbers]
    start = min(offset for offset, _, _ in rows)
    end = max(offset + length for offset, length, _ in rows)

    def are_sound(stretch: bytearray) -> bool:
        view = memoryview(stretch)
        return all(zlib.crc32(view[offset - start :][:length]) == crc for offset, length, crc in rows)

    stretch = read(head + start, end - start, are_sound)
    return [stretch[offset - start : offset - start + length] for offset, length, _ in rows]


def _fingerprint(files: Sequence[bytes]) -> bytes | None:
    """Of what changes between four frames, since the clips of one fixed camera all look alike."""
    chosen = (Image.fromarray(read_image(files[len(files) * eighth // 8])) for eighth in (1, 3, 5, 7))
    small = np.array([image.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR) for image in chosen])
    return fingerprint(np.concatenate((small - small.mean(0) + 128).clip(0, 255).astype(np.uint8), 1))
