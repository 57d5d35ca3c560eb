"""Watches a training's workers, wherever they run, and restarts them when one dies, hangs or runs out of memory."""

import logging
import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Protocol

from kfvision import progress
from kfvision.errors import InputError, KfvisionError, Stopped, Unavailable
from kfvision.launch.heartbeat import HangDetector
from kfvision.recipe.schema import FaultsSection
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.training_folder import STEP, Failure, TrainingFolder

log = logging.getLogger(__name__)


# MERGED: Shows a training's progress from its status file, wherever its workers run.


class StatusWatcher(ExitStack):
    def __init__(self, folder: TrainingFolder, main_metric: str) -> None:
        super().__init__()
        self._folder, self._main_metric = folder, main_metric
        self._bar: progress.Bar | None = None
        self._shown: set[str] = set()

    def poll(self) -> None:
        status = self._folder.read_status()
        if status is None or "resumed_from_step" not in status:
            return
        for note in status["notes"]:
            if note not in self._shown:
                self._shown.add(note)
                log.info(note)
        if self._bar is None:
            self._bar = self.enter_context(progress.Bar("Training", status["steps"], "steps", done=status["step"]))
        figures = {
            "samples_per_second": "{:.0f} samples/s",
            "loss": "loss {:.3f}",
            f"val_{self._main_metric}": f"val {self._main_metric} {{:.3f}}",
        }
        remark = ", ".join(text.format(status[name]) for name, text in figures.items() if name in status)
        self._bar.move_to(status["step"], remark)


# MERGED: (the main part)

Polls = Sequence[Callable[[], None]]  # called again and again while workers run


class Group(Protocol):
    """The workers of one attempt after another."""

    def start(self) -> int:
        """Gives the number of workers."""

    def has_ended(self) -> bool:
        """It waits a moment for that."""

    def end(self, hangs: bool) -> None:
        """No worker runs after this."""

    def abandon(self, reason: BaseException) -> None:
        """The launcher is about to exit. The workers get their time to save."""

    def cause(self, hang: Failure | None) -> Failure:
        """Why the attempt ended without a result."""

    def evidence(self) -> str:
        """The workers' last words, or where they are."""


def run_workers(folder: TrainingFolder, group: Group, faults: FaultsSection, polls: Polls) -> int:
    """Gives the number of restarts, once the training has its result."""
    restarts = restarts_in_place = 0
    while True:
        saved_before = saved_steps(folder.checkpoints)[-1:]
        failure = _attempt(folder, group, faults, polls)
        if failure is None:
            return restarts
        if saved_steps(folder.checkpoints)[-1:] > saved_before:
            restarts_in_place = 0
        if folder.has_stopped():  # a preemption or more nodes, which is no fault
            restarts += 1
            log.info(f"{failure.message} Restarting the workers.")
            continue
        if _lower_limits(folder) or _give_up_dali(folder):  # nor are these
            restarts += 1
            continue
        if not failure.may_pass or restarts_in_place == faults.restarts:
            folder.set_state("failed")
            if not saved_steps(folder.checkpoints):
                folder.delete_limits()  # the next start may have more memory
            if failure.exit_status == InputError.exit_status:
                raise InputError(failure.message)
            raise KfvisionError(f"{failure.message}\n{_how_to_go_on(folder)}{group.evidence()}")
        restarts, restarts_in_place = restarts + 1, restarts_in_place + 1
        log.info(f"{failure.message} Restarting the workers ({restarts_in_place} of {faults.restarts}).")


def _lower_limits(folder: TrainingFolder) -> bool:
    """Whether a worker ran out of memory, and the next attempt will take fewer samples at a time.

    A step's pieces stay as they are once there is a checkpoint, so that all of a model is trained in one way.
    """
    limits, has_checkpoint = folder.read_limits(), bool(saved_steps(folder.checkpoints))
    for failure in (report.failure for report in folder.read_reports() if report.failure):
        for part, samples in failure.smaller.items():
            if samples < limits.get(part, math.inf) and not (part == STEP and has_checkpoint):
                folder.write_limits(limits | {part: samples})
                log.info(f"{failure.message.splitlines()[0]} Restarting the workers with at most {samples}.")
                return True
    return False


def _give_up_dali(folder: TrainingFolder) -> bool:
    """Whether DALI failed at its first batch, and all workers take the other loader from now on."""
    choices = folder.read_choices()
    for failure in (report.failure for report in folder.read_reports() if report.failure):
        may_be_dalis = failure.may_be_dalis or (failure.is_crash and not folder.has_stepped())
        if may_be_dalis and choices and choices["loader"] == "dali":
            folder.write_choices(choices | {"loader": "torch"})
            log.info(f"{failure.message.strip()}\nRestarting the workers with the torch loader in place of DALI.")
            return True
    return False


def _how_to_go_on(folder: TrainingFolder) -> str:
    """A remedy such as train.accumulate changes the training's id."""
    if not (saved := saved_steps(folder.checkpoints)):
        return ""
    setting = f"train.resume_from={folder.store.name}@last"
    return f"Step {saved[-1]:,} is saved. A changed recipe goes on from it with {setting}\n"


def _attempt(folder: TrainingFolder, group: Group, faults: FaultsSection, polls: Polls) -> Failure | None:
    try:
        hang = _watch(folder, group, HangDetector(group.start(), faults.timeout_s), polls)
        group.end(hangs=hang is not None)
    except Stopped as stop:
        _abandon(folder, group, stop)
        raise
    except KeyboardInterrupt:  # where no handler of ours is installed, as in a notebook
        interrupt = Stopped(signal.SIGINT)
        _abandon(folder, group, interrupt)
        raise interrupt from None
    except BaseException as error:
        _abandon(folder, group, error)
        raise
    for poll in polls:
        poll()
    return None if folder.read_result() is not None else group.cause(hang)


def _abandon(folder: TrainingFolder, group: Group, reason: BaseException) -> None:
    group.abandon(reason)
    with suppress(KfvisionError):
        if not isinstance(reason, Unavailable) and folder.read_result() is None:
            folder.set_state("failed" if isinstance(reason, KfvisionError) else "stopped")


def _watch(folder: TrainingFolder, group: Group, detector: HangDetector, polls: Polls) -> Failure | None:
    """Until the workers end, or hang."""
    polled_at = time.monotonic()
    while not group.has_ended():
        if not (reports := folder.read_reports()):
            folder.set_state("starting")  # the first worker takes this over
        now = time.monotonic()
        if hang := detector.check(reports, now - polled_at):
            return hang
        polled_at = now
        for poll in polls:
            poll()
    return None
