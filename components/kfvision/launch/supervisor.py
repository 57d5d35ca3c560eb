"""Watches a training's workers, wherever they run, and restarts them when one dies, hangs or runs out of memory."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Protocol

from kfvision import progress
from kfvision.errors import InputError, KfvisionError, Unavailable, as_stopped
from kfvision.launch.heartbeat import Failure, HangDetector, read_heartbeats
from kfvision.recipe.schema import FaultsSection
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.training_folder import STEP, TrainingFolder

log = logging.getLogger(__name__)

Polls = Sequence[Callable[[], None]]  # called again and again while workers run


class Group(Protocol):
    """The workers of one attempt after another: on this machine, in pods, or on ModelArts' nodes."""

    def start(self) -> int:
        """Start an attempt, and give its number of workers."""

    def has_ended(self) -> bool:
        """Whether the attempt has ended, after waiting a moment for that."""

    def end(self, hangs: bool) -> None:
        """No worker runs after this."""

    def abandon(self, reason: BaseException) -> None:
        """The launcher is about to raise `reason`. The workers get their time to save."""

    def cause(self, hang: Failure | None) -> Failure:
        """Why the attempt ended without a result."""

    def evidence(self) -> str:
        """The last lines of the workers' log, or where that is."""


GroupFor = Callable[[TrainingFolder], AbstractContextManager[Group]]


def run_workers(folder: TrainingFolder, group: Group, faults: FaultsSection, polls: Polls) -> int:
    """Gives the number of restarts, once the training has its result."""
    restarts = 0
    faults_in_a_row = 0  # with no new checkpoint between them
    while True:
        saved_before = max(saved_steps(folder.checkpoints), default=0)
        failure = _attempt(folder, group, faults, polls)
        if failure is None:
            return restarts
        saved = max(saved_steps(folder.checkpoints), default=0)
        if saved > saved_before:
            faults_in_a_row = 0

        restarts += 1
        if folder.has_stopped():  # a preemption or more nodes, which is no fault
            log.info("%s Restarting the workers.", failure.message)
            continue
        failures = [heartbeat.failure for heartbeat in read_heartbeats(folder) if heartbeat.failure]
        if _lower_limits(folder, failures, has_checkpoint=saved > 0) or _give_up_dali(folder, failures):
            continue
        if not failure.may_pass or faults_in_a_row == faults.restarts:
            raise _give_up(folder, group, failure, saved)
        faults_in_a_row += 1
        log.info("%s Restarting the workers (%d of %d).", failure.message, faults_in_a_row, faults.restarts)


def _attempt(folder: TrainingFolder, group: Group, faults: FaultsSection, polls: Polls) -> Failure | None:
    try:
        hang = _watch(folder, group, HangDetector(group.start(), faults.timeout_s), polls)
        group.end(hangs=hang is not None)
    except KeyboardInterrupt as interrupt:
        stop = as_stopped(interrupt)
        _abandon(folder, group, stop)
        raise stop from None
    except BaseException as error:
        _abandon(folder, group, error)
        raise
    for poll in polls:
        poll()
    return None if folder.read_result() is not None else group.cause(hang)


def _watch(folder: TrainingFolder, group: Group, detector: HangDetector, polls: Polls) -> Failure | None:
    """Until the workers end, or hang."""
    polled_at = time.monotonic()
    while not group.has_ended():
        heartbeats = read_heartbeats(folder)
        if not heartbeats:
            folder.set_state("starting")  # the first worker takes this over
        now = time.monotonic()
        if hang := detector.check(heartbeats, now - polled_at):
            return hang
        polled_at = now
        for poll in polls:
            poll()
    return None


def _abandon(folder: TrainingFolder, group: Group, reason: BaseException) -> None:
    group.abandon(reason)
    with suppress(KfvisionError):  # the storage's failure must not hide the reason
        if not isinstance(reason, Unavailable) and folder.read_result() is None:
            folder.set_state("failed" if isinstance(reason, KfvisionError) else "stopped")


