"""Runs a training's workers on this machine, under torchrun."""

import os
import subprocess
import sys
from collections.abc import Callable

from kfvision.errors import InputError, KfvisionError, Stopped
from kfvision.machine import usable_cores
from kfvision.training.folder import TrainingFolder

_POLL_S = 0.25
_GRACE_S = 120  # for the step in flight and a checkpoint; torchrun's own default is 30
_LOG = "workers.log"


def run_workers(folder: TrainingFolder, workers: int, use_gpus: bool, on_poll: Callable[[], None]) -> None:
    """Return when the training has its result. If a signal stops this process, the workers save first."""
    folder.take_first_failure()
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *(f"--nproc-per-node={workers}", f"--shutdown-timeout={_GRACE_S}"),
        *("-m", "kfvision.training.worker", folder.store.uri, "--stdin-is-lifeline", *([] if use_gpus else ["--cpu"])),
    ]
    with folder.store.local_path(_LOG).open("ab") as log:
        # In a session of its own, torchrun hears of Ctrl-C only from us, and so only once.
        agent = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=_environment(workers), start_new_session=True
        )
    with agent:
        try:
            while not _has_ended(agent):
                on_poll()
        finally:
            agent.terminate()
            agent.wait()
    on_poll()
    if folder.read_result() is None:
        raise _failure(folder, agent.returncode)


def _has_ended(agent: subprocess.Popen[bytes]) -> bool:
    try:
        agent.wait(_POLL_S)
    except subprocess.TimeoutExpired:
        return False
    return True


def _environment(workers: int) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // workers)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONSAFEPATH": "1",  # a user's timm.py in the current folder is not timm
        # glibc would hand each step's activations back to the kernel, and fault them in again in the next.
        "MALLOC_MMAP_THRESHOLD_": str(2**30),
        "MALLOC_TRIM_THRESHOLD_": str(2**32),
    }
    return defaults | dict(os.environ)


def _failure(folder: TrainingFolder, exit_status: int) -> BaseException:
    status = folder.read_status()
    if status and status["state"] == "stopped":
        return Stopped()
    if status:
        folder.write_status("failed", status["step"], status["steps"])
    failure = folder.take_first_failure()
    if failure and failure["exit_status"] == InputError.exit_status:
        return InputError(failure["message"])
    cause = (
        failure["message"]
        if failure
        else f"A worker was killed (torchrun ended with {exit_status}). If memory ran out, lower train.batch_size."
    )
    return KfvisionError(f"{cause}\nThe workers' log is {folder.store.uri_of(_LOG)}")
