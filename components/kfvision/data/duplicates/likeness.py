"""Whether two pictures are one picture, resized or saved again.

Both are shrunk to one coarse grid, which averages most of JPEG's noise away. What saving leaves there is slight and
spread out, or lies along edges that both pictures have. An object that came, went or moved leaves a peak. So every
single cell must be within a tolerance, which grows with the contrast around it and with the noise of the whole.
"""

import math
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kfvision.data.duplicates.pictures import FingerprintedPicture, Size
from kfvision.media.images import Pixels

Levels = NDArray[np.float32]

_TO_LUMA_AND_CHROMA = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
_SMALLEST_SIDE = 16  # below it, one pixel may be all that tells two classes apart
_SMALL_SIDE = 64  # up to it, a small object is only a few stored pixels wide
_CELL_STORED_PX, _CELL_SOURCE_PX = 2, 3  # the least that a cell is wide
_MOST_CELLS = 256 * 256
_MOST_SHIFT_PX = 0.5  # of the smaller source
_MOTION_WINDOW = 7  # cells
_MOST_FRAMES = 256
_TYPICAL_FRAME, _WORST_FRAME = 1.5, 2.5  # mismatches; a codec saves worse than JPEG, and some frames much worse


class Decoded(NamedTuple):
    pixels: Pixels
    source_size: Size  # of the file that they were shrunk from

    @classmethod
    def of(cls, picture: FingerprintedPicture, pixels: Pixels) -> "Decoded":
        return cls(pixels, picture.source_size or (pixels.shape[0], pixels.shape[1]))


class _Pair(NamedTuple):
    mine: Levels  # luma and two chromas, each (height, width)
    theirs: Levels
    cell_px: float  # in the smaller source


def picture_mismatch(first: Decoded, second: Decoded) -> float:
    """At most 1 for copies."""
    if _is_tiny(first, second):
        return _frame_mismatch(first, second)
    mismatch = _mismatch(_on_one_grid(first, second))
    # Resizing blurs edges, which can look like motion. Between files of one size, motion is the scene's.
    if mismatch <= 1 and first.source_size == second.source_size:
        is_small = min(*first.pixels.shape[:2], *second.pixels.shape[:2]) <= _SMALL_SIDE
        if _has_moved(_on_one_grid(first, second, 1 if is_small else _CELL_STORED_PX)):
            return math.inf
    return mismatch


def video_mismatch(first: FingerprintedPicture, second: FingerprintedPicture) -> float:
    """At most 1 for copies. Frame by frame, since what sets two clips of a fixed camera apart may be brief."""
    if not first.frames or not second.frames:
        return math.inf
    if first.frames.length > second.frames.length:
        return video_mismatch(second, first)
    short, long = first.frames, second.frames
    if short.form_id == long.form_id and long.length > short.length + 1:
        return math.inf
    numbers = range(0, short.length, math.ceil(short.length / _MOST_FRAMES))
    middle, found = len(numbers) // 2, []
    for number in (*numbers[middle:], *numbers[:middle]):  # clips often start alike
        mine, least = Decoded.of(first, short.read(number)), math.inf
        for other in _same_moment(number, short.length, long.length):
            least = min(least, _frame_mismatch(mine, Decoded.of(second, long.read(other))))
            if least <= 1:
                break
        if least > _WORST_FRAME:
            return math.inf
        found.append(least)
    return median(found) / _TYPICAL_FRAME


def _same_moment(number: int, length: int, longer: int) -> list[int]:
    """The frames of the longer video that may show it: that one has a frame more, or was stored with smaller steps."""
    if longer == length:
        return [number]
    ratio = longer / length
    return list(range(max(0, math.floor(number * ratio) - 1), min(longer, math.ceil((number + 1) * ratio) + 1)))


def _is_tiny(first: Decoded, second: Decoded) -> bool:
    return bool(min(*first.pixels.shape[:2], *second.pixels.shape[:2]) < _SMALLEST_SIDE)


def _frame_mismatch(first: Decoded, second: Decoded) -> float:
    if _is_tiny(first, second):
        return 0 if np.array_equal(first.pixels, second.pixels) else math.inf
    return _mismatch(_on_one_grid(first, second))


def _on_one_grid(first: Decoded, second: Decoded, cell_stored_px: int = _CELL_STORED_PX) -> _Pair:
    stored = np.minimum(first.pixels.shape[:2], second.pixels.shape[:2])
    source = np.minimum(first.source_size, second.source_size)
    cells = np.minimum(stored / cell_stored_px, source / _CELL_SOURCE_PX)
    grid = np.ceil(cells * min(1, math.sqrt(_MOST_CELLS / cells.prod()))).astype(int)
    mine, theirs = (_on_grid(one.pixels, stored.tolist(), grid.tolist()) for one in (first, second))
    return _Pair(mine, theirs, float((source / grid).min()))


