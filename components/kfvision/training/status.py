"""Keeps status.json and the curves fresh from a thread, so that a long step or validation does not age them."""

import contextlib
import threading
from typing import TYPE_CHECKING

from kfvision.errors import KfvisionError
from kfvision.training.folder import TrainingFolder

if TYPE_CHECKING:
    from kfvision.training.journal import Journal

_INTERVAL_S = 0.5


class StatusWriter:
    def __init__(self, folder: TrainingFolder) -> None:
        self._folder = folder
        self._status = folder.read_status() or {"step": 0, "steps": folder.read_job().steps}
        self._journal: Journal | None = None
        self._start: dict[str, float] = {}
        self._points_written = -1
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_fresh, daemon=True)
        self._thread.start()

    def follow(self, journal: "Journal", damaged_checkpoints: int) -> None:
        self._start = {"resumed_from_step": journal.history.step, "damaged_checkpoints": damaged_checkpoints}
        self._journal = journal

    def close(self, state: str) -> None:
        self._closing.set()
        self._thread.join()
        self._write(state)

    def _keep_fresh(self) -> None:
        while not self._closing.wait(_INTERVAL_S):
            with contextlib.suppress(KfvisionError):  # a full disk is for the next checkpoint to report
                self._write("running" if self._journal else "starting")

    def _write(self, state: str) -> None:
        step, figures = self._status["step"], {}
        if journal := self._journal:
            step, figures = journal.history.step, journal.latest() | self._start
            points = list(journal.history.curves)
            if len(points) != self._points_written:
                self._folder.write_curves(points)
                self._points_written = len(points)
        self._folder.write_status(state, step, self._status["steps"], **figures)
