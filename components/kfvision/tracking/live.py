"""Sends a running training's curves to MLflow from a thread of the launcher. Workers never wait for MLflow."""

import threading
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any

from kfvision import progress
from kfvision.errors import BucketGone, Stopped, without_secrets
from kfvision.storage import Store
from kfvision.tracking.client import connect
from kfvision.tracking.runs import TrainingRun
from kfvision.workspace import Workspace

_OWED = "mlflow-owed"  # in the training's folder, for as long as MLflow may lack a part of the curves
_INTERVAL_S = 5
_LAST_SEND_S = 30
_LAST_SEND_AFTER_FAILURE_S = 3


class LiveCurves:
    def __init__(
        self,
        folder: Store,
        training_id: str,
        recipe: Mapping[str, Any],
        read_curves: Callable[[int], Iterable[Mapping[str, float]]],  # from about this step on
    ) -> None:
        self._folder, self._workspace, self._training_id = folder, Workspace.holding(folder), training_id
        self._recipe, self._read_curves = recipe, read_curves
        self._run: TrainingRun | None = None
        self._status = "RUNNING"
        self._has_warned = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, daemon=True)

    def send_what_was_missed(self) -> None:
        """Of a finished training."""
        if self._folder.exists(_OWED):
            self._status = "FINISHED"
            self._thread.start()
            self._thread.join(_LAST_SEND_S)

    def __enter__(self) -> None:
        self._folder.write(_OWED, b"")
        self._thread.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._status = "FINISHED" if error is None else "KILLED" if isinstance(error, Stopped) else "FAILED"
        self._ended.set()
        self._thread.join(_LAST_SEND_S if error is None else _LAST_SEND_AFTER_FAILURE_S)

    def _keep_sending(self) -> None:
        while True:
            status = self._status
            try:
                self._send(status)
            except BucketGone:  # the launcher meets it too, and says so
                pass
            except Exception as error:  # the curves are in the workspace, and the next try sends what is missing
                if not self._has_warned:
                    progress.note(
                        f"The curves are kept, and go to MLflow when it is back. {without_secrets(str(error))}"
                    )
                self._has_warned = True
                self._run = None  # a request that timed out may have arrived, so ask the run again what it has
            if status != "RUNNING":
                return
            self._ended.wait(_INTERVAL_S)

    def _send(self, status: str) -> None:
        with connect(self._workspace, quiet=True) as client:
            if self._run is None:
                run = TrainingRun(client, self._workspace, self._recipe["name"], self._training_id, stores_files=False)
                run.log_recipe(self._recipe)
                run.set_status("RUNNING")
                self._run = run
            self._run.log_curves(self._read_curves(self._run.last_sent_step))
            if status != "RUNNING":
                self._run.set_status(status)
                self._folder.delete(_OWED)
