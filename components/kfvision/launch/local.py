"""A training's workers on this machine, under one torchrun."""

import sys
from contextlib import suppress
from typing import Self

from kfvision.errors import BucketGone, KfvisionError, Stopped
from kfvision.launch.heartbeat import DEAD, Failure, cause_of_failure, clear_heartbeats, read_heartbeats
from kfvision.launch.torchrun import Torchrun
from kfvision.storage.store import Mirror
from kfvision.training.training_folder import TrainingFolder

WORKERS_LOG = "workers.log"
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class LocalGroup:
    """A `supervisor.Group`."""

    def __init__(self, folder: TrainingFolder, workers: int, grace_s: float) -> None:
        self._folder, self._workers, self._grace_s = folder, workers, grace_s
        self._torchrun: Torchrun | None = None

    def __enter__(self) -> Self:
        self._logs = Mirror(self._folder.store)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        try:
            self._logs.close()
        except KfvisionError:
            if kind is None:  # else the log's failure would hide the one that ended the training
                raise

    def start(self) -> int:
        clear_heartbeats(self._folder)
        self._folder.set_state("starting")
        options, variables = self._rendezvous()
        self._torchrun = Torchrun(self._folder, self._workers, options, variables, self._logs.folder / WORKERS_LOG)
        return self._workers

    def has_ended(self) -> bool:
        return self._torchrun is None or self._torchrun.has_ended(within_s=self._folder.status_interval_s / 2)

    def end(self, hangs: bool) -> None:
        if self._torchrun:
            self._torchrun.end(grace_s=0)

    def abandon(self, reason: BaseException) -> None:
        if self._torchrun:
            with suppress(KeyboardInterrupt):  # a second one, which has had the workers killed
                self._torchrun.end(0 if isinstance(reason, BucketGone) else self._grace_s)
        if isinstance(reason, Stopped):
            try:
                self._check_last_save()
                reason.say(self._what_is_kept())
            except BucketGone as error:
                raise BucketGone(f"Stopped, but the steps after the last checkpoint may be lost. {error}") from None

    def cause(self, hang: Failure | None) -> Failure:
        if self._folder.has_stopped():  # a signal went to a worker, and all agreed on it
            raise Stopped(kept=self._what_is_kept())
        return hang or cause_of_failure(read_heartbeats(self._folder), self._workers)

    def evidence(self) -> str:
        return f"The workers' log is {self._folder.store.uri_of(WORKERS_LOG)}"

    def _rendezvous(self) -> tuple[list[str], dict[str, str]]:
        """torchrun's options, and the variables that the user's own replace."""
        return ["--standalone", "--local-addr=127.0.0.1"], _LOOPBACK

    def _check_last_save(self) -> None:
        for heartbeat in read_heartbeats(self._folder):
            if heartbeat.failure and heartbeat.phase != DEAD and not heartbeat.failure.lost_peer:
                self._folder.set_state("failed")
                saved = self._folder.last_saved_step()
                raise KfvisionError(f"Stopped, but the steps after {saved:,} are lost. {heartbeat.failure.message}")

    def _what_is_kept(self) -> str:
        """It is read from the storage, and not assumed."""
        status, saved = self._folder.read_status() or {}, self._folder.last_saved_step()
        # A launcher also writes "stopped", for workers that it killed. Only their own status says where they resumed.
        has_saved = status.get("state") == "stopped" and "resumed_from_step" in status and status["step"] == saved
        if has_saved or self._folder.read_result() is not None:
            return "Finished work is saved"
        if saved:
            return f"The last checkpoint is of step {saved:,}, and any later steps are lost"
        return "The training has no checkpoint, so only the prepared data is kept"
