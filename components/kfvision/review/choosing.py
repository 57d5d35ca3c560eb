"""Chooses files that a model is unsure of, and that are unlike each other."""

import heapq
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kfvision.review.two_samples import directions

_KEPT_FOR_EACH, _MOST_SPARE = 10, 20_000


class Candidate(NamedTuple):
    uncertainty: float
    key: bytes  # no two are equal. It breaks ties, and as a hash it does so at random
    features: NDArray[Any]  # empty if the model had nothing to look at


def choose(candidates: Iterable[Candidate], count: int) -> list[Candidate]:
    """In the order of choosing, whatever order they come in. Only the most uncertain are held in memory."""
    kept = heapq.nlargest(min(count * _KEPT_FOR_EACH, count + _MOST_SPARE), candidates, key=lambda one: one[:2])
    seen = [one for one in kept if len(one.features)]
    return [*_spread(seen, count), *(one for one in kept if not len(one.features))][:count]


def _spread(candidates: list[Candidate], count: int) -> list[Candidate]:
    """Each has the highest product of its uncertainty and its distance from the nearest that was chosen before."""
    if not candidates:
        return []
    points = directions(np.stack([one.features for one in candidates]))
    weights = np.array([one.uncertainty for one in candidates]).clip(min=1e-9)
    worth, rows = 2 * weights, []
    for _ in range(min(count, len(candidates))):
        rows.append(row := int(worth.argmax()))
        worth = np.minimum(worth, weights * (1 - points @ points[row]).clip(min=0))
        worth[row] = -1
    return [candidates[row] for row in rows]
