"""The form in which shards hold an image, or a video's frames."""

import io
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np
from PIL import Image

from kfvision.identity import PIXELS_REVISION, content_id
from kfvision.images import Pixels
from kfvision.recipe.schema import Interpolation
from kfvision.videos import Frame, Timeline, read_frames

_JPEG_QUALITY = 90
_LOSSLESS_UP_TO_PIXELS = 96 * 96  # JPEG's blocks would be large features of a smaller image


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


def raw_pixels(file: bytearray, size: tuple[int, int]) -> Pixels:
    """The array in a raw file, without a copy."""
    return np.frombuffer(file, np.uint8)[-size[0] * size[1] * 3 :].reshape(*size, 3)
