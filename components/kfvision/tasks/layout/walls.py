"""Straight walls, fitted to the floor points that the model gives."""

from itertools import pairwise

import numpy as np
import shapely
from shapely import Polygon

from kfvision.tasks.layout.config import Walls
from kfvision.tasks.layout.geometry import Floats, left_to_right, turned

_ANY_ANGLE_TOLERANCE = 0.1
_TOLERANCE, _SAME_LINE, _LEAST_COVER = 0.005, 0.02, 0.3  # shares of the perimeter, the diagonal and a cell
_ALIGNED, _NARROW, _ALONG_THE_RAY = np.radians([5, 5, 10])
_CAMERA = shapely.Point(0, 0)


def fit_walls(points: Floats, walls: Walls) -> Floats:
    """The points stay as they are if the fitted room would not hold the camera."""
    if walls == "raw":
        return points
    if walls == "any_angle":
        room, angle = Polygon(points).simplify(_ANY_ANGLE_TOLERANCE), 0.0
    else:
        angle = _main_direction(_outline(points))
        room = _right_angled(turned(points, -angle), walls == "cuboid")
    return left_to_right(turned(_vertices(room), angle)) if room.contains(_CAMERA) else points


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
        for place in [
            *(place for _, place in sorted(walls[axis], reverse=True)),
            *corners[axis],
            *room.bounds[axis::2],
        ]:
            kept += [place] if all(abs(place - other) > near for other in kept) else []
        lines.append(sorted(kept))
    cells = [shapely.box(x, z, next_x, next_z) for x, next_x in pairwise(lines[0]) for z, next_z in pairwise(lines[1])]
    covered = shapely.union_all([cell for cell in cells if cell.intersection(room).area >= _LEAST_COVER * cell.area])
    if covered.is_empty:
        return Polygon()
    largest = Polygon(max(shapely.get_parts(covered), key=shapely.area).exterior)
    return largest.envelope if is_cuboid else largest.normalize().simplify(1e-9)
