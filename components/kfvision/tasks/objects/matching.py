"""Matches one image's detections to its truths as pycocotools does, for all thresholds and size bands at once.

Each pair of a band and a threshold is one bit of an integer, so a greedy pass serves them all.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

THRESHOLDS = np.linspace(0.5, 0.95, 10)
AT_50, AT_75 = 0, 5  # places in THRESHOLDS
CONFIDENT = 0.3  # the score from which a detection is drawn, and counts in an image's merit

# A row of scores holds arrays of these. `hits` and `ignored` have a bit for each band and threshold.
DETECTION = np.dtype([("class", "<i4"), ("rank", "<i4"), ("score", "<f8"), ("hits", "<i8"), ("ignored", "<i8")])
TRUTH = np.dtype([("class", "<i4"), ("ignored", "<i8")])

Overlaps = Callable[[NDArray[np.int64]], NDArray[np.float64]]  # of these detections, with every truth

_BAND = (1 << len(THRESHOLDS)) - 1
_CAP_PER_TRUTH = 2
_OVERLAPS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Rules:
    bands: dict[str, tuple[float, float]]  # by area; the first takes in all
    most_detections: int  # of one class in one image, unless it has more truths

    def caps(self, truths: NDArray[np.int64]) -> NDArray[np.int64]:
        """From the labels alone, so that any two models are scored under the same."""
        return np.where(truths <= self.most_detections, self.most_detections, _CAP_PER_TRUTH * truths)

    @cached_property
    def first_bits(self) -> NDArray[np.int64]:
        return 1 << len(THRESHOLDS) * np.arange(len(self.bands))

    @cached_property
    def reached(self) -> NDArray[np.int64]:
        """The bits of the lowest so many thresholds, in every band."""
        return np.asarray(((1 << np.arange(len(THRESHOLDS) + 1)) - 1) * self.first_bits.sum())

    def outside(self, areas: NDArray[np.float64]) -> NDArray[np.int64]:
        low, high = np.array(list(self.bands.values())).T
        return np.asarray(((areas[:, None] < low) | (areas[:, None] > high)) @ (self.first_bits * _BAND))


class Detections(NamedTuple):
    classes: Sequence[str]
    scores: NDArray[np.float64]
    areas: NDArray[np.float64]


class Truths(NamedTuple):
    classes: Sequence[str]
    areas: NDArray[np.float64]
    is_crowd: Sequence[bool]  # takes any number of detections
    is_ignored: Sequence[bool]  # neither a hit nor a miss


def match(found: Detections, truths: Truths, overlaps: Overlaps, rules: Rules) -> dict[str, Any]:
    """The image's row of scores. Arrays are bytes, which Arrow takes quickest."""
    names = {name: number for number, name in enumerate(sorted({*found.classes, *truths.classes}))}
    classes, true_classes = (np.array([names[name] for name in one.classes], np.int64) for one in (found, truths))
    order = np.lexsort((-found.scores, classes))
    ranks = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    caps = rules.caps(np.bincount(true_classes[~np.array(truths.is_crowd, bool)], minlength=len(names)))
    is_counted = ranks < caps[classes[order]]
    order, ranks = order[is_counted], ranks[is_counted]

    every = int(rules.reached[-1])
    ignored = np.where(np.array(truths.is_ignored, bool), every, rules.outside(truths.areas))
    hits, excused = np.zeros(len(order), np.int64), np.zeros(len(order), np.int64)
    taken, step = [0] * len(ignored), _OVERLAPS_AT_ONCE // max(1, len(ignored))
    for start in range(0, len(order), step):  # all of a dense image's overlaps would take gigabytes
        part = slice(start, start + step)
        own = np.where(classes[order[part], None] == true_classes, overlaps(order[part]), 0)
        hits[part], excused[part] = _greedy(own, taken, ignored.tolist(), truths.is_crowd, rules)

    detections = np.empty(len(order), DETECTION)
    detections["class"], detections["rank"], detections["score"] = classes[order], ranks, found.scores[order]
    detections["hits"], detections["ignored"] = hits, excused | (rules.outside(found.areas[order]) & ~hits)
    counted = np.empty(len(ignored), TRUTH)
    counted["class"], counted["ignored"] = true_classes, ignored
    return {
        "classes": "\n".join(names),
        "detections": detections.tobytes(),
        "truths": counted.tobytes(),
        "merit": _merit(detections, counted),
    }


def _greedy(
    overlaps: NDArray[np.float64], taken: list[int], ignored: list[int], is_crowd: Sequence[bool], rules: Rules
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each detection, where it took a truth that counts, and where an ignored one. It updates `taken`."""
    rows, columns = np.nonzero(overlaps >= THRESHOLDS[0])
    values = overlaps[rows, columns]
    order = np.lexsort((-columns, -values, rows))  # of equal overlaps, pycocotools takes the last
    bits = rules.reached[np.searchsorted(THRESHOLDS, values[order], "right")]
    pairs = list(zip(columns[order].tolist(), bits.tolist(), strict=True))
    hits, excused, start = np.zeros(len(overlaps), np.int64), np.zeros(len(overlaps), np.int64), 0
    for row, count in Counter(rows.tolist()).items():
        candidates, start, hit, excuse = pairs[start : start + count], start + count, 0, 0
        for truth, reached in candidates:
            won = reached & ~(hit | taken[truth] | ignored[truth])
            hit |= won
            taken[truth] |= won
        for truth, reached in candidates:
            won = reached & ignored[truth] & ~(hit | excuse | taken[truth])
            excuse |= won
            taken[truth] |= 0 if is_crowd[truth] else won
        hits[row], excused[row] = hit, excuse
    return hits, excused


def _merit(detections: NDArray[Any], truths: NDArray[Any]) -> float:
    """The F1 of the confident detections, over all thresholds."""
    sure = detections[detections["score"] >= CONFIDENT]
    hits, ignored = (int(np.bitwise_count(sure[name] & _BAND).sum()) for name in ("hits", "ignored"))
    things = len(THRESHOLDS) * (len(sure) + np.count_nonzero(truths["ignored"] & 1 == 0)) - ignored
    return float(2 * hits / things) if things else 1.0
