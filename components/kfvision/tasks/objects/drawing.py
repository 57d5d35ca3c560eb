"""Boxes and skeletons on an image. Labels are thin and white; predictions have their class's colour."""

import colorsys
import zlib
from collections.abc import Iterable, Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

Colour = str | tuple[int, ...]

LABEL_COLOUR = "white"
_MOST_ASPECT = 4


def colour_of(name: str) -> Colour:
    return tuple(
        round(255 * part)
        for part in colorsys.hsv_to_rgb(zlib.crc32(name.encode(errors="replace")) * 0.618034 % 1, 0.9, 1)
    )


class Canvas:
    """Its marks grow with the image, so that they still show in a thumbnail."""

    def __init__(self, image: Image.Image) -> None:
        side = min(max(image.size), _MOST_ASPECT * min(image.size))  # else a caption would dwarf a thin strip
        self._draw, self._unit = ImageDraw.Draw(image), max(1, round(side / 400))
        self._font = ImageFont.load_default(max(9, round(side / 40)))

    def box(self, corners: Sequence[float], colour: Colour, caption: str = "") -> None:
        self._draw.rectangle(tuple(corners), outline=colour, width=self._width(colour))
        if caption:
            self._draw.rectangle(self._draw.textbbox((corners[0], corners[1]), caption, self._font), fill=colour)
            self._draw.text((corners[0], corners[1]), caption, "black", self._font)

    def skeleton(
        self, joints: Mapping[str, Sequence[float]], limbs: Iterable[Sequence[str]], colour: Colour | None
    ) -> None:
        """With no colour, each joint has its own."""
        for first, second in limbs:
            if first in joints and second in joints:
                ends = [*joints[first][:2], *joints[second][:2]]
                self._draw.line(ends, colour or colour_of(second), self._width(colour))
        for name, (x, y, *_) in joints.items():
            self._draw.circle((x, y), self._width(colour), colour or colour_of(name))

    def _width(self, colour: Colour | None) -> int:
        return self._unit if colour == LABEL_COLOUR else self._unit + max(1, self._unit // 2)
