"""The views of training and of inference, and where the boxes lie in them."""

import math
from random import Random

import numpy as np
from numpy.typing import NDArray

from kfvision.data.loading.plan import Region, View
from kfvision.data.prepared.samples import Sample
from kfvision.tasks.detect.config import Augment, DetectData

_SCALE_STEPS = 25  # 32 pixels each at a short side of 800
_SIDES_BEFORE_CROP, _CROP_SIDES = (400, 500, 600), (384, 600)


def fitted(size: tuple[float, float], short_side: float, long_side: float) -> tuple[int, int]:
    scale = min(short_side / min(size), long_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def whole_view(sample: Sample, data: DetectData) -> View:
    return View(Region(0, 0, *sample.size), fitted(sample.source_size, data.size, data.long_side))


def random_view(sample: Sample, data: DetectData, augment: Augment, random: Random) -> View:
    """The published recipe resizes, crops and resizes again. This takes the same crop, and resizes once."""
    flip, crop = random.random() < 0.5 and augment.flip, Region(0, 0, *sample.size)
    if random.random() < augment.crop:
        scale = random.choice(_SIDES_BEFORE_CROP) / min(sample.size)
        wholes = [side * scale for side in sample.size]
        shares = [random.uniform(_CROP_SIDES[0], min(_CROP_SIDES[1], whole)) / whole for whole in wholes]
        if augment.keep_aspect:
            shares = [math.sqrt(shares[0] * shares[1])] * 2
        height, width = (max(1, round(side * share)) for side, share in zip(sample.size, shares, strict=True))
        crop = Region(random.randint(0, crop.height - height), random.randint(0, crop.width - width), height, width)
    short_side = (
        data.size * random.randint(math.ceil(augment.min_scale * _SCALE_STEPS - 1e-9), _SCALE_STEPS) / _SCALE_STEPS
    )
    # In the source's pixels, as in inference: the stored size has been rounded.
    shape = crop.height / sample.size[0] * sample.source_size[0], crop.width / sample.size[1] * sample.source_size[1]
    return View(crop, fitted(shape, short_side, data.long_side), flip=flip)


def boxes_in_view(
    corners: NDArray[np.float64], sample: Sample, view: View
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """From corners in the source's pixels to (cx, cy, w, h) as shares of the view; and which are still in it."""
    top, left, height, width = view.crop
    stored = corners.reshape(-1, 2, 2) * np.divide(sample.size, sample.source_size)[::-1]
    shares = ((stored - (left, top)) / (width, height)).clip(0, 1)
    centres, sides = shares.mean(1), shares[:, 1] - shares[:, 0]
    if view.flip:
        centres[:, 0] = 1 - centres[:, 0]
    is_in_view = (sides * view.size[::-1] > 0.01).all(1)
    return np.concatenate([centres, sides], 1)[is_in_view].astype(np.float32), is_in_view
