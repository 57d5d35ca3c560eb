"""The paired bootstrap: both models are scored on the same resamples of the test samples."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.tasks.protocol import Task

_QUICK_RESAMPLES, _RESAMPLES = 20_000, 1000
_MOST_KINDS = 64


class Interval(NamedTuple):
    """Each bound holds at the stated confidence."""

    value: float
    low: float
    high: float


class Paired(NamedTuple):
    challenger: Interval
    champion: Interval
    gain: Interval


def paired_bootstrap(task: Task, challenger: pa.Table, champion: pa.Table, confidence: float) -> Paired:
    """Of the main metric. The tables' rows are the same samples. It is seeded, so a retry decides alike."""
    metric, random, tables = task.main_metric, np.random.default_rng(0), (challenger, champion)
    if metric in task.mean_metrics:
        resampled = _resampled_means(np.stack([table[metric].to_numpy() for table in tables], 1).astype(float), random)
    else:
        draws = (random.integers(len(champion), size=len(champion)) for _ in range(_RESAMPLES))
        weights = np.stack([np.bincount(rows, minlength=len(champion)).astype(np.uint8) for rows in draws])
        resampled = np.stack([_resampled(task, table, weights) for table in tables], 1)
    ours, theirs = (float(task.metrics(table)[metric]) for table in tables)

    def interval(value: float, values: NDArray[np.float64]) -> Interval:
        low = np.nanquantile(values, 1 - confidence, method="lower")
        return Interval(value, float(low), float(np.nanquantile(values, confidence, method="higher")))

    gains = np.round(resampled[:, 0] - resampled[:, 1], 12)  # a tie must not pass for a gain
    return Paired(interval(ours, resampled[:, 0]), interval(theirs, resampled[:, 1]), interval(ours - theirs, gains))


def _resampled(task: Task, scores: pa.Table, weights: NDArray[np.uint8]) -> NDArray[np.float64]:
    if (quick := task.resampled(scores, weights, task.main_metric)) is not None:
        return quick
    rows = np.arange(len(scores))
    return np.array([task.metrics(scores.take(rows.repeat(counts)))[task.main_metric] for counts in weights])


def _resampled_means(pairs: NDArray[np.float64], random: np.random.Generator) -> NDArray[np.float64]:
    """Hits and misses make only four kinds of pair, so a resample is just a count of each."""
    kinds, counts = np.unique(pairs, axis=0, return_counts=True)
    if len(kinds) <= _MOST_KINDS:
        return np.asarray(random.multinomial(len(pairs), counts / len(pairs), _QUICK_RESAMPLES) @ kinds / len(pairs))
    return np.array([pairs[random.integers(len(pairs), size=len(pairs))].mean(0) for _ in range(_RESAMPLES)])
