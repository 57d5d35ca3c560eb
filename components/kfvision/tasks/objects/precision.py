"""COCO's average precision and recall from rows of matches, with each image taken any number of times."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.tasks.objects.matching import DETECTION, THRESHOLDS, TRUTH

_RECALL_POINTS = np.linspace(0, 1, 101)
_EVERY = range(len(THRESHOLDS))
_MOST_CELLS = 8_000_000  # of the arrays that hold resamples side by side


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
