"""Each class's average precision and F1, as scikit-learn defines them, and the threshold with the best F1."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

DEFAULT_THRESHOLD = 0.5

_FEWEST_TO_CHOOSE_ON = 5  # samples with a class, and without it. A threshold that is fitted to fewer is mostly noise
_RESAMPLES_AT_ONCE = 100


class Ranking(NamedTuple):
    """One class in all samples. `weights` are (resamples, samples), and say how often each sample counts."""

    name: str
    is_present: NDArray[np.bool_]
    is_predicted: NDArray[np.bool_]
    scores: NDArray[np.float64]

    def figures(self) -> dict[str, float]:
        once, hits = np.ones((1, len(self.scores)), np.uint8), int((self.is_present & self.is_predicted).sum())
        present, predicted = int(self.is_present.sum()), int(self.is_predicted.sum())
        shares = {"precision": hits / max(1, predicted), "recall": hits / present, "f1": float(self.f1(once)[0])}
        return {"samples": present, "ap": float(self.ap(once)[0]), **shares}

    def ap(self, weights: NDArray[Any]) -> NDArray[np.float64]:
        """NaN for a resample without the class. Samples with equal scores are found together."""
        rows, order = np.flatnonzero(self.is_present), np.argsort(-self.scores)
        rows = rows[np.argsort(-self.scores[rows])]
        levels = np.unique(-self.scores[rows])
        taken, found = (
            _sums_up_to(weights[:, some], np.searchsorted(-self.scores[some], levels, "right"))
            for some in (order, rows)
        )
        return _share((np.diff(found, prepend=0) * found / np.maximum(taken, 1)).sum(1), found[:, -1], found[:, -1])

    def f1(self, weights: NDArray[Any]) -> NDArray[np.float64]:
        """NaN for a resample without the class."""
        kinds = self.is_present, self.is_predicted, self.is_present & self.is_predicted
        present, predicted, hits = (weights[:, kind].sum(1, np.int64) for kind in kinds)
        return _share(2 * hits, present + predicted, present)

    def best_threshold(self) -> float:
        """Halfway between two scores. Of equally good ones, it is the nearest to the default."""
        present = int(self.is_present.sum())
        if min(present, len(self.scores) - present) < _FEWEST_TO_CHOOSE_ON:
            return DEFAULT_THRESHOLD
        levels, level_of = np.unique(self.scores, return_inverse=True)
        taken, found = (np.bincount(level_of, counted)[::-1].cumsum()[::-1] for counted in (None, self.is_present))
        f1 = 2 * found / (present + taken)
        below = np.append(0, levels[:-1]).astype(np.float32)
        # A threshold is stored in float32, where halfway may round down to the lower score.
        thresholds = np.maximum((below + levels) / 2, np.nextafter(below, np.float32(1)))[f1 == f1.max()]
        return float(thresholds[np.abs(thresholds - DEFAULT_THRESHOLD).argmin()])


def by_class(scores: pa.Table) -> Iterator[Ranking]:
    """Those that a sample has, by name. One that the model does not know has the score 0 everywhere."""
    present, predicted = _rows_by_class(scores["labels"]), _rows_by_class(scores["predicted"])
    known = dict(zip((field.name for field in scores["scores"].type), scores["scores"].flatten(), strict=True))
    for name in sorted(present):
        marks = np.zeros((2, len(scores)), bool)
        marks[0, present[name]] = marks[1, predicted[name]] = True
        values = np.nan_to_num(known[name].to_numpy().astype(float)) if name in known else np.zeros(len(scores))
        yield Ranking(name, marks[0], marks[1], values)


def resampled_mean(scores: pa.Table, weights: NDArray[Any], figure: str) -> NDArray[np.float64]:
    """Of `ap` or `f1`, over the classes that each resample has."""
    parts = np.split(weights, range(_RESAMPLES_AT_ONCE, len(weights), _RESAMPLES_AT_ONCE))
    of_class = Ranking.ap if figure == "ap" else Ranking.f1
    figures = np.reshape(
        [np.concatenate([of_class(one, part) for part in parts]) for one in by_class(scores)], (-1, len(weights))
    )
    counts = np.isfinite(figures).sum(0)
    return _share(np.nansum(figures, 0), counts, counts)


def _rows_by_class(column: pa.ChunkedArray) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, names in enumerate(column.to_pylist()):
        for name in names:
            rows[name].append(row)
    return rows


def _sums_up_to(weights: NDArray[Any], ends: NDArray[np.intp]) -> NDArray[np.int64]:
    """Of each row's first so many weights. The ends rise strictly."""
    return np.add.reduceat(weights[:, : ends[-1]], np.append(0, ends[:-1]), 1, np.int64).cumsum(1)


def _share(part: NDArray[Any], whole: NDArray[Any], present: NDArray[Any]) -> NDArray[np.float64]:
    return np.where(present > 0, part / np.maximum(whole, 1), np.nan)