def _lower_limits(folder: TrainingFolder, failures: Sequence[Failure], has_checkpoint: bool) -> bool:
    """Whether a worker ran out of memory, and the next attempt will take fewer samples at a time.

    A step's micro-batches stay as they are once there is a checkpoint, so that all of a model is trained in one way.
    """
    limits = folder.read_limits()
    for failure in failures:
        for part, samples in failure.smaller.items():
            if samples < limits.get(part, math.inf) and not (part == STEP and has_checkpoint):
                folder.write_limits(limits | {part: samples})
                log.info("%s Restarting the workers with at most %d.", failure.message.splitlines()[0], samples)
                return True
    return False


def _give_up_dali(folder: TrainingFolder, failures: Sequence[Failure]) -> bool:
    """Whether DALI failed at its first batch, and all workers take the other loader from now on."""
    settings = folder.read_auto_settings()
    if not settings or settings["loader"] != "dali":
        return False
    for failure in failures:
        if failure.may_be_dalis or (failure.is_crash and not folder.has_stepped()):
            folder.write_auto_settings(settings | {"loader": "torch"})
            log.info("%s\nRestarting the workers with the torch loader in place of DALI.", failure.message.strip())
            return True
    return False


def _give_up(folder: TrainingFolder, group: Group, failure: Failure, saved_step: int) -> KfvisionError:
    folder.set_state("failed")
    if not saved_step:
        folder.delete_limits()  # the next start may have more memory
    if failure.exit_status == InputError.exit_status:
        return InputError(failure.message)
    lines = [failure.message]
    if saved_step and not folder.read_job().recipe["train"].get("time_budget_minutes"):  # a trial's is of no use
        # A remedy such as train.accumulate changes the training's id.
        setting = f"train.resume_from={folder.store.name}@last"
        lines.append(f"Step {saved_step:,} is saved. A changed recipe goes on from it with {setting}")
    return KfvisionError("\n".join([*lines, group.evidence()]))


class StatusWatcher(ExitStack):
    """Shows the progress, the notes and the warnings that the first worker puts into `status.json`.

    Of a time budget's trial it shows only the features, since the training repeats the rest.
    """

    def __init__(self, folder: TrainingFolder, main_metric: str, is_trial: bool = False) -> None:
        super().__init__()
        self._folder, self._main_metric, self._is_trial = folder, main_metric, is_trial
        self._bar: progress.Bar | None = None
        self._work = "", 0
        self._shown: set[str] = set()

    def poll(self) -> None:
        status = self._folder.read_status()
        if status is None or "resumed_from_step" not in status:  # no worker has started yet
            return
        if self._is_trial:
            self._show(*(("Features", "samples", *status["features"]) if "features" in status else ("", "", 0, 0)))
            return
        for level, key in ((logging.WARNING, "warnings"), (logging.INFO, "notes")):
            for line in status.get(key, ()):
                if line not in self._shown:
                    self._shown.add(line)
                    log.log(level, "%s", line)
        if "features" in status:
            self._show("Features", "samples", *status["features"])
            return
        figures = {
            "samples_per_second": "{:.0f} samples/s",
            "loss": "loss {:.3f}",
            f"val_{self._main_metric}": f"val {self._main_metric} {{:.3f}}",
        }
        remark = ", ".join(text.format(status[name]) for name, text in figures.items() if name in status)
        self._show("Training", "steps", status["step"], status["steps"], remark)

    def _show(self, title: str, unit: str, done: int, total: int, remark: str = "") -> None:
        """A new kind of work ends the bar of the last."""
        if (title, total) != self._work:
            if self._bar and title != self._work[0]:
                self._bar.move_to(self._work[1])
            self.close()
            self._work = title, total
            self._bar = self.enter_context(progress.Bar(title, total, unit, done)) if total else None
        if self._bar:
            self._bar.move_to(done, remark)
