"""Each worker keeps a heartbeat in the training's `ranks/`. From those, the launcher names one that hangs or failed."""

import os
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from kfvision.errors import KfvisionError
from kfvision.storage import Store
from kfvision.storage.parallel import read_each
from kfvision.storage.records import read_sound_record, write_record
from kfvision.training.activity import BACKWARD, STARTING, WAITING, Activity
from kfvision.training.training_folder import TrainingFolder

if TYPE_CHECKING:
    from kfvision.training.run import Run

ENDED = "ended"  # the phase of a worker that has finished or stopped
DEAD = "dead"  # the phase of a killed worker, whose last heartbeat torchrun writes

_STARTING_TIMEOUT_S = 300
_LONGEST_POLL_S = 5  # a longer gap is the launcher's own sleep, and says nothing of the workers
_NAMED_RANKS = 10


@dataclass(frozen=True)
class Failure:
    message: str
    exit_status: int = 1
    may_pass: bool = False  # another attempt may do better
    lost_peer: bool = False  # so the cause may lie with another worker
    may_be_dalis: bool = False  # the other loader may do better
    is_crash: bool = False  # before the first step, that may be DALI's too
    smaller: dict[str, int] = field(default_factory=dict)  # memory ran out, and these limits may do better


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    pid: int
    at: float
    phase: str
    beats: int
    failure: Failure | None = None

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Heartbeat":
        return replace(cls(**record), failure=record["failure"] and Failure(**record["failure"]))


def write_heartbeat(folder: TrainingFolder, heartbeat: Heartbeat) -> None:
    write_record(folder.ranks, f"{heartbeat.rank}.json", "training", asdict(heartbeat))


def read_heartbeats(folder: TrainingFolder) -> list[Heartbeat]:
    """The latest of each worker in this attempt, by rank. On NFS, one can be missing while it is being replaced."""
    records = read_each(folder.ranks, partial(read_sound_record, folder.ranks, kind="training"), _keys(folder.ranks))
    return sorted((Heartbeat.from_json(record) for record in records if record), key=lambda one: one.rank)


def clear_heartbeats(folder: TrainingFolder) -> None:
    for key in _keys(folder.ranks):
        folder.ranks.delete(key)


def _keys(ranks: Store) -> list[str]:
    return [entry.key for entry in ranks.walk() if re.fullmatch(r"\d+\.json", entry.key)]


class HeartbeatWriter:
    """A worker's thread. It also flushes the metrics, and on the first worker keeps `status.json` fresh."""

    def __init__(self, folder: TrainingFolder, rank: int, activity: Activity) -> None:
        self._folder, self._rank, self._activity = folder, rank, activity
        self._run: Run | None = None
        self._notes: list[str] = []
        self._warnings: list[str] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def follow(self, run: "Run", notes: list[str], warnings: list[str]) -> None:
        """The launcher logs the notes and the warnings."""
        self._notes, self._warnings, self._run = notes, warnings, run

    def close(self, state: str, failure: Failure | None = None) -> None:
        self._closing.set()
        self._thread.join()
        self._write(state, failure)

    def _keep_writing(self) -> None:
        while True:
            with suppress(KfvisionError):  # a full disk is for the next checkpoint to report
                self._write("running" if self._run else "starting")
            if self._closing.wait(self._folder.status_interval_s):
                return

    def _write(self, state: str, failure: Failure | None = None) -> None:
        activity, run = self._activity, self._run
        heartbeat = Heartbeat(self._rank, os.getpid(), time.time(), activity.phase, activity.beats, failure)
        write_heartbeat(self._folder, heartbeat)
        if run:
            run.metrics.flush()
        if self._rank == 0 and run:
            notes = [*self._notes, *filter(None, (run.forecast.note, run.metrics.wait_note))]
            more: dict[str, Any] = {
                "resumed_from_step": run.resumed_from_step,
                "notes": notes,
                "warnings": self._warnings,
            }
            if run.needs_probe:
                more["features"] = (probing.done, probing.total) if (probing := run.probing) else (0, 0)
            self._folder.write_status(state, run.history.step, run.job.steps, **run.metrics.latest, **more)
        elif self._rank == 0:
            self._folder.set_state(state)


class HangDetector:
    """It times changes by the launcher's clock alone, since those of other nodes may be off."""

    def __init__(self, workers: int, timeout_s: float) -> None:
        self._workers, self._timeout_s = workers, timeout_s
        self._seen: dict[int, Heartbeat] = {}
        self._silent_s = dict.fromkeys(range(workers), 0.0)  # since each worker's last heartbeat
        self._idle_s = 0.0  # since any worker made progress

    def check(self, heartbeats: Sequence[Heartbeat], seconds_passed: float) -> Failure | None:
        seconds = min(seconds_passed, _LONGEST_POLL_S)
        self._idle_s += seconds
        self._silent_s = {rank: silent + seconds for rank, silent in self._silent_s.items()}
        for heartbeat in heartbeats:
            before = self._seen.get(heartbeat.rank)
            self._seen[heartbeat.rank] = heartbeat
            if heartbeat != before:
                self._silent_s[heartbeat.rank] = 0
            if before is None or heartbeat.beats != before.beats:
                self._idle_s = 0
        is_starting = len(heartbeats) < self._workers or any(
            one.phase == STARTING and self._silent_s[one.rank] < self._timeout_s for one in heartbeats
        )
        limit = max(self._timeout_s, _STARTING_TIMEOUT_S) if is_starting else self._timeout_s
        if self._idle_s < limit:
            return None
        return Failure(f"{self._culprits(heartbeats)}: no progress for {limit:g} s (faults.timeout_s).", may_pass=True)

    def _culprits(self, heartbeats: Sequence[Heartbeat]) -> str:
        silent = {rank for rank, seconds in self._silent_s.items() if seconds > self._timeout_s / 2}
        if frozen := sorted(silent - _ended_ranks(heartbeats)):
            return f"{_name_workers(frozen)} stopped answering"
        stuck = [one for one in heartbeats if one.phase not in (WAITING, BACKWARD, ENDED)]
        in_backward = [one for one in heartbeats if one.phase == BACKWARD]
        # A backward pass exchanges gradients. If several workers are all in one, none of them is to blame.
        if not stuck and len(in_backward) < max(2, len(heartbeats)):
            stuck = in_backward
        if stuck:
            return f"{_name_workers([one.rank for one in stuck])} hung while {stuck[0].phase}"
        return "The workers all wait for each other, so the network or a device is at fault"


def cause_of_failure(heartbeats: Sequence[Heartbeat], workers: int) -> Failure:
    """The earliest failure counts, since the other workers fail only for having lost that one."""
    failures = [(one.at, one.failure) for one in sorted(heartbeats, key=lambda one: one.at) if one.failure]
    for _, failure in failures:
        if not failure.lost_peer:
            return failure
    silent = sorted(set(range(workers)) - _ended_ranks(heartbeats))
    if failures:
        failed_at, failure = failures[0]
        heard_at = {one.rank: one.at for one in heartbeats}
        silent = [rank for rank in silent if heard_at.get(rank, 0) < failed_at]
        if not silent:
            return failure
    return Failure(f"{_name_workers(silent) if silent else 'torchrun'} died without a word.", may_pass=True)


def _ended_ranks(heartbeats: Sequence[Heartbeat]) -> set[int]:
    return {one.rank for one in heartbeats if one.failure or one.phase == ENDED}


def _name_workers(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, ranks[:_NAMED_RANKS])) + (", …" if len(ranks) > _NAMED_RANKS else "")
    return f"Workers {listed}" if len(ranks) > 1 else f"Worker {listed}"
