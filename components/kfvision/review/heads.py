"""What a head on frozen features says of each row, when it is fitted to the labels of all other groups.

The head is kernel ridge regression. Leaving a group out of it has a closed form, so one fit serves for all groups, a
rare class loses no more than it must, and the cost hardly grows with the number of classes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from kfvision import progress

Matrix = NDArray[np.floating[Any]]

_LANDMARKS = 2560  # the rows that the kernel is measured against: memory grows with their square
_ROWS_AT_ONCE = 2048
_SHARPNESS = 1.0  # the kernel falls to exp(-this) at the mean squared distance between two rows
_JITTER = 1e-4  # identical landmarks would make the system singular


def left_out_scores(
    features: Matrix, targets: sparse.csr_array, groups: NDArray[np.integer[Any]], penalty: float
) -> Matrix:
    """Estimates of `targets`, which has a column of 0 and 1 for each class. `groups` has a number for each row."""
    kernel, parts = _Kernel(features), list(_whole_groups(groups))
    system = penalty * kernel.of(kernel.landmarks)
    system[np.diag_indices_from(system)] += _JITTER
    moments, scores = np.zeros((len(system), targets.shape[1])), np.empty(targets.shape, np.float32)
    with progress.Bar("Cross-validating", 2 * len(features), "rows") as bar:
        for rows in parts:
            similarities = kernel.of(features[rows])
            system += similarities.T @ similarities
            moments += (targets[rows].T @ similarities).T
            bar.advance(len(rows))
        factor = linalg.cholesky(system, lower=True)
        weights = linalg.solve_triangular(factor, moments, lower=True)
        for rows in parts:
            whitened = linalg.solve_triangular(factor, kernel.of(features[rows]).T, lower=True, check_finite=False).T
            own = targets[rows].toarray()
            scores[rows] = own - _left_out_errors(whitened, own - whitened @ weights, groups[rows])
            bar.advance(len(rows))
    return scores


class _Kernel:
    """Gaussian, plus a constant that stands for the intercept."""

    def __init__(self, features: Matrix) -> None:
        chosen = np.random.default_rng(0).permutation(len(features))[:_LANDMARKS]
        self.landmarks = features[np.sort(chosen)].astype(np.float32)
        self._mean, self._scale = self.landmarks.mean(0), np.sqrt(2 * self.landmarks.var(0).sum() / _SHARPNESS) or 1
        self._scaled = (self.landmarks - self._mean) / self._scale

    def of(self, features: Matrix) -> NDArray[np.float64]:
        scaled = (features.astype(np.float32) - self._mean) / self._scale
        closeness = 2 * scaled @ self._scaled.T - np.square(scaled).sum(1)[:, None] - np.square(self._scaled).sum(1)
        return np.asarray(np.exp(closeness), np.float64) + 1


def _whole_groups(groups: NDArray[np.integer[Any]]) -> Iterator[NDArray[np.intp]]:
    """The rows in parts, sorted by group. No group is divided."""
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order])) + 1
    _, firsts = np.unique(starts // _ROWS_AT_ONCE, return_index=True)
    yield from np.split(order, [start for start in starts[firsts] if start >= _ROWS_AT_ONCE])


def _left_out_errors(whitened: Matrix, errors: Matrix, groups: NDArray[np.integer[Any]]) -> Matrix:
    """From the errors of the fit to all rows. The hat matrix is `whitened @ whitened.T`."""
    _, starts, sizes = np.unique(groups, return_index=True, return_counts=True)
    left_out: Matrix = errors / (1 - np.einsum("ij,ij->i", whitened, whitened))[:, None]
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        rows = slice(start, start + size)
        own, width = whitened[rows], whitened.shape[1]
        if size <= width:
            left_out[rows] = np.linalg.solve(np.eye(size) - own @ own.T, errors[rows])
        else:  # the same by Woodbury's identity, with the smaller matrix
            left_out[rows] = errors[rows] + own @ np.linalg.solve(np.eye(width) - own.T @ own, own.T @ errors[rows])
    return left_out
