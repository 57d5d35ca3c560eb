"""From scores to decisions: how often a score is right on val, and the threshold that reaches a precision."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kfvision.errors import InputError
from kfvision.inference.bundle import CALIBRATION, DECISION, Bundle
from kfvision.storage import Store
from kfvision.storage.records import read_record, write_record
from kfvision.tasks.protocol import Prediction, Task

ADDED_KEYS = "confidence", "accepted"

_BOUND_LEVEL = 0.05
_MOST_POINTS = 1000
_LEAST_SCORE = 1e-7  # float32 tells no score apart that is closer to 1


class Point(NamedTuple):
    """Of the precision curve."""

    score: float
    accepted: float  # the claims on val with at least this score. Those of a group's samples count for a share each
    right: float  # of those


@dataclass(frozen=True)
class Threshold:
    precision: float | None  # the one that was asked for. None: this is the default
    threshold: float | None  # None: no score reaches the precision, so nothing is accepted
    val_precision: float | None
    val_recall: float | None
    note: str


@dataclass(frozen=True)
class Calibration:
    slope: float  # confidence = sigmoid(slope * logit(score) + intercept)
    intercept: float
    curve: list[Point]  # from the highest score down
    truths: float  # the labelled things in val, counted likewise
    samples: int  # or groups

    @classmethod
    def fit(
        cls, judged: Sequence[tuple[float, bool]], truths: float, samples: int, weights: Sequence[float] = ()
    ) -> Self:
        """`judged` has each claim's score, and whether it is right. It is not empty. A claim's usual weight is 1."""
        rows = np.column_stack([np.array(judged), weights or np.ones(len(judged))])
        scores, is_right, weighed = rows[np.argsort(-rows[:, 0])].T
        ends = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))  # equal scores are accepted together
        if len(ends) > _MOST_POINTS:
            ends = ends[np.unique(np.geomspace(1, len(ends), _MOST_POINTS).round().astype(int)) - 1]
        points = np.column_stack([scores, weighed.cumsum(), (weighed * is_right).cumsum()])[ends]
        return cls(*_platt_scaling(scores, is_right, weighed), list(map(Point._make, points.tolist())), truths, samples)

    @classmethod
    def read(cls, store: Store) -> Self | None:
        if not store.exists(CALIBRATION):
            return None
        record = read_record(store, CALIBRATION, "calibration")
        record["curve"] = [Point(*point) for point in record["curve"]]
        return cls(**record)

    def write(self, store: Store) -> None:
        write_record(store, CALIBRATION, "calibration", asdict(self))

    def confidence(self, score: float) -> float:
        score = min(max(score, _LEAST_SCORE), 1 - _LEAST_SCORE)
        return round((1 + math.tanh((self.slope * math.log(score / (1 - score)) + self.intercept) / 2)) / 2, 6)

    def best_f1(self) -> Threshold:
        point = max(self.curve, key=lambda point: point.right / (point.accepted + self.truths))
        return self._at(point, None, "which has the best F1 on val")

    def reaching(self, precision: float) -> Threshold:
        """The lowest score whose Clopper-Pearson bound reaches it."""
        from scipy.special import betaincinv

        _, accepted, right = np.array(self.curve).T
        bounds = np.nan_to_num(betaincinv(right, accepted - right + 1, _BOUND_LEVEL))
        if len(reached := np.flatnonzero(bounds >= precision)):
            return self._at(self.curve[reached[-1]], precision, f"for a precision of {precision:g}")
        most = math.floor(bounds.max() * 1000) / 1000
        note = (
            f"No threshold reaches a precision of {precision:g}, so nothing is accepted. "
            f"The most that {self.samples:,} val samples or groups can show for this model is {most:g}. "
            "Lower decide.precision, raise data.val_share, or improve the model."
        )
        return Threshold(precision, None, None, None, note)

    def _at(self, point: Point, precision: float | None, why: str) -> Threshold:
        on_val = point.right / point.accepted, point.right / max(1, self.truths)
        note = "Scores from {:.4g} are accepted, {}. On val: precision {:.3f}, recall {:.3f}."
        return Threshold(precision, point.score, *on_val, note.format(point.score, why, *on_val))


def choose_threshold(task: Task, calibration: Calibration | None, precision: float | None) -> Threshold | None:
    """None if predictions are to say nothing about acceptance."""
    if precision is None:
        return calibration.best_f1() if calibration and task.has_default_threshold else None
    if calibration is None:
        note = (
            "There is no answer on val to find a threshold with, so nothing is accepted. Raise data.val_share. "
            "If this run was skipped for a model of release 0.1.0, run it with retrain.min_changed=1."
        )
        return Threshold(precision, None, None, None, note)
    return calibration.reaching(precision)


def check_can_decide(task: Task) -> None:
    if task.recipe.decide.precision is not None and not task.makes_claims:
        raise InputError(
            f"decide.precision is set, but the task '{task.recipe.task}' has no scores that are right or wrong. "
            "Remove the key."
        )


class Decision:
    """Adds `confidence` and `accepted` to a model's predictions."""

    def __init__(self, task: Task, calibration: Calibration | None, threshold: Threshold | None) -> None:
        self._task, self._calibration, self.threshold = task, calibration, threshold

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """With the threshold that was stored with the version, or else the task's default."""
        calibration, stored = Calibration.read(bundle.store), None
        if bundle.store.exists(DECISION):
            stored = read_record(bundle.store, DECISION, "decision")["threshold"]
        threshold = Threshold(**stored) if stored else choose_threshold(bundle.task, calibration, None)
        return cls(bundle.task, calibration, threshold)

    def apply(self, prediction: Prediction) -> Prediction:
        """In place."""
        for claim in self._task.claims(prediction):
            if self._calibration:
                claim["confidence"] = self._calibration.confidence(claim["score"])
            if self.threshold:
                least = self.threshold.threshold
                claim["accepted"] = least is not None and claim["score"] >= least
        return prediction


def write_decision(store: Store, threshold: Threshold | None) -> None:
    write_record(store, DECISION, "decision", {"threshold": threshold and asdict(threshold)})


def without_decision(task: Task, prediction: Prediction) -> Prediction:
    """In place."""
    for claim in task.claims(prediction):
        for key in ADDED_KEYS:
            claim.pop(key, None)
    return prediction


def _platt_scaling(scores: NDArray[Any], is_right: NDArray[Any], weights: NDArray[Any]) -> tuple[float, float]:
    """Platt's softened targets keep it finite where all are right. A higher score never has a lower confidence."""
    from scipy.optimize import minimize
    from scipy.special import expit, logit

    logits, right = logit(scores.clip(_LEAST_SCORE, 1 - _LEAST_SCORE)), weights @ is_right
    targets = np.where(is_right, (right + 1) / (right + 2), 1 / (weights.sum() - right + 2))

    def loss(line: NDArray[Any]) -> tuple[float, NDArray[Any]]:
        fitted = line[0] * logits + line[1]
        errors = weights * (expit(fitted) - targets)
        return weights @ (np.logaddexp(0, fitted) - targets * fitted), np.array([errors @ logits, errors.sum()])

    slope, intercept = minimize(loss, [1.0, 0.0], jac=True, bounds=[(0, None), (None, None)]).x
    return float(slope), float(intercept)
