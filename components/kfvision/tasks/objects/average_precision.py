"""COCO's average precision and recall, with each image taken any number of times.

`match` pairs one image's detections with its truths as pycocotools does. Each pair of a size band and a threshold is
one bit of an integer, so one greedy pass serves them all. The other functions work on the rows that it gives.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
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

_RECALL_POINTS = np.linspace(0, 1, 101)
_EVERY = range(len(THRESHOLDS))
_MOST_CELLS = 8_000_000  # of the arrays that hold resamples side by side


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


class ClassMatches(NamedTuple):
    name: str
    detections: NDArray[Any]  # the highest score first
    detection_rows: NDArray[np.int64]
    truths: NDArray[Any]
    truth_rows: NDArray[np.int64]

    def rows_of_truths(self, band: int) -> NDArray[np.int64]:
        return np.asarray(self.truth_rows[self.truths["ignored"] >> band * len(THRESHOLDS) & 1 == 0])

    def precisions(self, band: int, weights: NDArray[Any], thresholds: Sequence[int] = _EVERY) -> NDArray[np.float64]:
        """(thresholds, resamples) for `weights` of (resamples, rows). NaN where a resample has no truth."""
        totals = weights[:, self.rows_of_truths(band)].sum(1, dtype=np.float64)[:, None]
        result = np.zeros((len(thresholds), len(weights)))
        all_weights = weights[:, self.detection_rows]
        so_far = all_weights.cumsum(1, dtype=np.int32)
        for at, threshold in enumerate(thresholds):
            bit = 1 << band * len(THRESHOLDS) + threshold
            hits, ignored = (np.flatnonzero(self.detections[name] & bit) for name in ("hits", "ignored"))
            if not len(hits):
                break
            # Precision rises only at a hit, so the other detections need only be counted.
            tried = so_far[:, hits]
            if len(ignored):
                passed = np.pad(all_weights[:, ignored], ((0, 0), (1, 0))).cumsum(1, dtype=np.int32)
                tried -= passed[:, np.searchsorted(ignored, hits)]
            right = all_weights[:, hits].cumsum(1, dtype=np.int32)
            best_from_here = np.maximum.accumulate((right / np.maximum(tried, 1))[:, ::-1], 1)[:, ::-1]
            points = np.searchsorted(_RECALL_POINTS, right / np.maximum(totals, 1), "right")
            result[at] = (np.diff(points, prepend=0) * best_from_here).sum(1) / len(_RECALL_POINTS)
        return np.where(totals.T > 0, result, np.nan)

    def recalls(self, band: int, most_detections: int | None = None) -> NDArray[np.float64]:
        """For each threshold. With no `most_detections`, under the cap that the images were matched with."""
        hits = self.detections["hits"][self.detections["rank"] < (most_detections or np.inf)] >> band * len(THRESHOLDS)
        counts = (hits[hits != 0, None] >> np.arange(len(THRESHOLDS)) & 1).sum(0)
        return np.asarray(counts / (len(self.rows_of_truths(band)) or np.nan))


def by_class(scores: pa.Table) -> list[ClassMatches]:
    """Those that have truths. Of equal scores, the earlier row's detection comes first."""
    own_names = [names.split("\n") for names in scores["classes"].to_pylist()]
    numbers = {name: number for number, name in enumerate(sorted({name for own in own_names for name in own}))}
    shared = np.array([numbers[name] for own in own_names for name in own], np.int64)
    starts = np.cumsum([0, *map(len, own_names)])

    def unpack(column: str, kind: np.dtype[Any]) -> Iterator[tuple[NDArray[Any], NDArray[np.int64]]]:
        cells = scores[column].to_pylist()
        values = np.frombuffer(b"".join(cells), kind)
        rows = np.arange(len(cells)).repeat([len(cell) // kind.itemsize for cell in cells])
        classes = shared[starts[rows] + values["class"]]
        order = np.lexsort((-values["score"], classes) if kind == DETECTION else (classes,))
        for places in np.split(order, np.searchsorted(classes[order], range(1, len(numbers)))):
            yield values[places], rows[places]

    parts = zip(numbers, unpack("detections", DETECTION), unpack("truths", TRUTH), strict=False)
    classes = (ClassMatches(name, *found, *truths) for name, found, truths in parts)
    return [one for one in classes if len(one.rows_of_truths(0))]


def resampled_ap(scores: pa.Table, weights: NDArray[Any], thresholds: Sequence[int]) -> NDArray[np.float64]:
    sums, counts = np.zeros(len(weights)), np.zeros(len(weights))
    for one in by_class(scores):
        step = max(1, _MOST_CELLS // (len(one.detections) + len(one.truths)))
        values = np.concatenate(
            [one.precisions(0, weights[at : at + step], thresholds).mean(0) for at in range(0, len(weights), step)]
        )
        sums += np.nan_to_num(values)
        counts += np.isfinite(values)
    return sums / np.where(counts, counts, np.nan)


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
