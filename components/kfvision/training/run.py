"""Puts together the parts that the loop calls, and turns their end state into a bundle."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import torch

from kfvision import __version__
from kfvision.datasets.manifest import Dataset, Split
from kfvision.errors import KfvisionError
from kfvision.loading.feed import Feed, Loaded
from kfvision.loading.plan import TrainingOrder, plan_step
from kfvision.machine import usable_cores
from kfvision.release.tensors import is_finite, write_bundle
from kfvision.tasks import task_from_record
from kfvision.training.checkpoints import Checkpoints
from kfvision.training.choices import settle_choices
from kfvision.training.folder import TrainingFolder
from kfvision.training.journal import Journal
from kfvision.training.learner import Learner
from kfvision.training.optimization import Schedule
from kfvision.training.validation import Validation
from kfvision.training.world import World
from kfvision.workspace import Workspace

_BATCHES_AHEAD = 3


class Run:
    def __init__(self, folder: TrainingFolder, world: World) -> None:
        self.folder, self.world, self.job = folder, world, folder.read_job()
        workspace = Workspace.holding(folder.store)
        self.task = task_from_record(self.job.recipe)
        self.dataset = Dataset(workspace.dataset(self.job.dataset_id))
        self.method = self.task.method(self.dataset.classes)
        recipe = self.task.recipe
        self.choices = settle_choices(recipe, folder, world)

        self.train_split, val_split = self.dataset.split("train"), self.dataset.split("val")
        self.order = TrainingOrder(len(self.train_split), recipe.train.batch_size, recipe.train.seed)
        self.slots = self.order.slots(world.rank, world.size)
        warmup_steps = self.order.steps_in(recipe.schedule.warmup_epochs)
        self.schedule = Schedule(recipe.schedule.name, recipe.optimizer.lr, warmup_steps, self.job.steps)
        # On a CPU the step already uses every core, and loading beside it would only get in its way.
        self._ahead = 0 if world.device.type == "cpu" else _BATCHES_AHEAD
        self._validation = Validation(self.task, self.method, val_split, self._feed(val_split), world, self._ahead)

        torch.manual_seed(recipe.train.seed)
        weights = workspace.weights().local_path(self.job.starting_weights) if self.job.starting_weights else None
        self.learner = Learner(self.method, self.method.build_model(weights), recipe, self.choices, world)
        self.checkpoints = Checkpoints(folder.checkpoints, self.learner.model, self.learner.optimizer)
        self.journal = Journal(self.checkpoints.restore(), world, recipe.train.batch_size)
        self.resumed_from_step = self.journal.history.step

    def batches(self, steps: range) -> Iterator[Loaded]:
        plans = (plan_step(self.train_split, self.order, step, self.slots, self.method.plan_training) for step in steps)
        return self._feed(self.train_split).batches(plans, self._ahead)

    def ends_epoch(self, step: int) -> bool:
        return int(self.order.epochs_after(step)) > int(self.order.epochs_after(step - 1))

    def save_checkpoint(self) -> None:
        self.journal.record_losses()  # raises on a loss that is not finite
        if self.world.is_main and self.journal.history.step > self.resumed_from_step:
            self.checkpoints.save(self.journal.history, self.dataset.classes)
        self.journal.restart_clock()

    def validate(self, should_stop: Callable[[], bool]) -> None:
        self.journal.record_losses()
        if metrics := self._validation.run(self.learner, should_stop):
            self.journal.record_metrics(metrics)
        self.journal.restart_clock()

    def write_bundle(self) -> dict[str, Any]:
        """Gives the training's result."""
        history, weights = self.journal.history, self.learner.model.state_dict()
        if not is_finite(weights):
            raise KfvisionError("The last step left weights that are not finite. Lower optimizer.lr.")
        lineage = {
            "training_id": self.job.id,
            "dataset_id": self.job.dataset_id,
            "starting_weights_sha256": self.job.starting_weights_sha256,
            "kfvision_version": __version__,
        }
        bundle = write_bundle(
            self.folder.bundle, weights, self.job.recipe, self.dataset.classes, self.train_split.keys, lineage
        )
        return {
            "id": self.job.id,
            "steps": history.step,
            "resumed_from_step": self.resumed_from_step,
            "weights_sha256": bundle.weights_sha256,
            "plan_sha256": history.plan_sha256,
            "samples_per_second": round(history.step * self.order.batch_size / history.seconds, 1),
            "val_metrics": {
                name.removeprefix("val_"): value for name, value in self.journal.latest().items() if name[:4] == "val_"
            },
            "workers": self.world.size,
            "device": self.world.device.type,
            **asdict(self.choices),
        }

    def _feed(self, split: Split) -> Feed:
        loader, device = self.choices.loader, self.world.device
        # On a CPU, torch's own threads already share each resize.
        is_inline = device.type == "cpu" and loader == "torch"
        threads = 1 if is_inline else max(1, usable_cores() // self.world.workers_on_node)
        return Feed(split, loader, self.task.recipe.data.interpolation, device, threads)
