"""Lays out line charts with numbered axes, for the macro `chart` to draw as SVG."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from kfvision.inference.decision import Calibration
from kfvision.tasks.protocol import is_telling
from kfvision.training.metrics import Point

Series = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 220, 110  # of the plot, in the SVG's units
_MOST_POINTS, _MOST_CURVES, _MOST_STEPS = 300, 6, 4


class Chart(NamedTuple):
    title: str
    x_name: str
    x_ticks: list[tuple[float, str]]  # the place, and the text
    y_ticks: list[tuple[float, str]]
    lines: dict[str, str]  # the points of each, by its name
    marked_x: float | None
    marked_y: float | None


class _Axis(NamedTuple):
    ticks: list[float]
    length: int  # below 0 if it runs against the SVG's own direction

    @classmethod
    def covering(cls, values: Sequence[float], length: int, least_step: float = 0) -> "_Axis":
        """With a few round ticks, of which the first and the last are its ends."""
        low, high = min(values), max(values)
        if math.isclose(low, high, abs_tol=1e-12):
            low, high = (0, 1) if 0 <= low <= 1 else (low - abs(low) / 10, low + abs(low) / 10)
        power = 10.0 ** math.floor(math.log10((high - low) / _MOST_STEPS))
        steps = (power * factor for factor in (1, 2, 2.5, 5, 10) if factor != 2.5 or power > least_step)
        step = max(least_step, next(one for one in steps if one * _MOST_STEPS >= (high - low) * (1 - 1e-9)))
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([step * number for number in range(first, last + 1)], length)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(share * self.length - min(0, self.length), 1)

    def labelled(self) -> list[tuple[float, str]]:
        unit, suffix = (1000, "k") if max(map(abs, self.ticks)) >= 10_000 else (1, "")
        return [(self.place(tick), f"{tick / unit:g}{suffix}" if tick else "0") for tick in self.ticks]


def line_chart(
    title: str,
    x_name: str,
    lines: Mapping[str, Series],
    marked_x: float | None = None,
    marked_y: float | None = None,
    least_x_step: float = 0,
) -> Chart:
    """The x axis takes in 0. Each mark is a line across the chart."""
    xs = [0.0, *(x for line in lines.values() for x, _ in line), *([] if marked_x is None else [marked_x])]
    ys = [*(y for line in lines.values() for _, y in line), *([] if marked_y is None else [marked_y])]
    across, up = _Axis.covering(xs, _WIDTH, least_x_step), _Axis.covering(ys, -_HEIGHT)
    drawn = {name: " ".join(f"{across.place(x)},{up.place(y)}" for x, y in line) for name, line in lines.items()}
    marks = (None if value is None else axis.place(value) for axis, value in ((across, marked_x), (up, marked_y)))
    return Chart(title, x_name, across.labelled(), up.labelled(), drawn, *marks)


def training_charts(points: Sequence[Point], classes: int, selected_step: int) -> list[Chart]:
    logged = dict.fromkeys(name for point in points for name in point if name.startswith("val_"))
    names = [name for name in logged if "samples" not in name and is_telling(name, classes)]
    charts = []
    for name in ["loss", *names][:_MOST_CURVES]:
        series = [(point["step"], point[name]) for point in points if math.isfinite(point.get(name, math.nan))]
        if len(series) >= 2:
            width = math.ceil(len(series) / _MOST_POINTS)
            runs = (series[at : at + width] for at in range(0, len(series), width))
            means = [(run[-1][0], fmean(value for _, value in run)) for run in runs]
            charts.append(line_chart(name, "step", {name: means}, selected_step, least_x_step=1))
    return charts


def precision_charts(calibration: Calibration, threshold: float | None, precision: float | None) -> list[Chart]:
    """The marks are the version's threshold, and the precision that was asked for."""
    curve, truths = calibration.curve, max(1, calibration.truths)
    precisions, recalls = [one.right / one.accepted for one in curve], [one.right / truths for one in curve]
    scores = [one.score for one in curve]
    by_score = {
        "precision": list(zip(scores, precisions, strict=True)),
        "recall": list(zip(scores, recalls, strict=True)),
    }
    kept = [
        recall for score, recall in zip(scores, recalls, strict=True) if threshold is not None and score >= threshold
    ]
    by_recall = {"precision": list(zip(recalls, precisions, strict=True))}
    return [
        line_chart("By threshold", "threshold on the score", by_score, threshold, precision),
        line_chart("Precision by recall", "recall", by_recall, kept[-1] if kept else None, precision),
    ]
