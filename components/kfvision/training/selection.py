"""A training's history, and what follows from it: the best validation, and when to stop early."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

from kfvision.errors import InputError
from kfvision.tasks.protocol import Task

Weights = Literal["raw", "ema"]


class Validated(TypedDict):
    step: int
    seconds: float  # of the history, at that step
    metrics: dict[Weights, dict[str, float]]  # empty without a val split


@dataclass
class History:
    """How far a training has come: the part of a checkpoint that is not tensors."""

    step: int = 0
    plan_sha256: str = hashlib.sha256().hexdigest()
    seconds: float = 0.0  # spent in steps and waiting for their data, over all attempts
    waited_s: float = 0.0  # of those, for data: between each two points of the curves, on the worst worker
    validations: list[Validated] = field(default_factory=list)
    probe: dict[str, Any] | None = None  # what the result says of it

    @property
    def wait_share(self) -> float:
        return self.waited_s / self.seconds if self.seconds else 0

    @property
    def is_validated(self) -> bool:
        return bool(self.validations) and self.validations[-1]["step"] == self.step

    def record_step(self, keys: bytes) -> None:
        self.step += 1
        self.plan_sha256 = hashlib.sha256(bytes.fromhex(self.plan_sha256) + keys).hexdigest()


class ValScore(NamedTuple):
    step: int
    weights: Weights
    score: float  # higher is better


class ModelSelection:
    """A metric written with a leading minus is better when it is lower."""

    def __init__(self, task: Task) -> None:
        self._recipe = recipe = task.recipe
        balanced_metric = task.balanced_metric if recipe.train.balance == "classes" else None
        self.metric = recipe.select.metric or balanced_metric or task.main_metric
        may_peak_early = recipe.early_stop.patience is not None or recipe.has_probe()
        self.takes_best = recipe.select.step == "best" or (recipe.select.step == "auto" and may_peak_early)
        for key, names in (("select.metric", [self.metric]), ("checkpoint.best_by", recipe.checkpoint.best_by)):
            for name in names:
                if name.removeprefix("-") not in task.metric_names:
                    raise InputError(f"{key} names '{name}', but the metrics are: {', '.join(task.metric_names)}.")
                if name in task.lower_is_better:
                    raise InputError(f"{key} is '{name}', an error, so the worst step would win. Write -{name}.")

    def keys_that_need_val(self) -> list[str]:
        recipe = self._recipe
        needs = {
            "early_stop.patience": recipe.early_stop.patience,
            "select.step": recipe.select.step == "best",
            "checkpoint.best_by": recipe.checkpoint.best_by,
            "schedule.name": recipe.schedule.name.lower() == "reducelronplateau",
        }
        return [key for key, is_needed in needs.items() if is_needed]

    def scores(self, validations: Sequence[Validated], metric: str | None = None) -> list[ValScore]:
        """The better weights of each validation, in order."""
        metric, wanted = metric or self.metric, self._recipe.select.weights
        sign, name = -1 if metric.startswith("-") else 1, metric.removeprefix("-")
        found = []
        for validation in validations:
            scores = {kind: sign * values[name] for kind, values in validation["metrics"].items() if name in values}
            if scores:
                kind = wanted if wanted in scores else max(sorted(scores), key=lambda kind: scores[kind])
                found.append(ValScore(validation["step"], kind, scores[kind]))
        return found

    def ranking(self, validations: Sequence[Validated], metric: str | None = None) -> list[ValScore]:
        """The best first, and of equals the earliest."""
        return sorted(self.scores(validations, metric), key=lambda one: -one.score)

    def best_steps(self, validations: Sequence[Validated]) -> set[int]:
        metrics = (self.metric, *self._recipe.checkpoint.best_by)
        return {best.step for metric in metrics for best in self.ranking(validations, metric)[:1]}

    def has_stalled(self, validations: Sequence[Validated]) -> bool:
        section = self._recipe.early_stop
        if section.patience is None:
            return False
        to_beat, misses = float("-inf"), 0
        for one in self.scores(validations):
            if one.score > to_beat:
                to_beat, misses = one.score + section.min_gain, 0
            else:
                misses += 1
        return misses >= section.patience
