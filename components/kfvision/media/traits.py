"""Plain measures of a picture, which show a change of camera, focus or light that a network may ignore."""

import numpy as np
from numpy.typing import NDArray

from kfvision.media.images import Pixels

TRAITS = "brightness", "contrast", "saturation", "sharpness"

_SAMPLED, _CENTRE = 64, 128  # pixels on a side, so that the cost does not grow with the picture


def traits_of(pixels: Pixels) -> NDArray[np.float32]:
    """Sharpness compares the finest detail with the next coarser, so it depends little on contrast."""
    height, width, _ = pixels.shape
    red, green, blue = pixels[:: max(1, height // _SAMPLED), :: max(1, width // _SAMPLED)].T.astype(np.float32)
    grey = (red + green + blue) / 3
    saturation = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)

    top, left = max(0, (height - _CENTRE) // 2), max(0, (width - _CENTRE) // 2)
    centre = pixels[top : top + _CENTRE, left : left + _CENTRE, 1].astype(np.float32)
    finest, coarser = (sum(np.abs(np.diff(centre, order, axis)).sum() for axis in (0, 1)) for order in (2, 1))
    return np.array([grey.mean(), grey.std(), saturation.mean(), finest / max(coarser, 1)], np.float32)
