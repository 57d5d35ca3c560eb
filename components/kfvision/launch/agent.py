"""Starts and ends torchrun's agent as a child of this process, which needs no torch."""

import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kfvision.system.machine import usable_cores

log = logging.getLogger(__name__)

MALLOC_SETTINGS = {
    # glibc would hand each step's activations back to the kernel, and fault them in again in the next.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # transparent huge pages
}


class Agent:
    """Its process imports torch at once, and then waits for `start`."""

    def __init__(self, workers: int, defaults: Mapping[str, str]) -> None:
        """`defaults` are variables, which the user's own replace."""
        self._workers = workers
        environment = {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // workers)),
            "PYTHONSAFEPATH": "1",  # a user's timm.py in the current folder is not timm
            "PYTHONUNBUFFERED": "1",
            **MALLOC_SETTINGS,
            **defaults,
            # torchrun takes these for its options.
            **{name: value for name, value in os.environ.items() if not name.startswith("PET_")},
        }
        self._process = subprocess.Popen(
            [sys.executable, "-m", "kfvision.launch.torchrun", f"--parent={os.getpid()}"],
            stdin=subprocess.PIPE,
            stdout=2,  # standard output may be promised to --json
            env=environment,
            start_new_session=True,
        )

    def start(self, training_uri: str, options: Sequence[str], log: Path | None = None) -> None:
        """`options` are torchrun's. Without `log`, it writes to this process's standard error."""
        assert self._process.stdin
        options = [f"--nproc-per-node={self._workers}", *options]
        with suppress(BrokenPipeError), self._process.stdin as pipe:  # `has_ended` tells of an agent that died
            pipe.write(json.dumps({"training": training_uri, "options": options, "log": log and str(log)}).encode())

    def has_ended(self, within_s: float) -> bool:
        try:
            self._process.wait(within_s)
        except subprocess.TimeoutExpired:
            return False
        return True

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def end(self, grace_s: float) -> None:
        self.ask_to_stop()
        if not self.has_ended(grace_s):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            if grace_s:
                log.info(f"The workers had not saved within {grace_s:g} s (faults.grace_s), and were killed.")
        if self._process.stdin:
            self._process.stdin.close()
