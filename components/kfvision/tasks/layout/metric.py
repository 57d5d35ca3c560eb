"""One room against its label."""

import math
from typing import Any

import numpy as np
import shapely

from kfvision.tasks.layout.geometry import Floats, corners_of, depths_of, floor_of, left_to_right, rows_of

Room = dict[str, Any]  # `floor` and `ratio`

_CAMERA_HEIGHT_M = 1.6
_DEPTH_ROWS, _PIXEL_ROWS = 128, 512
_DELTA = 1.25


def score(prediction: Room, label: Room) -> dict[str, float]:
    seen = label | {"floor": floor_of(depths_of(label["floor"], 2 * _DEPTH_ROWS))}
    (iou2d, iou3d), (visible_iou2d, visible_iou3d) = overlaps(prediction, label), overlaps(prediction, seen)
    ours, theirs = ray_lengths(prediction), ray_lengths(label)
    has_count = len(prediction["floor"]) == len(label["floor"])
    return {
        "iou3d": iou3d,
        "iou2d": iou2d,
        "visible_iou3d": visible_iou3d,
        "visible_iou2d": visible_iou2d,
        "rmse": _CAMERA_HEIGHT_M * math.sqrt(((ours - theirs) ** 2).mean()),
        "delta1": float((np.maximum(ours, theirs) < _DELTA * np.minimum(ours, theirs)).mean()),
        "pixel_error": float(abs(_boundary_rows(prediction) - _boundary_rows(label)).sum(1).mean() / _PIXEL_ROWS),
        "same_corners": float(has_count),
        "corner_error": _corner_error(prediction, label) if has_count else math.nan,
    }


def overlaps(first: Room, second: Room) -> tuple[float, float]:
    """The IoU of the floors, and of the rooms."""
    floors = [shapely.make_valid(shapely.Polygon(room["floor"])) for room in (first, second)]
    areas, heights = shapely.area(floors), np.array([1 + first["ratio"], 1 + second["ratio"]])
    shared = shapely.intersection(*floors).area
    volume = shared * heights.min()
    return float(shared / (areas.sum() - shared)), float(volume / (areas @ heights - volume))


def ray_lengths(room: Room) -> Floats:
    """From the camera to what each pixel shows."""
    down = np.pi * ((np.arange(_DEPTH_ROWS)[:, None] + 0.5) / _DEPTH_ROWS - 0.5)
    to_walls = depths_of(room["floor"], 2 * _DEPTH_ROWS) / np.cos(down)
    return np.asarray(np.minimum(to_walls, np.where(down > 0, 1, -room["ratio"]) / np.sin(down)))


def _boundary_rows(room: Room) -> Floats:
    return np.round(rows_of(depths_of(room["floor"], 2 * _PIXEL_ROWS), room["ratio"]) * _PIXEL_ROWS)


def _corner_error(first: Room, second: Room) -> float:
    """The mean distance as a share of the panorama's diagonal, with the corners paired in their best rotation."""
    ours, theirs = (
        corners_of(left_to_right(np.array(room["floor"], float)), room["ratio"]) for room in (first, second)
    )
    apart = np.stack([np.roll(ours, turn, 0) for turn in range(len(ours))]) - theirs
    across = 2 * ((apart[..., :1] + 0.5) % 1 - 0.5)
    return float(np.hypot(across, apart[..., 1:]).mean((1, 2)).min() / math.hypot(2, 1))
