"""Runs a training's workers on this machine under torchrun, and restarts them when one dies or hangs."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from kfvision import progress
from kfvision.errors import InputError, KfvisionError, Stopped
from kfvision.launch.health import HangDetector, cause_of_failure
from kfvision.machine import usable_cores
from kfvision.recipe.trainer_keys import FaultsSection
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.folder import Failure, TrainingFolder

_POLL_S = 0.25
_LOG = "workers.log"


def run_workers(folder: TrainingFolder, workers: int, faults: FaultsSection, on_poll: Callable[[], None]) -> int:
    """Gives the number of restarts, once the training has its result. A signal lets the workers save first."""
    restarts = restarts_in_place = 0
    while True:
        saved_before = saved_steps(folder.checkpoints)[-1:]
        failure = _attempt(folder, workers, faults, on_poll)
        if failure is None:
            return restarts
        if saved_steps(folder.checkpoints)[-1:] > saved_before:
            restarts_in_place = 0
        if not failure.may_pass or restarts_in_place == faults.restarts:
            folder.set_state("failed")
            if failure.exit_status == InputError.exit_status:
                raise InputError(failure.message)
            raise KfvisionError(f"{failure.message}\nThe workers' log is {folder.store.uri_of(_LOG)}")
        restarts, restarts_in_place = restarts + 1, restarts_in_place + 1
        progress.note(f"{failure.message} Restarting the workers ({restarts_in_place} of {faults.restarts}).")


def _attempt(
    folder: TrainingFolder, workers: int, faults: FaultsSection, on_poll: Callable[[], None]
) -> Failure | None:
    folder.clear_reports()
    folder.set_state("starting")
    agent = _start_agent(folder, workers)
    try:
        hang = _watch(agent, folder, HangDetector(workers, faults.timeout_s), on_poll)
    except BaseException:
        _end(agent, faults.grace_s)
        if folder.read_result() is None:
            with suppress(KfvisionError):
                folder.set_state("stopped")
        raise
    _end(agent, grace_s=0)
    on_poll()
    if folder.read_result() is not None:
        return None
    if (folder.read_status() or {}).get("state") == "stopped":  # a signal went to a worker, and all agreed on it
        raise Stopped
    return hang or cause_of_failure(folder.read_reports(), workers)


def _start_agent(folder: TrainingFolder, workers: int) -> subprocess.Popen[bytes]:
    command = [
        *(sys.executable, "-m", "kfvision.training.node", folder.store.uri, f"--parent={os.getpid()}"),
        *("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}"),
    ]
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // workers)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONSAFEPATH": "1",  # a user's timm.py in the current folder is not timm
        "PYTHONUNBUFFERED": "1",
        # glibc would hand each step's activations back to the kernel, and fault them in again in the next.
        "MALLOC_MMAP_THRESHOLD_": str(2**30),
        "MALLOC_TRIM_THRESHOLD_": str(2**32),
    }
    with folder.store.local_path(_LOG).open("ab") as log:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=defaults | os.environ, start_new_session=True
        )


def _watch(
    agent: subprocess.Popen[bytes], folder: TrainingFolder, detector: HangDetector, on_poll: Callable[[], None]
) -> Failure | None:
    """Until the agent ends, or the workers hang."""
    polled_at = time.monotonic()
    while not _has_ended(agent, _POLL_S):
        if not (reports := folder.read_reports()):
            folder.set_state("starting")  # the first worker takes this over
        now = time.monotonic()
        if hang := detector.check(reports, now - polled_at):
            return hang
        polled_at = now
        on_poll()
    return None


def _end(agent: subprocess.Popen[bytes], grace_s: float) -> None:
    agent.terminate()
    if not _has_ended(agent, grace_s):
        os.killpg(agent.pid, signal.SIGKILL)
        agent.wait()
        if grace_s:
            progress.note(f"The workers had not saved within {grace_s:g} s (faults.grace_s), and were killed.")


def _has_ended(agent: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        agent.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
