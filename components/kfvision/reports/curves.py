"""Curves as the points of SVG lines, in a box of 100 by 100."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from kfvision.tasks.figures import is_telling
from kfvision.training.curves import Point

_MOST_POINTS = 300
_MOST_CURVES = 6


class Curve(NamedTuple):
    name: str
    points: str
    low: float
    high: float
    last_step: int


def drawn_curves(points: Sequence[Point], classes: int) -> list[Curve]:
    logged = dict.fromkeys(name for point in points for name in point if name.startswith("val_"))
    names = [name for name in logged if "samples" not in name and is_telling(name, classes)]
    curves = (_curve(name, points) for name in ["loss", *names][:_MOST_CURVES])
    return [curve for curve in curves if curve]


def _curve(name: str, points: Sequence[Point]) -> Curve | None:
    series = [(point["step"], point[name]) for point in points if name in point]
    if len(series) < 2:
        return None
    width = math.ceil(len(series) / _MOST_POINTS)
    runs = (series[at : at + width] for at in range(0, len(series), width))
    means = [(run[-1][0], fmean(value for _, value in run)) for run in runs]
    low, high, last = min(value for _, value in means), max(value for _, value in means), series[-1][0]
    line = (f"{100 * step / last:.1f},{100 * (high - value) / (high - low or 1):.1f}" for step, value in means)
    return Curve(name, " ".join(line), low, high, int(last))
