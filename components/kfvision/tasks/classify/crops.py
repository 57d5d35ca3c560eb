"""The crops of training and of inference."""

import math
from random import Random

from kfvision.loading.plan import Region, View
from kfvision.tasks.classify.config import Augment

_ATTEMPTS = 10
_STRIDE = 32
_MAX_RESIZED_ASPECT = 16


def training_side(side: int, share: float) -> int:
    """A multiple of 32 stays one, since many models need that."""
    unit = 1 if side % _STRIDE else _STRIDE
    return max(1, round(side * share / unit)) * unit


def random_view(image_size: tuple[int, int], side: int, augment: Augment, random: Random) -> View:
    """The Inception crop: a random share of the area, at a random aspect, resized to a square."""
    height, width = image_size
    flip = random.random() < 0.5 and augment.flip
    for _ in range(_ATTEMPTS):
        area = height * width * random.uniform(augment.min_area, 1)
        aspect = augment.max_aspect ** random.uniform(-1, 1)
        crop_height, crop_width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < crop_height <= height and 0 < crop_width <= width:
            top = int(random.random() * (height - crop_height + 1))
            left = int(random.random() * (width - crop_width + 1))
            return View(Region(top, left, crop_height, crop_width), (side, side), flip=flip)
    longest = round(min(height, width) * augment.max_aspect)
    return View(_centre(image_size, min(height, longest), min(width, longest)), (side, side), flip=flip)


def centre_view(image_size: tuple[int, int], side: int, short_side: int) -> View:
    """Resize the short side, then take the central square, rounding as torchvision and timm do."""
    height, width = image_size
    longest = min(height, width) * _MAX_RESIZED_ASPECT  # enlarging all of a thin strip could take gigabytes
    crop = _centre(image_size, min(height, longest), min(width, longest))
    shortest = min(crop.height, crop.width)
    resized = short_side * crop.height // shortest, short_side * crop.width // shortest
    return View(crop, resized, window=_centre(resized, side, side))


def _centre(size: tuple[int, int], height: int, width: int) -> Region:
    return Region(round((size[0] - height) / 2), round((size[1] - width) / 2), height, width)
