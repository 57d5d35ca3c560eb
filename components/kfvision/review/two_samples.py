"""Permutation tests of whether two sets of samples come from one source.

They assume no distribution. If the samples are exchangeable, a p-value is below any level at most that often.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

PERMUTATIONS = 4999

_AT_ONCE = 500
_Statistic = Callable[[NDArray[np.float32]], NDArray[Any]]  # for each row of weights, of which the two sides' sum to 0


def differing_column(first: NDArray[Any], second: NDArray[Any]) -> tuple[float, int]:
    """The p-value of the largest difference between the means of any column, and that column."""
    both = np.concatenate([first, second]).astype(np.float32)
    both = (both - both.mean(0)) / np.maximum(both.std(0), 1e-12)
    column = int(np.abs(both[: len(first)].mean(0) - both[len(first) :].mean(0)).argmax())
    return _p_value(lambda weights: np.abs(weights @ both).max(1), len(first), len(second)), column


def differing_ranks(first: NDArray[Any], second: NDArray[Any]) -> tuple[float, int]:
    """Likewise for ranks, which a few extreme values cannot sway."""
    from scipy.stats import rankdata

    ranks = rankdata(np.concatenate([first, second]), axis=0)
    return differing_column(ranks[: len(first)], ranks[len(first) :])


def maximum_mean_discrepancy(first: NDArray[Any], second: NDArray[Any]) -> float:
    """The p-value of Gretton et al.'s test, with a Gaussian kernel as wide as the median distance."""
    both = directions(np.concatenate([first, second]))
    squared = np.maximum(2 - 2 * both @ both.T, 0)
    kernel = np.exp(-squared / max(float(np.median(squared)), 1e-6))
    kernel -= kernel.mean()  # changes no statistic, and keeps float32 exact enough
    return _p_value(lambda weights: ((weights @ kernel) * weights).sum(1), len(first), len(second))


def directions(features: NDArray[Any], centre: NDArray[Any] | None = None) -> NDArray[np.float32]:
    """Rows of length 1, as seen from the centre or else from their mean."""
    centred = features.astype(np.float32)
    centred -= centred.mean(0) if centre is None else centre
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12))


def _p_value(statistic: _Statistic, first: int, second: int) -> float:
    random, weights = np.random.default_rng(0), np.repeat(np.array([1 / first, -1 / second], "f4"), [first, second])
    (observed,), as_large = statistic(weights[None]), 0
    least = observed - 1e-4 * abs(observed) - 1e-7  # a tie must count, whatever the rounding
    for start in range(0, PERMUTATIONS, _AT_ONCE):
        shuffled = random.permuted(np.tile(weights, (min(_AT_ONCE, PERMUTATIONS - start), 1)), axis=1)
        as_large += int((statistic(shuffled) >= least).sum())
    return (1 + as_large) / (1 + PERMUTATIONS)
