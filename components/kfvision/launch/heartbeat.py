"""Reads the workers' reports: whether the group hangs, and which worker an attempt failed by."""

from collections.abc import Sequence

from kfvision.training.activity import BACKWARD, ENDED, STARTING, WAITING
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.training_folder import Failure, Report, TrainingFolder

# MERGED: What is left of a training whose workers have ended. A stop's message is read from the storage, not assumed.


def last_saved_step(folder: TrainingFolder) -> int:
    resumed_from: int = (folder.read_status() or {}).get("resumed_from_step", 0)  # maybe another training's checkpoint
    return max(saved_steps(folder.checkpoints), default=resumed_from)


def what_is_kept(folder: TrainingFolder) -> str:
    if folder.read_result() is not None:
        return "Finished work is saved"
    status, saved = folder.read_status() or {}, last_saved_step(folder)
    # A launcher also writes "stopped", for workers that it killed. Only their own status says where they resumed.
    if status.get("state") == "stopped" and "resumed_from_step" in status and status["step"] == saved:
        return "Finished work is saved"
    if saved:
        return f"The last checkpoint is of step {saved:,}, and any later steps are lost"
    return "The training has no checkpoint, so only the prepared data is kept"


# MERGED: (the main part)

_STARTING_TIMEOUT_S = 300
_LONGEST_POLL_S = 5  # a longer gap is the launcher's own sleep, and says nothing of the workers


class HangDetector:
    """It times changes by the launcher's clock alone, since those of other nodes may be off."""

    def __init__(self, workers: int, timeout_s: float) -> None:
        self._workers, self._timeout_s = workers, timeout_s
        self._seen: dict[int, Report] = {}
        self._silent_s = dict.fromkeys(range(workers), 0.0)
        self._idle_s = 0.0

    def check(self, reports: Sequence[Report], seconds_passed: float) -> Failure | None:
        seconds = min(seconds_passed, _LONGEST_POLL_S)
        self._idle_s += seconds
        self._silent_s = {rank: silent + seconds for rank, silent in self._silent_s.items()}
        for report in reports:
            before, self._seen[report.rank] = self._seen.get(report.rank), report
            if report != before:
                self._silent_s[report.rank] = 0
            if before is None or report.beats != before.beats:
                self._idle_s = 0
        is_starting = len(reports) < self._workers or any(
            report.phase == STARTING and self._silent_s[report.rank] < self._timeout_s for report in reports
        )
        limit = max(self._timeout_s, _STARTING_TIMEOUT_S) if is_starting else self._timeout_s
        if self._idle_s < limit:
            return None
        return Failure(f"{self._culprits(reports)}: no progress for {limit:g} s (faults.timeout_s).", may_pass=True)

    def _culprits(self, reports: Sequence[Report]) -> str:
        spoke_last = {report.rank for report in reports if report.failure or report.phase == ENDED}
        silent = {rank for rank, seconds in self._silent_s.items() if seconds > self._timeout_s / 2}
        if frozen := sorted(silent - spoke_last):
            return f"{_workers(frozen)} stopped answering"
        stuck = [report for report in reports if report.phase not in (WAITING, BACKWARD, ENDED)]
        behind = [report for report in reports if report.phase == BACKWARD]
        if stuck or 0 < len(behind) < max(2, len(reports)):
            return f"{_workers([report.rank for report in stuck or behind])} hung while {(stuck or behind)[0].phase}"
        return "The workers all wait for each other, so the network or a device is at fault"


def cause_of_failure(reports: Sequence[Report], workers: int) -> Failure:
    """The others fail only for having lost the first, so the earliest end counts."""
    failed = sorted((report for report in reports if report.failure), key=lambda report: report.at)
    for report in failed:
        if report.failure and not report.failure.lost_peer:
            return report.failure
    silent = sorted(
        set(range(workers)) - {report.rank for report in reports if report.failure or report.phase == ENDED}
    )
    heard_at = {report.rank: report.at for report in reports}
    silent = [rank for rank in silent if not failed or heard_at.get(rank, 0) < failed[0].at]
    if failed and failed[0].failure and not silent:
        return failed[0].failure
    return Failure(f"{_workers(silent) if silent else 'torchrun'} died without a word.", may_pass=True)


def _workers(ranks: Sequence[int]) -> str:
    return f"Worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:10]))}{', …' * (len(ranks) > 10)}"
