"""Refuses data with more objects in an image than the model could answer with."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from kfvision.datasets.samples import Sample
from kfvision.errors import InputError
from kfvision.tasks.detect.config import DetectData, DetectRecipe
from kfvision.tasks.detect.views import fitted

_CELL = 8  # pixels of the input; each query starts from a cell of its own
_SPARE = 1.2  # for false guesses, and for tomorrow's images
_SIZE_STEP, _LARGEST_SIDE = 32, 8192


class _Image(NamedTuple):
    objects: int
    source_size: tuple[int, int]
    path: str

    def fits(self, data: DetectData) -> bool:
        height, width = fitted(self.source_size, data.size, data.long_side)
        return self.objects <= math.ceil(height / _CELL) * math.ceil(width / _CELL)


def check_capacity(recipe: DetectRecipe, samples: Iterable[tuple[str, Sample]]) -> None:
    """One message gives every key that is too low, so that following it once is enough."""
    images = (
        _Image(sum("crowd" not in one for one in sample.label["objects"]), sample.source_size, path)
        for path, sample in samples
    )
    limits = {"model.queries": recipe.model.queries, "model.detections": recipe.model.detections}
    unfit = [image for image in images if image.objects > min(limits.values()) or not image.fits(recipe.data)]
    if not unfit:
        return
    fullest = max(unfit)
    enough = 10 * math.ceil(_SPARE * fullest.objects / 10)
    settings = {key: enough for key, limit in limits.items() if limit < fullest.objects}
    settings |= _larger_input(recipe.data, [image for image in unfit if not image.fits(recipe.data)])
    others = f" ({len(unfit):,} images have too many)" if len(unfit) > 1 else ""
    raise InputError(
        f"{fullest.path} has {fullest.objects:,} objects, more than this model can find in it{others}. "
        f"Set {' '.join(f'-o {key}={value}' for key, value in settings.items())}, or cut the images into tiles."
    )


def _larger_input(data: DetectData, images: list[_Image]) -> dict[str, int]:
    """The least size with a cell for each object."""
    if not images:
        return {}
    for size in range(data.size + _SIZE_STEP, _LARGEST_SIDE + 1, _SIZE_STEP):
        sides = {"size": size}
        if data.max_size:
            sides["max_size"] = min(_LARGEST_SIDE, data.max_size * size // data.size)
        larger = data.model_copy(update=sides)
        images = [image for image in images if not image.fits(larger)]
        if not images:
            return {f"data.{key}": side for key, side in sides.items()}
    raise InputError(
        f"{images[0].path} has {images[0].objects:,} objects, more than a model can find in so thin an image. "
        "Cut it into tiles."
    )
