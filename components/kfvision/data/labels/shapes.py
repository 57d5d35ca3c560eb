"""The upright box around a shape. Angles are in degrees, and run clockwise in the image."""

import math
from collections.abc import Iterable, Sequence


def around(points: Iterable[Sequence[float]]) -> list[float]:
    xs, ys = zip(*points, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def around_turned(box: Sequence[float], degrees: float, pivot: Sequence[float] = ()) -> list[float]:
    """With no pivot, it is turned about its centre."""
    if not degrees:
        return around((box[:2], box[2:]))
    pivot = pivot or (sum(box[::2]) / 2, sum(box[1::2]) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = ((x - pivot[0], y - pivot[1]) for x in box[::2] for y in box[1::2])
    return around((pivot[0] + x * cos - y * sin, pivot[1] + x * sin + y * cos) for x, y in corners)


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> list[float]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return [x - across, y - down, x + across, y + down]


def overlap(one: Sequence[float], other: Sequence[float]) -> float:
    """The intersection of two boxes over their union."""
    across, down = (max(0, min(one[at + 2], other[at + 2]) - max(one[at], other[at])) for at in (0, 1))
    union = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (one, other)) - across * down
    return across * down / union if union else float(one == other)
