"""A training's workers on this machine, under one torchrun agent."""

import sys
from contextlib import suppress
from typing import Self

from kfvision.errors import BucketGone, KfvisionError, Stopped
from kfvision.launch.heartbeat import cause_of_failure, last_saved_step, what_is_kept
from kfvision.launch.torchrun import Torchrun
from kfvision.storage.store import Mirror
from kfvision.training.activity import DEAD
from kfvision.training.training_folder import Failure, TrainingFolder

_LOG = "workers.log"
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


class LocalGroup:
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
        self._folder.clear_reports()
        self._folder.set_state("starting")
        options, variables = self._rendezvous()
        self._torchrun = Torchrun(self._folder, self._workers, options, variables, self._logs.folder / _LOG)
        return self._workers

    def _rendezvous(self) -> tuple[list[str], dict[str, str]]:
        """torchrun's options, and the variables that the user's own replace."""
        return ["--standalone", "--local-addr=127.0.0.1"], _LOOPBACK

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
                reason.say(what_is_kept(self._folder))
            except BucketGone as error:
                raise BucketGone(f"Stopped, but the steps after the last checkpoint may be lost. {error}") from None

    def _check_last_save(self) -> None:
        for report in self._folder.read_reports():
            if report.failure and report.phase != DEAD and not report.failure.lost_peer:
                self._folder.set_state("failed")
                saved = last_saved_step(self._folder)
                raise KfvisionError(f"Stopped, but the steps after {saved:,} are lost. {report.failure.message}")

    def cause(self, hang: Failure | None) -> Failure:
        if self._folder.has_stopped():  # a signal went to a worker, and all agreed on it
            raise Stopped(kept=what_is_kept(self._folder))
        return hang or cause_of_failure(self._folder.read_reports(), self._workers)

    def evidence(self) -> str:
        return f"The workers' log is {self._folder.store.uri_of(_LOG)}"
