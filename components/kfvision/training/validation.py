"""Scores the val split during training, each sample once, on any number of workers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from torch import nn

from kfvision.data.loading.feed import Feed, StepInput
from kfvision.data.loading.plan import MicroBatchPlan, PlannedSample, evaluation_batches
from kfvision.data.prepared.samples import Split
from kfvision.errors import Stopped
from kfvision.tasks.protocol import Method, Task, finite_figures
from kfvision.training.activity import VALIDATING
from kfvision.training.batch_norm import estimating_statistics
from kfvision.training.distributed import World
from kfvision.training.learner import Learner
from kfvision.training.selection import Weights

_ESTIMATING = "estimating BatchNorm's statistics"


class InferencePlan:
    """One worker's batches of these rows of a split, by their number."""

    def __init__(
        self, task: Task, method: Method, split: Split, rows: Sequence[int], batch_size: int, world: World
    ) -> None:
        self._task, self._method, self.split, self._rows = task, method, split, rows
        self.count = len(rows)  # on all workers
        batch_size = min(batch_size, task.files_at_once or batch_size)
        self.batches = evaluation_batches(self.count, batch_size, world.rank, world.size)

    def __call__(self, number: int) -> list[MicroBatchPlan]:
        rows = [
            row._replace(sample=row.sample._replace(extra=self._task.extra_of(row.sample.label)))
            for row in self.split.rows([self._rows[place] for place in self.batches[number]])
        ]
        return [MicroBatchPlan([PlannedSample(row, self._method.plan_inference(row.sample)) for row in rows])]


@dataclass(frozen=True)
class Validation:
    task: Task
    method: Method
    feed: Iterable[StepInput]
    count: int  # of the samples, on all workers
    statistics_feed: Feed  # training samples, for precise BatchNorm
    share_of_batch: float  # this worker's, of those
    learner: Learner
    world: World

    def run(self, should_stop: Callable[[], bool]) -> dict[Weights, dict[str, float]]:
        """The metrics of each kind of weights. If any worker is to stop, all raise Stopped."""
        try:
            if self.task.recipe.train.precise_bn_batches:
                self._estimate_statistics(should_stop)
            return self._score(should_stop)
        finally:
            self.learner.enter_training_mode(self.learner.model)

    def _estimate_statistics(self, should_stop: Callable[[], bool]) -> None:
        for model in self.learner.models.values():
            self.learner.enter_training_mode(model)
            self.learner.seed_dropout(0)
            self.world.activity.enter(_ESTIMATING)
            with estimating_statistics(model, self.world, self.share_of_batch):
                for inputs in self.statistics_feed:
                    if any(self.world.gather(should_stop())):
                        raise Stopped
                    self.world.activity.enter(_ESTIMATING)
                    for batch in inputs.micro_batches:
                        self.learner.loss_sums(model, batch)

    def _score(self, should_stop: Callable[[], bool]) -> dict[Weights, dict[str, float]]:
        world, models = self.world, self.learner.models
        for model in models.values():
            world.copy_from_main(model.eval().buffers())
        rows: dict[Weights, dict[int, Any]] = {kind: {} for kind in models}
        world.activity.enter(VALIDATING)
        for (batch,), numbers, _ in self.feed:
            if should_stop():
                break
            world.activity.enter(VALIDATING)
            for kind, model in models.items():
                predictions = self.learner.predict(model, batch)
                for number, sample, prediction in zip(numbers, batch.samples, predictions, strict=True):
                    rows[kind][number] = self.task.score(prediction, sample.label)

        shares, metrics = world.gather(rows), {}
        if not self.count:
            return {}
        for kind, model in models.items():
            scores = [row for _, row in sorted(item for share in shares for item in share[kind].items())]
            if len(scores) < self.count:  # a worker has left its loop to stop
                raise Stopped
            metrics[kind] = metrics_of(self.task, self.method, model, scores)
        return metrics


def metrics_of(task: Task, method: Method, model: nn.Module, scores: list[dict[str, Any]]) -> dict[str, float]:
    """Of all of val, on which the model is then calibrated."""
    table = pa.Table.from_pylist(scores)
    method.calibrate(model, table)
    return finite_figures(task.metrics(table)) | {"samples": len(scores)}
