"""The sizes of inputs, and the areas and overlaps of boxes as x1, y1, x2, y2."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def fitted(size: tuple[float, float], short_side: float, long_side: float) -> tuple[int, int]:
    """The largest size of this shape that is within both sides."""
    scale = min(short_side / min(size), long_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def trained_objects(label: dict[str, Any]) -> list[dict[str, Any]]:
    return [one for one in label["objects"] if "crowd" not in one]


def corners_of(boxes: Sequence[dict[str, Any]]) -> NDArray[np.float64]:
    return np.array([one["box"] for one in boxes], float).reshape(-1, 4)


def areas_of(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    return (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])


def overlaps(
    boxes: NDArray[np.float64], truths: NDArray[np.float64], is_crowd: Sequence[bool] | bool = False
) -> NDArray[np.float64]:
    """IoU; against a crowd region, the share of the box that lies in it."""
    width, height = (
        np.maximum(
            np.minimum(boxes[:, None, at + 2], truths[:, at + 2]) - np.maximum(boxes[:, None, at], truths[:, at]), 0
        )
        for at in (0, 1)
    )
    shared, own = width * height, areas_of(boxes)[:, None]
    return np.asarray(
        shared / np.maximum(np.where(np.array(is_crowd, bool), own, own + areas_of(truths) - shared), 1e-300)
    )
