"""Scores the val split during training, each sample once, on any number of workers."""

from collections.abc import Callable

import pyarrow as pa

from kfvision.datasets.manifest import Split
from kfvision.loading.feed import Feed
from kfvision.loading.plan import Planned, evaluation_batches
from kfvision.tasks.protocol import Method, Task
from kfvision.training.learner import Learner
from kfvision.training.world import World


class Validation:
    def __init__(self, task: Task, method: Method, split: Split, feed: Feed, world: World, ahead: int) -> None:
        self._task, self._method, self._split, self._feed = task, method, split, feed
        self._world, self._ahead = world, ahead

    def run(self, learner: Learner, should_stop: Callable[[], bool]) -> dict[str, float]:
        """The metrics, or none if there is no val split or a stop cut the pass short."""
        world, rows = self._world, []
        batch_size = max(1, self._task.recipe.train.batch_size // world.size)
        batches = evaluation_batches(len(self._split), batch_size, world.rank, world.size)
        learner.enter_evaluation_mode()
        for batch, numbers in self._feed.batches(map(self._plan, batches), self._ahead):
            if should_stop():
                break
            for number, sample, prediction in zip(numbers, batch.samples, learner.predict(batch), strict=True):
                rows.append((number, self._task.score(prediction, sample.label)))
        learner.enter_training_mode()

        scores = [row for _, row in sorted(item for share in world.gather(rows) for item in share)]
        if not scores or len(scores) < len(self._split):
            return {}
        metrics = self._task.metrics(pa.Table.from_pylist(scores)) | {"samples": len(scores)}
        return {f"val_{name}": value for name, value in metrics.items()}

    def _plan(self, numbers: range) -> list[Planned]:
        return [Planned(row, self._method.plan_inference(row.sample)) for row in self._split.rows(numbers)]
