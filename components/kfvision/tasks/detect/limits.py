"""Whether a detector can find the labelled objects at all: they may be too many for it, or too small."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Label
from kfvision.errors import InputError
from kfvision.models.hub_checkpoint import is_hub_detector
from kfvision.tasks.detect.boxes import areas_of, corners_of, fitted, trained_objects
from kfvision.tasks.detect.keys import DetectData, DetectRecipe, queries_of
from kfvision.tasks.detect.tiles import MOST_TILES

_CELL = 8  # pixels of the input; each of Salience-DETR's queries starts from a cell of its own
_SPARE = 1.2  # for false guesses, and for tomorrow's images
_SIZE_STEP, _LARGEST_SIDE = 32, 8192

_TOO_SMALL, _LARGE_ENOUGH = 16, 40  # pixels of the input, for the side of a square with a box's area
_MANY = 0.25


class _Picture(NamedTuple):
    """An image, or the fullest of its tiles."""

    objects: int
    size: tuple[int, int]
    path: str

    def has_cells_for_all(self, data: DetectData) -> bool:
        height, width = fitted(self.size, data.size, data.long_side)
        return self.objects <= math.ceil(height / _CELL) * math.ceil(width / _CELL)


def check_objects_fit(recipe: DetectRecipe, samples: Iterable[tuple[str, Sample]]) -> None:
    """Refuses an image with more objects than the model can give. One message names every key that is too low."""
    model, data = recipe.model, recipe.data
    limits = dict([queries_of(model), ("model.detections", model.detections)])

    def lacks_cells(picture: _Picture) -> bool:
        return not is_hub_detector(model.name) and not picture.has_cells_for_all(data)

    pictures = (_fullest_picture(data, path, sample) for path, sample in samples)
    unfit = [one for one in pictures if one.objects > min(limits.values()) or lacks_cells(one)]
    if not unfit:
        return
    fullest = max(unfit)
    enough = 10 * math.ceil(_SPARE * fullest.objects / 10)
    settings = {key: enough for key, limit in limits.items() if limit < fullest.objects}
    settings |= _larger_input(data, list(filter(lacks_cells, unfit)))
    others = f" ({len(unfit):,} images have too many)" if len(unfit) > 1 else ""
    where, tiles = (
        (" in one tile", "lower data.tile") if data.tile else ("", "cut the images into tiles with data.tile")
    )
    raise InputError(
        f"{fullest.path} has {fullest.objects:,} objects{where}, more than this model can find in it{others}. "
        f"Set {' '.join(f'-o {key}={value}' for key, value in settings.items())}, or {tiles}."
    )


def note_small_boxes(data: DetectData, samples: Iterable[tuple[Label, tuple[int, int]]]) -> list[str]:
    """Only of boxes that the resize makes too small. Tiles cannot help those that are small in the file itself."""
    in_source, in_input = [np.zeros(0)], [np.zeros(0)]
    for label, size in samples:
        shape = data.tiling.tile_size(size) if data.tiling else size
        in_source.append(np.sqrt(areas_of(corners_of(trained_objects(label)))))
        in_input.append(in_source[-1] * min(data.size / min(shape), data.long_side / max(shape)))
    sides, shrunk = np.concatenate(in_source), np.concatenate(in_input)
    is_lost = (shrunk < _TOO_SMALL) & (1.5 * shrunk < sides)
    if not is_lost.any() or is_lost.mean() < _MANY:
        return []
    side = float(np.median(sides[is_lost]))
    tile = max(data.size, int(data.size * side / _LARGE_ENOUGH) // _SIZE_STEP * _SIZE_STEP)
    return [
        f"At data.size {data.size}, {is_lost.mean():.0%} of the boxes are under {_TOO_SMALL} pixels, which is too "
        f"small to find well. Train and predict on tiles: -o data.tile={min(tile, _LARGEST_SIDE)}"
    ]


def _fullest_picture(data: DetectData, path: str, sample: Sample) -> _Picture:
    objects, tiling = trained_objects(sample.label), data.tiling
    if not tiling:
        return _Picture(len(objects), sample.source_size, path)
    if (count := tiling.count(sample.source_size)) > MOST_TILES:
        raise InputError(
            f"{path} has {count:,} tiles, more than the limit of {MOST_TILES:,}. Raise data.tile, or cut it into parts."
        )
    most = tiling.boxes_in_each(corners_of(objects), sample.source_size).max()
    return _Picture(int(most), tiling.tile_size(sample.source_size), path)


def _larger_input(data: DetectData, pictures: list[_Picture]) -> dict[str, int]:
    """The least size with a cell for each object."""
    if not pictures:
        return {}
    for size in range(data.size + _SIZE_STEP, _LARGEST_SIDE + 1, _SIZE_STEP):
        sides = {"size": size}
        if data.max_size:
            sides["max_size"] = min(_LARGEST_SIDE, data.max_size * size // data.size)
        larger = data.model_copy(update=sides)
        pictures = [one for one in pictures if not one.has_cells_for_all(larger)]
        if not pictures:
            return {f"data.{key}": side for key, side in sides.items()}
    raise InputError(
        f"{pictures[0].path} has {pictures[0].objects:,} objects, more than a model can find in so thin an image. "
        "Cut it into tiles with data.tile."
    )
