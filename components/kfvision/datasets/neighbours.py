"""The nearest of many points, in about the time of a sort."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
_LEAF = 4096  # up to this many are all compared
_TREES = 6
_CHUNK = 1024


def nearest(points: NDArray[np.uint8], asked: Rows, among: Rows, count: int) -> Rows:
    """For each row in `asked`, up to `count` other rows in `among`. -1 fills the places that are left.

    Many points are first halved again and again along random directions. One tree may part two neighbours, but
    hardly all do. The seed is fixed, so the answer follows from the arguments.
    """
    found, distances = np.full((len(asked), count), -1), np.full((len(asked), count), np.inf, np.float32)
    random = np.random.RandomState(0)
    for _ in range(1 if min(len(asked), len(among)) <= _LEAF else _TREES):
        for places, leaf in _leaves(points, asked, np.arange(len(asked)), among, random):
            for few in _chunks(places):
                for rows in _chunks(leaf):
                    _keep_nearer(found, distances, few, rows, _distances(points, asked[few], rows))
    return np.where(np.isfinite(distances), found, -1)


def _leaves(
    points: NDArray[np.uint8], asked: Rows, places: Rows, among: Rows, random: np.random.RandomState
) -> Iterator[tuple[Rows, Rows]]:
    if min(len(places), len(among)) <= _LEAF:
        yield places, among
        return
    direction = random.choice(np.array([-1, 1], np.float32), points.shape[1])
    rows = np.concatenate([asked[places], among])
    along = np.concatenate([points[some] @ direction for some in _chunks(rows)])
    is_low = np.zeros(len(rows), bool)
    is_low[np.lexsort((rows, along))[: len(rows) // 2]] = True
    for side in (is_low, ~is_low):
        yield from _leaves(points, asked, places[side[: len(places)]], among[side[len(places) :]], random)


def _distances(points: NDArray[np.uint8], first: Rows, second: Rows) -> NDArray[np.float32]:
    """Squared. Whole numbers near the centre keep the sums of look-alikes exact, and so equal on every machine."""
    centre = points[second].mean(0).round().astype(np.float32)
    left, right = points[first] - centre, points[second] - centre
    squared: NDArray[np.float32] = np.square(left).sum(1)[:, None] + np.square(right).sum(1) - 2 * left @ right.T
    squared[first[:, None] == second] = np.inf
    return squared


def _keep_nearer(
    found: Rows, distances: NDArray[np.float32], places: Rows, rows: Rows, new: NDArray[np.float32]
) -> None:
    count = found.shape[1]
    best = np.argpartition(new, min(count, len(rows)) - 1, 1)[:, :count]
    new_rows, new = rows[best], np.take_along_axis(new, best, 1)
    new[(new_rows[:, :, None] == found[places, None]).any(2)] = np.inf  # an earlier tree found them
    both_rows, both = np.hstack([found[places], new_rows]), np.hstack([distances[places], new])
    order = np.lexsort((both_rows, both))[:, :count]
    found[places], distances[places] = np.take_along_axis(both_rows, order, 1), np.take_along_axis(both, order, 1)


def _chunks(rows: Rows) -> list[Rows]:
    return [rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK)]