def _mismatch(pair: _Pair) -> float:
    """The largest difference, as a multiple of its tolerance.

    The figures are levels of 255, fitted to copies of photos, drawings and text.
    """
    from scipy import ndimage  # slow to load, and an unchanged run needs none of it

    mine, theirs, cell_px = pair
    offsets = np.median(mine - theirs, (1, 2), keepdims=True)
    apart = abs(_aligned(mine - theirs - offsets, mine, _MOST_SHIFT_PX / cell_px))
    luma, chroma = apart[0], np.hypot(apart[1], apart[2])
    luma_noise, chroma_noise = _noise(luma), _noise(chroma)
    spans = [ndimage.morphological_gradient(planes, (1, 5, 5)) for planes in (mine, theirs)]  # around each cell
    contrast = np.minimum(spans[0].max(0), spans[1].max(0))
    colour_contrast = np.minimum(spans[0][1:].max(0), spans[1][1:].max(0))
    left = _CELL_SOURCE_PX / cell_px  # of the source's flaws, which wider cells average away
    jagged = 0.02 * max(0, luma_noise - 1) * contrast  # a crude resizing moves all edges a little
    span = max(np.ptp(mine, (1, 2)).max(), np.ptp(theirs, (1, 2)).max(), 0.1)  # dark or plain pictures differ little
    return float(
        max(
            (luma / (0.6 + 3.3 * luma_noise + (2.3 + 0.09 * contrast) * _rarity(contrast) * left + jagged)).max(),
            (
                chroma / (2.5 + 4 * chroma_noise + (18 + 0.05 * contrast) * _rarity(colour_contrast) * left**2 + jagged)
            ).max(),
            luma.max() / (0.25 * span),
            luma_noise / min(np.clip(min(luma.shape) / 3, 3, 10), 0.12 * span),  # in few cells, strokes pass for noise
            chroma_noise / min(4 + 20 * left, 0.3 * span),
            abs(offsets[0]).max() / min(2.5, 0.08 * span),
            abs(offsets[1:]).max() / min(5, 0.16 * span),
        )
    )


def _noise(apart: Levels) -> float:
    """What 95% of the cells stay within, unless most stay far below it: then it is the mark of several objects."""
    most, nearly_all = np.quantile(apart, [0.75, 0.95])
    return float(min(nearly_all, 0.5 + 3.5 * most))


def _has_moved(pair: _Pair) -> bool:
    """Whether a shift explains most of the difference in some place, as Lucas and Kanade estimate motion."""
    from scipy import ndimage

    difference = pair.mine - pair.theirs
    difference -= np.median(difference, (1, 2), keepdims=True)
    down, across = np.gradient((pair.mine + pair.theirs) / 2, axis=(1, 2))

    def nearby(first: Levels, second: Levels) -> Levels:
        return np.asarray(ndimage.uniform_filter((first * second).sum(0), _MOTION_WINDOW))

    xx, yy, xy = nearby(across, across) + 0.5, nearby(down, down) + 0.5, nearby(across, down)
    along_x, along_y, determinant = nearby(difference, across), nearby(difference, down), xx * yy - xy * xy
    shift_x, shift_y = (yy * along_x - xy * along_y) / determinant, (xx * along_y - xy * along_x) / determinant
    explained = shift_x * along_x + shift_y * along_y
    unexplained = nearby(difference, difference) - explained + 0.1
    return bool(((np.hypot(shift_x, shift_y) * pair.cell_px > _MOST_SHIFT_PX) & (explained > 3 * unexplained)).any())


def _on_grid(pixels: Pixels, stored: list[int], grid: list[int]) -> Levels:
    """(3, height, width). The larger picture first takes the smaller one's size, and with it about its blur."""
    (height, width), planes = stored, []
    inside = 1, 1, width - 1, height - 1  # each library shrinks the border in its own way
    for plane in Image.fromarray(pixels).split():
        levels = plane.convert("F").resize((width, height), Image.Resampling.BILINEAR).crop(inside)
        planes.append(np.asarray(levels.resize(grid[::-1], Image.Resampling.BILINEAR)))
    return np.tensordot(_TO_LUMA_AND_CHROMA, planes, 1)


def _aligned(difference: Levels, planes: Levels, most_cells: float) -> Levels:
    """Less what a slight shift of the whole explains, as a resizing by the nearest pixel makes.

    Only where much of the picture differs, since on a plain ground the whole is the one object.
    """
    if np.quantile(abs(difference[0]), 0.8) < 2:
        return difference
    slopes = np.array(np.gradient(planes, axis=(1, 2)))
    shift = np.linalg.lstsq(slopes[:, 0].reshape(2, -1).T, difference[0].ravel())[0]
    return difference - np.tensordot(shift.clip(-most_cells, most_cells), slopes, 1).astype(np.float32)


def _rarity(contrast: Levels) -> Levels:
    """From 0 to 1. The flaws of common edges show in the noise of the whole, and need no tolerance of their own."""
    return np.asarray(1 - np.median(contrast) / (contrast + 10)).clip(0)
