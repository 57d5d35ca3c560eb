"""The paired bootstrap: both models are scored on the same resamples of the test samples' groups."""

import math
from collections.abc import Hashable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.tasks.protocol import Task

_QUICK_RESAMPLES, _RESAMPLES = 20_000, 1000
_MOST_KINDS = 64


class Interval(NamedTuple):
    """Each bound holds at the stated confidence. Where there are too few groups for any, they are infinite."""

    value: float
    low: float
    high: float


class Paired(NamedTuple):
    challenger: Interval
    champion: Interval
    gain: Interval  # above 0 where the challenger is better


def gate_metric(task: Task) -> tuple[str, int]:
    """Its name, and -1 if lower is better or else 1."""
    written = task.recipe.gate.metric or task.main_metric
    name = written.removeprefix("-")
    return name, -1 if name != written or name in task.lower_is_better else 1


def paired_bootstrap(
    task: Task, challenger: pa.Table, champion: pa.Table, confidence: float, groups: Sequence[Hashable] | None = None
) -> Paired:
    """Of the gate's metric. The tables' rows are the same samples, and `groups` has each one's group.

    It is seeded, so a retry decides alike.
    """
    metric, sign = gate_metric(task)
    random, tables = np.random.default_rng(0), (challenger, champion)
    group_of_row = np.arange(len(champion)) if groups is None else _numbered(groups)
    sizes = np.bincount(group_of_row)
    if metric in task.mean_metrics:
        columns = [table[metric].to_numpy().astype(float) for table in tables]
        (ours, theirs), resampled = _means(columns, group_of_row, random)
    else:
        ours, theirs = (float(task.metrics(table)[metric]) for table in tables)
        weights = np.stack([_draw(len(sizes), random).astype(np.uint8)[group_of_row] for _ in range(_RESAMPLES)])
        resampled = np.stack([_resampled(task, table, weights, metric) for table in tables], 1)
    gains = np.round(sign * (resampled[:, 0] - resampled[:, 1]), 12)  # a tie must not pass for a gain
    widening = _widening(sizes, confidence)
    return Paired(
        _within_shares(_interval(ours, resampled[:, 0], confidence, widening), resampled),
        _within_shares(_interval(theirs, resampled[:, 1], confidence, widening), resampled),
        _interval(round(sign * (ours - theirs), 12), gains, confidence, widening),
    )


def _numbered(groups: Sequence[Hashable]) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups])


def _draw(groups: int, random: np.random.Generator) -> NDArray[np.intp]:
    """How often each group is in one resample."""
    return np.bincount(random.integers(groups, size=groups), minlength=groups)


def _resampled(task: Task, scores: pa.Table, weights: NDArray[np.uint8], metric: str) -> NDArray[np.float64]:
    quick = task.resampled(scores, weights, metric)
    if quick is not None:
        return quick
    rows = np.arange(len(scores))
    return np.array([task.metrics(scores.take(rows.repeat(counts)))[metric] for counts in weights])


def _means(
    columns: Sequence[NDArray[np.float64]], group_of_row: NDArray[np.int64], random: np.random.Generator
) -> tuple[list[float], NDArray[np.float64]]:
    """Both columns' means without their NaNs, and those of each resample."""
    sums, counts = [np.nan_to_num(column) for column in columns], [~np.isnan(column) for column in columns]
    totals = np.stack([np.bincount(group_of_row, values) for values in (*sums, *counts)], 1)
    kinds, frequencies = np.unique(totals, axis=0, return_counts=True)
    if len(kinds) <= _MOST_KINDS:  # hits and misses make few kinds of group, so a resample is just a count of each
        drawn = random.multinomial(len(totals), frequencies / len(totals), _QUICK_RESAMPLES) @ kinds
    else:
        drawn = np.stack([_draw(len(totals), random) @ totals for _ in range(_RESAMPLES)])
    with np.errstate(invalid="ignore"):
        return (totals[:, :2].sum(0) / totals[:, 2:].sum(0)).tolist(), drawn[:, :2] / drawn[:, 2:]


def _widening(sizes: NDArray[np.intp], confidence: float) -> float:
    """Resamples of few groups spread too little, by about as much as Student's t is wider than the normal."""
    if 0.5 ** len(sizes) > 1 - confidence or len(sizes) == 1:  # chance alone would too often make all groups agree
        return math.inf
    if confidence == 0.5:
        return 1.0
    from scipy.special import stdtrit

    effective = float(sizes.sum() ** 2 / (sizes**2).sum())  # Kish's: one large group among small ones is about one
    student = float(stdtrit(max(1, effective - 1), confidence))
    return student / NormalDist().inv_cdf(confidence) * math.sqrt(effective / (effective - 1))


def _interval(value: float, resampled: NDArray[np.float64], confidence: float, widening: float) -> Interval:
    known = resampled[np.isfinite(resampled)]
    if math.isinf(widening) or not len(known):
        return Interval(value, -math.inf, math.inf)
    low = float(np.quantile(known, 1 - confidence, method="lower"))
    high = float(np.quantile(known, confidence, method="higher"))
    return Interval(value, low - (widening - 1) * max(0, value - low), high + (widening - 1) * max(0, high - value))


def _within_shares(interval: Interval, resampled: NDArray[np.float64]) -> Interval:
    """Widening must not carry a share past 0 or 1."""
    if ((resampled < 0) | (resampled > 1)).any() or math.isinf(interval.low):
        return interval
    return Interval(interval.value, max(0.0, interval.low), min(1.0, interval.high))
