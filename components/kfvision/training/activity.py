"""What a worker is doing, so that its launcher can tell which one hangs or died."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kfvision.errors import KfvisionError
from kfvision.training.training_folder import Failure, Report, TrainingFolder

if TYPE_CHECKING:
    from kfvision.training.run import Run


STARTING = "starting"
WAITING = "waiting for the others"
BACKWARD = "in the backward pass"
VALIDATING = "validating"
SAVING = "saving a checkpoint"
ENDED = "ended"
DEAD = "dead"  # its agent reports this


@dataclass
class Activity:
    phase: str = STARTING
    beats: int = 0  # it rises for as long as there is progress

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.beats += 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        before = self.phase
        self.enter(WAITING)
        yield
        self.enter(before)


# MERGED: Keeps a worker's report fresh from a thread, and on the first worker status.json and the curves too.


class StatusWriter:
    def __init__(self, folder: TrainingFolder, rank: int, activity: Activity) -> None:
        self._folder, self._rank, self._activity = folder, rank, activity
        self._run: Run | None = None
        self._notes: list[str] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_fresh, daemon=True)
        self._thread.start()

    def follow(self, run: "Run", notes: list[str]) -> None:
        """The launcher shows the notes."""
        self._notes, self._run = notes, run

    def close(self, state: str, failure: Failure | None = None) -> None:
        self._closing.set()
        self._thread.join()
        self._write(state, failure)

    def _keep_fresh(self) -> None:
        while True:
            with contextlib.suppress(KfvisionError):  # a full disk is for the next checkpoint to report
                self._write("running" if self._run else "starting")
            if self._closing.wait(self._folder.status_interval_s):
                return

    def _write(self, state: str, failure: Failure | None = None) -> None:
        activity, run = self._activity, self._run
        self._folder.write_report(Report(self._rank, os.getpid(), time.time(), activity.phase, activity.beats, failure))
        if run:
            run.metrics.flush()
        if self._rank == 0 and run:
            notes = [*self._notes, *filter(None, [run.metrics.wait_note])]
            more = {**run.metrics.latest, "resumed_from_step": run.resumed_from_step, "notes": notes}
            self._folder.write_status(state, run.history.step, run.job.steps, **more)
        elif self._rank == 0:
            self._folder.set_state(state)
