"""Puts together the parts that the loop calls."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace

import torch

from kfvision.data.loading.feed import Feed, Loading, StepInput
from kfvision.data.loading.plan import StepPlan, TrainingOrder
from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import KfvisionError
from kfvision.inference.bundle import write_trained_keys
from kfvision.recipe.schema import MixSection
from kfvision.tasks import task_from_record
from kfvision.training.activity import SAVING
from kfvision.training.auto_settings import resolve_settings, set_kernel_rules
from kfvision.training.checkpoint_files import read_checkpoint
from kfvision.training.checkpoints import Checkpoints, load_state, state_record, state_tensors
from kfvision.training.distributed import Agreement, World
from kfvision.training.fine_tuning import LoadedWeights, freeze_layers, inherited_keys, load_starting_weights
from kfvision.training.intervals import Intervals
from kfvision.training.learner import Learner
from kfvision.training.lr_schedule import LrSchedule, check_whole_schedule
from kfvision.training.metrics_logger import MetricsLogger, NonFiniteLoss, ProfilerWindow
from kfvision.training.pace import Forecast
from kfvision.training.probing import Probing
from kfvision.training.selection import History, ModelSelection, Weights
from kfvision.training.training_folder import TrainingFolder, check_is_whole
from kfvision.training.validation import InferencePlan, Validation

_NAMED_SAMPLES = 8
_NON_FINITE_SAMPLES = "non-finite-samples.txt"


class Run:
    def __init__(self, folder: TrainingFolder, world: World) -> None:
        self.folder, self.world, self.job = folder, world, folder.read_job()
        self.task = task_from_record(self.job.recipe)
        self.dataset = Dataset(folder.workspace.dataset(self.job.dataset_id))
        self.method = self.task.method(self.dataset.classes)
        recipe = self.task.recipe
        self.settings = resolve_settings(recipe, folder, world)
        set_kernel_rules(recipe.train)

        self.train_split, val_split = self.dataset.splits("train", "val")
        items = self.task.training_items(self.dataset)
        if items is not None:
            self.train_split.list_items(items)
        if recipe.train.balance == "classes":
            self.method.balance(self.dataset.labels_of("train"))
        self.intervals, self.selection = Intervals(recipe, len(self.train_split)), ModelSelection(self.task)
        self.lr_schedule = LrSchedule(self.intervals, self.selection)
        check_whole_schedule(self.intervals, self.selection)
        self.loaded = LoadedWeights([], [], None)
        self.learner = Learner(self.method, self._starting_model(), self.settings, world)
        self.checkpoints = Checkpoints(
            folder.checkpoints, recipe.checkpoint, lambda: self.metrics.flush(), self.learner.infinite_constants
        )
        self.history = self._restore()
        self.resumed_from_step = self.history.step
        self._saved = self.history.step, len(self.history.validations)
        self.metrics: MetricsLogger = MetricsLogger(self.history, recipe, folder, world)
        self.profiler = ProfilerWindow(recipe.profile, folder.store.child("profile"), world.rank)

        self.step_plan = self._step_plan()
        self.loading = Loading.for_worker(
            self.settings.loader, recipe.data.interpolation, world.device, world.workers_on_node
        )
        self.val_rows = sorted(set(range(len(val_split))).difference(self.job.leaked_val))
        self.val_plan = InferencePlan(
            self.task, self.method, val_split, self.val_rows, self.settings.val_batch_size, world
        )
        self.forecast = Forecast(self.intervals, len(self.val_rows), _trained_share(self.learner.model))
        self.probing: Probing | None = None
        self._feeds = ExitStack()
        if world.is_main:
            inherited = inherited_keys(self.job.start, folder.workspace.weights())
            write_trained_keys(folder.store, self.train_split.keys, inherited)

    @property
    def is_trial(self) -> bool:
        """Of a time budget. The training itself has a number of steps in the budget's place."""
        return self.task.recipe.train.time_budget_minutes is not None

    @property
    def needs_probe(self) -> bool:
        return self.task.recipe.has_probe() and not self.history.step and not self.history.is_validated

    def start_loading(self) -> None:
        """All loading processes are forked here and now: later, another thread might hold a lock that they need."""
        if self.needs_probe:
            self.probing = self._feeds.enter_context(Probing(self))
        steps, val = range(self.history.step + 1, self.job.steps + 1), self.val_plan
        first_steps = range(1, self.task.recipe.train.precise_bn_batches + 1)
        feeds = (
            Feed(self.train_split, self.step_plan, steps, self.loading),
            Feed(self.train_split, replace(self.step_plan, mix=MixSection()), first_steps, self.loading, repeats=True),
            Feed(val.split, val, range(len(val.batches)), self.loading, repeats=True),
        )
        training, statistics, scoring = (self._feeds.enter_context(closing(feed)) for feed in feeds)
        self._inputs = self._feeds.enter_context(closing(iter(training)))
        share = len(self.step_plan.slots) / self.task.recipe.train.batch_size
        self.validation = Validation(
            self.task, self.method, scoring, val.count, statistics, share, self.learner, self.world
        )

    def fit_probe(self, should_stop: Callable[[], bool]) -> None:
        """It is the model of step 0, and is validated from the features."""
        assert self.probing
        metrics, self.history.probe = self.probing.fit(should_stop)
        self._record_validation(dict.fromkeys(self.learner.models, metrics) if metrics else {})

    def next_inputs(self) -> tuple[StepInput, float]:
        """Also gives the seconds that it waited for them."""
        self.world.activity.enter("loading data")
        started = time.perf_counter()
        return next(self._inputs), time.perf_counter() - started

    def agree(self, inputs: StepInput, stop: bool) -> Agreement:
        save = self.world.is_main and self.checkpoints.is_overdue()
        mine = Agreement(stop, save, self.learner.counts(inputs.micro_batches), inputs.row_numbers)
        return self.world.agree(mine, self.step_plan.slots, self.step_plan.order.batch_size)

    def record_losses(self) -> None:
        try:
            self.metrics.record_losses()
        except NonFiniteLoss as error:
            raise self._explain(error) from None

    def save_checkpoint(self) -> None:
        self.record_losses()  # first, since it raises on a loss that is not finite
        history = self.history
        reached = history.step, len(history.validations)
        if self.world.is_main and reached != self._saved:
            self._saved = reached
            self.world.activity.enter(SAVING)
            record = {
                "classes": self.dataset.classes,
                "dataset_id": self.dataset.id,
                "recipe": self.job.recipe,
                "history": asdict(history),
                **state_record(self.learner),
            }
            best_steps = self.selection.best_steps(history.validations)
            self.checkpoints.save(history.step, state_tensors(self.learner), record, best_steps)
        self.metrics.restart_clock()

    def validate(self, should_stop: Callable[[], bool]) -> None:
        self.record_losses()
        self._record_validation(self.validation.run(should_stop))

    def _record_validation(self, metrics: dict[Weights, dict[str, float]]) -> None:
        history = self.history
        history.validations.append({"step": history.step, "seconds": history.seconds, "metrics": metrics})
        for kind, values in metrics.items():
            prefix = "val_" if kind == "raw" else f"val_{kind}_"
            self.metrics.record_metrics({prefix + name: value for name, value in values.items()})
        self.metrics.restart_clock()

    def close(self) -> None:
        self.world.activity.enter(SAVING)
        self.checkpoints.wait()
        self._feeds.close()
        self.profiler.close()
        self.metrics.close()

    def _starting_model(self) -> torch.nn.Module:
        torch.manual_seed(self.task.recipe.train.seed)
        model, start = self.method.build_model(), self.job.start
        if start:
            check_is_whole(start, self.folder.workspace.weights())
        if start and start.kind != "resume":
            self.loaded = load_starting_weights(self.task, self.method, model, start, self.folder.workspace.weights())
        freeze_layers(model, self.task.recipe.model)
        return model

    def _restore(self) -> History:
        start = self.job.start
        if not self.is_trial and (newest := self.checkpoints.read_newest()):
            tensors, record = newest
            load_state(self.learner, tensors, record)
            return History(**record["history"])
        if start and start.kind == "resume":
            tensors, record = read_checkpoint(self.folder.workspace.weights(), start.key, shown_as=start.source)
            load_state(self.learner, tensors, record)
            return History(**record["history"] | {"validations": []})  # their checkpoints are another training's
        return History()

    def _step_plan(self) -> StepPlan:
        recipe, split = self.task.recipe, self.train_split
        groups = self.task.batch_groups(split.source_sizes)
        order = TrainingOrder(len(split), recipe.train.batch_size, recipe.train.seed, groups)
        slots = order.slots(self.world.rank, self.world.size)
        return StepPlan(
            split,
            order,
            slots,
            self.settings.micro_batches,
            self.method.plan_training,
            recipe.mix,
            self.method.fit_to_batch if self.method.reads_whole_batch else None,
        )

    def _explain(self, error: NonFiniteLoss) -> KfvisionError:
        order = self.step_plan.order
        shares = (order.row_numbers(error.step, order.slots(rank, self.world.size)) for rank in error.ranks)
        rows = self.train_split.rows([place for share in shares for place in share])
        paths = self.dataset.paths("train", [row.number for row in rows])
        self.folder.store.write(_NON_FINITE_SAMPLES, "".join(f"{path}\n" for path in paths).encode())
        return KfvisionError(
            f"The loss is not finite at step {error.step}, on {len(paths)} samples such as "
            f"{', '.join(paths[:_NAMED_SAMPLES])}. {self.folder.store.uri_of(_NON_FINITE_SAMPLES)} lists them all. "
            "These weights were not saved. Check the samples, lower optimizer.lr, or set optimizer.clip_norm."
        )


def _trained_share(model: torch.nn.Module) -> float:
    parameters = list(model.parameters())
    return sum(one.numel() for one in parameters if one.requires_grad) / sum(one.numel() for one in parameters)
