"""A video in a shard: a table, then each frame as an image file of its own, so that any clip is cheap to read."""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from kfvision.datasets.fingerprints import fingerprint
from kfvision.datasets.pixels import StoredForm
from kfvision.datasets.shards import Geometry
from kfvision.images import UnreadableImage, read_image

ReadPart = Callable[[int, int, Callable[[bytearray], bool]], bytearray]  # from an offset, a length and their check
MAX_STORED_BYTES = 2**30
_ROW = struct.Struct("<III")  # a frame's offset after the table, its length and its CRC
_CHECK = struct.Struct("<I")  # the table's own CRC, which comes first
_THUMBNAIL = 16


class StoredClip(NamedTuple):
    content: bytes
    geometry: Geometry
    fingerprint: bytes | None


def store_video(content: bytes, form: StoredForm) -> StoredClip:
    rows, files, size, last = list[bytes](), list[bytes](), 0, None
    for frame in form.frames_of(content):
        if frame is not last:  # one that is held for several ticks is stored once
            files.append(file := form.encode(frame.pixels)[1])
            row, size, last = _ROW.pack(size, len(file), zlib.crc32(file)), size + len(file), frame
        if size > MAX_STORED_BYTES:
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
    start, files = min(rows)[0], list[bytearray]()

    def cut(stretch: bytearray) -> bool:
        files[:] = [stretch[offset - start : offset - start + length] for offset, length, _ in rows]
        return all(zlib.crc32(file) == row[2] for file, row in zip(files, rows, strict=True))

    read(head + start, sum(max(rows)[:2]) - start, cut)
    return files


def _fingerprint(files: Sequence[bytes]) -> bytes | None:
    """Of what changes between four frames, since the clips of one fixed camera all look alike."""
    chosen = (Image.fromarray(read_image(files[len(files) * eighth // 8])) for eighth in (1, 3, 5, 7))
    small = np.array([image.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BILINEAR) for image in chosen])
    return fingerprint(np.concatenate((small - small.mean(0) + 128).clip(0, 255).astype(np.uint8), 1))
