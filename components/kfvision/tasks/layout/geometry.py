"""Between a floor plan and its panorama.

Lengths are in camera heights. The camera is at the origin; z points to the middle of the panorama, and x to its right.
A room is its `floor`, a polygon of (x, z) in the order of its walls, and its `ratio`, from camera to ceiling.
"""

from itertools import pairwise
from typing import Any, Literal

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

Floats = NDArray[np.float64]
Walls = Literal["raw", "any_angle", "manhattan", "cuboid"]

_MOST_ASPECT_ERROR = 2  # pixels

_ANY_ANGLE_TOLERANCE = 0.1
_TOLERANCE, _SAME_LINE, _LEAST_COVER = 0.005, 0.02, 0.3  # shares of the perimeter, the diagonal and a cell
_ALIGNED, _NARROW, _ALONG_THE_RAY = np.radians([5, 5, 10])
_CAMERA = shapely.Point(0, 0)


def aspect_fault(height: int, width: int) -> str | None:
    is_panorama = abs(width - 2 * height) <= _MOST_ASPECT_ERROR
    return None if is_panorama else f"it has {width}x{height} pixels, and a whole panorama is 2:1"


def depths_of(floor: Any, columns: int) -> Floats:
    """In each column, the distance of the nearest wall; 0 where there is none."""
    starts, (ray_x, ray_z) = np.asarray(floor, float), _directions(_longitudes(columns)).T[..., None]
    (x, z), (along_x, along_z) = starts.T, (np.roll(starts, -1, 0) - starts).T
    with np.errstate(divide="ignore", invalid="ignore"):
        crossing = ray_x * along_z - ray_z * along_x
        distances, shares = (x * along_z - z * along_x) / crossing, (x * ray_z - z * ray_x) / crossing
    nearest = np.where((distances > 0) & (abs(shares - 0.5) <= 0.5 + 1e-9), distances, np.inf).min(1)
    return np.asarray(np.nan_to_num(nearest, posinf=0))


def floor_of(depths: Floats) -> Floats:
    return _directions(_longitudes(len(depths))) * depths[:, None]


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
    floor = _directions(2 * np.pi * (corners[:, 0] - 0.5)) * depths[:, None]
    return floor, np.tan(np.pi * (0.5 - corners[:, 1])) * depths


def turned(floor: Floats, angle: float) -> Floats:
    """Each longitude grows by the angle."""
    return np.asarray(floor @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def left_to_right(floor: Floats) -> Floats:
    """The same walls in the same order, but running as the columns do, from the leftmost corner."""
    (x, z), (next_x, next_z) = floor.T, np.roll(floor, -1, 0).T
    floor = floor if (z * next_x - x * next_z).sum() > 0 else floor[::-1]
    return np.roll(floor, -int(np.arctan2(*floor.T).argmin()), 0)


def fit_walls(points: Floats, walls: Walls) -> Floats:
    """Straight walls through a model's floor points. Those stay as they are if the room would not hold the camera."""
    if walls == "raw":
        return points
    if walls == "any_angle":
        room, angle = Polygon(points).simplify(_ANY_ANGLE_TOLERANCE), 0.0
    else:
        angle = _main_direction(_outline(points))
        room = _right_angled(turned(points, -angle), walls == "cuboid")
    return left_to_right(turned(_vertices(room), angle)) if room.contains(_CAMERA) else points


def _longitudes(columns: int) -> Floats:
    return 2 * np.pi * ((np.arange(columns) + 0.5) / columns - 0.5)


def _directions(angles: Floats) -> Floats:
    return np.stack([np.sin(angles), np.cos(angles)], -1)


def _vertices(room: Polygon) -> Floats:
    return np.array(room.exterior.coords)[:-1]


def _outline(points: Floats) -> Floats:
    room = Polygon(points)
    return _vertices(room.simplify(_TOLERANCE * room.length))


def _main_direction(outline: Floats) -> float:
    """Published panoramas are turned so that their walls follow the axes; a camera's own are not."""
    x, z = (np.roll(outline, -1, 0) - outline).T
    angle = float(np.angle(((x**2 + z**2) * np.exp(4j * np.arctan2(x, z)))[~_hides(outline)].sum()) / 4)
    return angle if abs(angle) > _ALIGNED else 0


def _hides(outline: Floats) -> np.ndarray:
    """The edges that are no walls, but lead from a near corner to what lies behind it."""
    starts = outline @ (1, 1j)
    ends = np.roll(starts, -1)
    to_ray = abs(np.angle((ends - starts) / (ends + starts)))
    return np.asarray((abs(np.angle(ends / starts)) < _NARROW) & (np.minimum(to_ray, np.pi - to_ray) < _ALONG_THE_RAY))


def _right_angled(points: Floats, is_cuboid: bool) -> Polygon:
    """Lines along the outline's edges make a grid, of which the room takes the cells that it covers."""
    room, outline = shapely.make_valid(Polygon(points)), _outline(points)
    walls: tuple[list[tuple[float, float]], ...] = [], []  # for each axis, lengths and places
    corners: tuple[list[float], ...] = [], []
    for start, end, hides in zip(outline, np.roll(outline, -1, 0), _hides(outline), strict=True):
        if hides:
            for axis, place in enumerate(min(start, end, key=np.linalg.norm)):
                corners[axis].append(place)
        else:
            axis = int(abs(end - start).argmin())
            walls[axis].append((float(np.linalg.norm(end - start)), (start + end)[axis] / 2))
    near, lines = _SAME_LINE * float(np.linalg.norm(np.ptp(points, axis=0))), []
    for axis in (0, 1):
        kept = list[float]()
        longest_first = [place for _, place in sorted(walls[axis], reverse=True)]
        for place in [*longest_first, *corners[axis], *room.bounds[axis::2]]:
            if all(abs(place - other) > near for other in kept):
                kept.append(place)
        lines.append(sorted(kept))
    cells = [shapely.box(x, z, next_x, next_z) for x, next_x in pairwise(lines[0]) for z, next_z in pairwise(lines[1])]
    covered = shapely.union_all([cell for cell in cells if cell.intersection(room).area >= _LEAST_COVER * cell.area])
    if covered.is_empty:
        return Polygon()
    largest = Polygon(max(shapely.get_parts(covered), key=shapely.area).exterior)
    return largest.envelope if is_cuboid else largest.normalize().simplify(1e-9)
