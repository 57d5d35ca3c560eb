"""What `train.time_budget_minutes` comes to in steps. A trial on the workers finds that once, and it is stored.

The trial is a training's folder of its own, whose job still has the budget. So it is started, watched and restarted
as any training is. Its folder is deleted once the answer is stored.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import KfvisionError
from kfvision.identity import TRAINING_REVISION, content_id
from kfvision.launch.spec import describe_job, intervals_of
from kfvision.launch.starting_weights import is_moving, pretrained_weights
from kfvision.launch.supervisor import Group, GroupFor, StatusWatcher, run_workers
from kfvision.launch.trials import try_job
from kfvision.storage import Store
from kfvision.storage.records import read_sound_record, write_record
from kfvision.system import user_code
from kfvision.tasks.protocol import Task
from kfvision.training.pace import Pace, describe_duration
from kfvision.training.training_folder import Job, Limits, TrainingFolder
from kfvision.workspace import mark_in_use

log = logging.getLogger(__name__)

_KIND = "starting-point"


@dataclass(frozen=True)
class Answer:
    minutes: float
    steps: int  # 0 leaves only the probe
    limited_by: Literal["budget", "epochs", "max_steps", "overhead"]
    note: str


class Budget:
    """Its clock starts when it is made. `answers` is for a workspace that does not outlast this run."""

    def __init__(self, task: Task, dataset: Dataset, cpu_only: bool = False, answers: Store | None = None) -> None:
        self._started_at = time.monotonic()
        self._asked, self._dataset, self._cpu_only = task, dataset, cpu_only
        self._minutes = task.recipe.train.time_budget_minutes or 0
        # `best` goes back into the training that the same recipe has had, and so has the length of that.
        self._task = _with_train(task, resume_from="last") if task.recipe.train.resume_from == "best" else task
        self._answers = answers or dataset.workspace.weights().child("resolved")
        self._id = _trial_id(self._task, dataset)
        self._trial = TrainingFolder(dataset.workspace.training(self._id))
        self._learnt: _Learnt | None = None
        self._limits: Limits = {}  # with which the steps were timed

    def trial_job(self) -> Job:
        return replace(describe_job(self._task, self._dataset, self._cpu_only), id=self._id)

    def resolve(self, group_for: GroupFor) -> tuple[Task, Answer]:
        """Gives the task with a number of steps in the budget's place."""
        if not self._task.recipe.train.epochs:
            note = "train.epochs is 0, so only the probe is fitted, however long that takes."
            answer = Answer(self._minutes, 0, "epochs", note)
        else:
            answer = self._stored() or self._find(group_for)
        _delete_folder(self._trial)
        log.log(logging.WARNING if answer.limited_by == "overhead" else logging.INFO, "%s", answer.note)
        length = {"max_steps": answer.steps} if answer.steps else {"epochs": 0.0}
        return _with_train(self._asked, time_budget_minutes=None, **length), answer

    @property
    def has_tried(self) -> bool:
        """Whether this run had the trial."""
        return self._learnt is not None

    def hand_over(self, folder: TrainingFolder) -> None:
        """The training need not run out of memory, or find that DALI fails, as its trial did."""
        if folder.store.exists("job.json"):  # it has begun, and has its own
            return
        if self._limits:
            folder.write_limits(self._limits)
        if self._learnt and self._learnt.settings:  # not stored, since a later run may have other devices
            folder.write_auto_settings(self._learnt.settings)

    def with_trials_features(self, probe: dict[str, Any] | None) -> dict[str, Any] | None:
        """To the user, the features that the trial computed are this run's work."""
        if not (probe and self._learnt and self._learnt.result["probe"]):
            return probe
        computed = min(self._learnt.result["probe"]["computed"], probe["reused"])
        seconds = round(probe["seconds"] + self._learnt.result["features_s"], 1)
        return probe | {
            "computed": probe["computed"] + computed,
            "reused": probe["reused"] - computed,
            "seconds": seconds,
        }

    def _stored(self) -> Answer | None:
        record = read_sound_record(self._answers, f"{self._id}.json", _KIND)
        if record is None:
            return None
        self._limits = record.pop("limits")
        return Answer(**record)

    def _find(self, group_for: GroupFor) -> Answer:
        if self._task is not self._asked:
            describe_job(self._asked, self._dataset)  # it says that there is no best checkpoint to go on from
        waiting = "Another run is timing this training; waiting for it."
        asked_at = time.monotonic()
        with self._trial.store.lock("lock", on_wait=lambda: log.info(waiting)) as check_is_held:
            self._started_at += time.monotonic() - asked_at
            if answer := self._stored():
                return answer
            answer = self._run_trial(group_for, check_is_held)
            check_is_held()
            write_record(self._answers, f"{self._id}.json", _KIND, asdict(answer) | {"limits": self._limits})
            return answer

    def _run_trial(self, group_for: GroupFor, check_is_held: Callable[[], None]) -> Answer:
        folder, task = self._trial, self._task
        mark_in_use(folder.store)
        folder.delete_result()  # its launcher's clock went with that launcher
        job = self.trial_job()
        try_job(task, job, self._dataset)
        log.info("Timing a short trial, to fit the training into %s.", _describe_minutes(self._minutes))
        folder.write_job(job)
        with StatusWatcher(folder, task.main_metric, is_trial=True) as watcher, group_for(folder) as group:
            clocked = _ClockedGroup(group)
            run_workers(folder, clocked, task.recipe.faults, (check_is_held, watcher.poll))
        result, now = folder.read_result() or {}, time.monotonic()
        self._learnt, self._limits = _Learnt(result, folder.read_auto_settings()), folder.read_limits()
        # The training's workers start, fit the probe and end as the trial's last attempt did.
        again_s = max(0.0, now - clocked.started_at - result["spared_s"])
        return self._answer(result, overhead_s=now - self._started_at - clocked.waited_s + again_s)

    def _answer(self, result: dict[str, Any], overhead_s: float) -> Answer:
        intervals, first, minutes = intervals_of(self._task, self._dataset), result["first_step"], self._minutes
        subject = f"The budget of {_describe_minutes(minutes)}"
        pace = Pace(**result["pace"]) if result["pace"] else None
        fitting = pace.last_step_within(60 * minutes - overhead_s, intervals, first) if pace else first
        if fitting >= intervals.steps:
            is_own = self._task.recipe.train.max_steps == intervals.steps
            key: Literal["epochs", "max_steps"] = "max_steps" if is_own else "epochs"
            note = f"{subject} comes to train.max_steps={intervals.steps}, since train.{key} ends the training there."
            if fitting > intervals.steps:
                note += f" About {fitting:,} steps would fit. To use the rest, {self._to_reach(fitting)}."
            return Answer(minutes, intervals.steps, key, note)
        if fitting > first:
            return Answer(minutes, fitting, "budget", f"{subject} comes to train.max_steps={fitting}.")

        remedy = "Raise train.time_budget_minutes"
        if result["probe"] and not first:  # with train.resume_from, the steps that are done stay
            note = (
                f"{subject} leaves no time for steps: the features, the probe and starting the workers take "
                f"{describe_duration(overhead_s)}. So only the probe is fitted, as with train.epochs=0. {remedy}. "
                "The features are stored now, so steps may fit if you time it again with --fresh."
            )
            return Answer(minutes, 0, "overhead", note)
        least_s = overhead_s + (pace.seconds(intervals, first, first + 1) if pace else 0)
        note = (
            f"{subject} is too short: the trial, starting the workers, one step and a validation take "
            f"{describe_duration(least_s)}. It comes to train.max_steps={first + 1}, which teaches the model next to "
            f"nothing. {remedy}."
        )
        return Answer(minutes, first + 1, "overhead", note)

    def _to_reach(self, steps: int) -> str:
        train, keys = self._task.recipe.train, []
        unbounded = intervals_of(_with_train(self._task, max_steps=None), self._dataset)
        if unbounded.steps < steps:
            epochs = -(-steps * train.batch_size // (unbounded.samples * train.epoch_share))
            keys.append(f"train.epochs={epochs:.0f}")
        if train.max_steps and train.max_steps < steps:
            keys.append("train.max_steps=null")
        return f"set {' and '.join(keys)}"


@dataclass(frozen=True)
class _Learnt:
    result: dict[str, Any]
    settings: dict[str, Any] | None


class _ClockedGroup:
    """A `supervisor.Group`. On a cluster, `start` waits in the queue and for the pods, which no budget covers."""

    def __init__(self, group: Group) -> None:
        self._group, self.waited_s, self.started_at = group, 0.0, 0.0

    def start(self) -> int:
        asked_at, workers = time.monotonic(), self._group.start()
        self.started_at = time.monotonic()
        self.waited_s += self.started_at - asked_at
        return workers

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


def _trial_id(task: Task, dataset: Dataset) -> str:
    """It leaves out the workers, since a training may go on with any. A moving reference counts as written."""
    recipe = task.recipe
    start: object
    if recipe.train.resume_from != "last":
        start = recipe.name, recipe.train.resume_from
    elif recipe.retrain.start == "champion" or is_moving(recipe.model.pretrained):
        start = recipe.name, recipe.retrain.start, recipe.model.pretrained
    else:
        weights = pretrained_weights(task, dataset.workspace)
        start = weights and weights.sha256
    code_sha256 = user_code.source_sha256(recipe.import_paths())
    return content_id("trial", TRAINING_REVISION, dataset.id, start, recipe.result_keys(), code_sha256)


def _with_train(task: Task, **keys: Any) -> Task:
    return type(task)(task.recipe.with_train(**keys))


def _describe_minutes(minutes: float) -> str:
    return f"{minutes:g} minute{'s' * (minutes != 1)}"


def _delete_folder(trial: TrainingFolder) -> None:
    """The result goes first and the job last, so that to gc whatever is left is an unfinished training.

    In a bucket, `lock/` holds the leases of other launchers, who delete their own.
    """
    store = trial.store
    with suppress(KfvisionError, OSError):  # another launcher may be deleting it too, and the next run tries again
        if not store.is_folder():
            return
        keys = [entry.key for entry in store.walk() if not entry.key.startswith("lock/")]
        for key in sorted(keys, key=lambda key: (key != "result.json", key == "job.json")):
            store.delete(key)
        if store.is_local:
            for path in sorted([store.local_path(""), *store.local_path("").rglob("*")], reverse=True):
                path.rmdir()
