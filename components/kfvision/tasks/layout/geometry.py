"""Between a floor plan and its panorama.

Lengths are in camera heights. The camera is at the origin; z points to the middle of the panorama, and x to its right.
A room is its `floor`, a polygon of (x, z) in the order of its walls, and its `ratio`, from camera to ceiling.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_MOST_ASPECT_ERROR = 2  # pixels


def aspect_fault(height: int, width: int) -> str | None:
    is_panorama = abs(width - 2 * height) <= _MOST_ASPECT_ERROR
    return None if is_panorama else f"it has {width}x{height} pixels, and a whole panorama is 2:1"


def longitudes(columns: int) -> Floats:
    return 2 * np.pi * ((np.arange(columns) + 0.5) / columns - 0.5)


def directions(angles: Floats) -> Floats:
    return np.stack([np.sin(angles), np.cos(angles)], -1)


def depths_of(floor: Any, columns: int) -> Floats:
    """In each column, the distance of the nearest wall; 0 where there is none."""
    starts, (ray_x, ray_z) = np.asarray(floor, float), directions(longitudes(columns)).T[..., None]
    (x, z), (along_x, along_z) = starts.T, (np.roll(starts, -1, 0) - starts).T
    with np.errstate(divide="ignore", invalid="ignore"):
        crossing = ray_x * along_z - ray_z * along_x
        distances, shares = (x * along_z - z * along_x) / crossing, (x * ray_z - z * ray_x) / crossing
    nearest = np.where((distances > 0) & (abs(shares - 0.5) <= 0.5 + 1e-9), distances, np.inf).min(1)
    return np.asarray(np.nan_to_num(nearest, posinf=0))


def floor_of(depths: Floats) -> Floats:
    return directions(longitudes(len(depths))) * depths[:, None]


def rows_of(depths: Floats, ratio: float) -> Floats:
    """Where walls at these depths meet the ceiling and the floor, as shares of the panorama's height."""
    return np.stack([0.5 - np.arctan2(ratio, depths) / np.pi, 0.5 + np.arctan2(1, depths) / np.pi], -1)


def corners_of(floor: Any, ratio: float) -> Floats:
    """For each corner its column, its row at the ceiling and its row at the floor, as shares of the panorama."""
    x, z = np.asarray(floor, float).T
    return np.column_stack([np.arctan2(x, z) / (2 * np.pi) + 0.5, rows_of(np.hypot(x, z), ratio)])


def room_of(corners: Floats) -> tuple[Floats, Floats]:
    """The reverse: the floor, and the ratio that each corner gives."""
    depths = 1 / np.tan(np.pi * (corners[:, 2] - 0.5))
    floor = directions(2 * np.pi * (corners[:, 0] - 0.5)) * depths[:, None]
    return floor, np.tan(np.pi * (0.5 - corners[:, 1])) * depths


def turned(floor: Floats, angle: float) -> Floats:
    """Each longitude grows by the angle."""
    return np.asarray(floor @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def left_to_right(floor: Floats) -> Floats:
    """The same walls in the same order, but running as the columns do, from the leftmost corner."""
    (x, z), (next_x, next_z) = floor.T, np.roll(floor, -1, 0).T
    floor = floor if (z * next_x - x * next_z).sum() > 0 else floor[::-1]
    return np.roll(floor, -int(np.arctan2(*floor.T).argmin()), 0)
