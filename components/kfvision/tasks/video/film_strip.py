"""A video as one picture."""

from dataclasses import replace

from PIL import Image, ImageDraw, ImageFont

from kfvision.datasets.pixels import StoredForm
from kfvision.images import Pixels

_COLUMNS, _ROWS, _SIDE, _GAP = 4, 2, 256, 4


def film_strip(content: bytes, form: StoredForm, caption: str) -> Image.Image:
    """Eight frames from its start to its end, in two rows."""
    frames, every = list[Pixels](), 1
    for number, frame in enumerate(replace(form, short_side=_SIDE, long_side=_SIDE).frames_of(content)):
        if not number % every:
            frames.append(frame.pixels)
        if len(frames) > 128:
            frames, every = frames[::2], 2 * every
    height, width = (side + _GAP for side in frames[0].shape[:2])
    strip = Image.new("RGB", (_COLUMNS * width + _GAP, _ROWS * height + _GAP + 24), "dimgray")
    for place in range(_COLUMNS * _ROWS):
        pixels = frames[round(place * (len(frames) - 1) / (_COLUMNS * _ROWS - 1))]
        strip.paste(Image.fromarray(pixels), (_GAP + place % _COLUMNS * width, _GAP + place // _COLUMNS * height))
    ImageDraw.Draw(strip).text((_GAP, strip.height - 24), caption, "white", ImageFont.load_default(18))
    return strip
