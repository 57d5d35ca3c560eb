"""torchrun as a child process, which is the one way that workers start: on any device, here or in a pod.

`Torchrun` is the launcher's handle, and needs no torch. The child runs `main`, which is torchrun with three additions:
it ends with the launcher, a second signal does not cut a save short, and it reports a worker that was killed.
"""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from kfvision.system.machine import exit_with_parent, may_have_accelerator, tune_garbage_collector, usable_cores

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from kfvision.training.training_folder import TrainingFolder

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

# glibc would hand each step's activations back to the kernel, and fault them in again in the next step.
# A GPU worker has its activations on the device, so there these settings would only hold on to memory.
CPU_MALLOC_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # transparent huge pages
}

_SHUTDOWN_TIMEOUT_S = 7 * 24 * 3600  # torchrun would kill saving workers after 30 s. `Torchrun.end` keeps the time.


class Torchrun:
    """One attempt's workers on this node.

    Linux ends them when the thread that made this object ends, so that thread must wait for them.
    """

    def __init__(
        self,
        folder: "TrainingFolder",
        workers: int,
        options: Sequence[str],
        variables: Mapping[str, str] | None = None,
        log_file: Path | None = None,
    ) -> None:
        """`options` are torchrun's. The user's own variables replace `variables`."""
        environment = {**(variables or {}), **worker_environment(folder.read_job().recipe["train"]["device"], workers)}
        arguments = [str(os.getpid()), folder.store.uri, f"--nproc-per-node={workers}", *options]
        # Never standard output, which may be promised to --json.
        with log_file.open("ab") if log_file else nullcontext(2) as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,  # Ctrl-C goes to the launcher alone
            )

    def has_ended(self, within_s: float) -> bool:
        try:
            self._process.wait(within_s)
        except subprocess.TimeoutExpired:
            return False
        return True

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def end(self, grace_s: float) -> None:
        """Give the workers this long to save, and then kill them. Another interrupt ends the wait."""
        self.ask_to_stop()
        try:
            if not self.has_ended(grace_s) and grace_s:
                log.warning("The workers had not saved within %g s (faults.grace_s), and were killed.", grace_s)
        finally:
            self._process.kill()  # the workers end with it
            self._process.wait()


def worker_environment(device: str, workers: int) -> dict[str, str]:
    """`device` is the value of train.device, and `workers` the number on this node."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, usable_cores() // workers)),
        "PYTHONSAFEPATH": "1",  # a user's timm.py in the current folder is not timm
        "PYTHONUNBUFFERED": "1",
    }
    if device == "cpu" or (device == "auto" and not may_have_accelerator()):
        defaults |= CPU_MALLOC_SETTINGS
    # A training operator sets PET_* for a torchrun of its own, and ours would take them for its options.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    # Workers import what this process can, such as a user's module beside a script or a notebook.
    folders = [str(Path(entry).absolute()) for entry in sys.path]
    search_path = os.pathsep.join(folder for folder in folders if os.pathsep not in folder)
    return defaults | inherited | {"PYTHONPATH": search_path}


def main(launcher_pid: int, training_uri: str, options: Sequence[str]) -> int:
    """The child process."""
    exit_with_parent(launcher_pid)
    tune_garbage_collector()
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    def stop_once(number: int, _: object) -> None:
        """torchrun's own handler raises at every signal, which ends its wait for the workers."""
        for stop_signal in STOP_SIGNALS:
            signal.signal(stop_signal, signal.SIG_IGN)
        raise SignalException("asked to stop", signal.Signals(number))

    for number in STOP_SIGNALS:
        signal.signal(number, stop_once)
    stopping = ["--signals-to-handle=SIGQUIT", f"--shutdown-timeout={_SHUTDOWN_TIMEOUT_S}"]
    # torchrun reads a worker's arguments as templates.
    worker = ["-m", "kfvision.launch.worker", str(os.getpid()), training_uri.replace("$", "$$")]
    try:
        torchrun.run(torchrun.parse_args([*options, *stopping, *worker]))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        _report_killed_workers(training_uri, error)
        return 1
    return 0


def _report_killed_workers(training_uri: str, error: "ChildFailedError") -> None:
    """A worker that a signal has killed could not say so itself."""
    # Imported only now, or every start would wait for them.
    from kfvision.launch.heartbeat import DEAD, Failure, Heartbeat, write_heartbeat
    from kfvision.storage import open_store
    from kfvision.training.training_folder import TrainingFolder

    folder = TrainingFolder(open_store(training_uri))
    _, first = error.get_first_failure()
    for rank, end in error.failures.items():
        # After the first failure, torchrun sends the others SIGTERM, and much later SIGKILL.
        is_by_torchrun = end is not first and (end.exitcode == -signal.SIGTERM or end.timestamp > first.timestamp + 1)
        if end.exitcode < 0 and not is_by_torchrun:
            hint = " If memory ran out, raise train.accumulate." if end.exitcode == -signal.SIGKILL else ""
            message = f"Worker {rank} was killed by {end.signal_name()}.{hint}"
            failure = Failure(message, may_pass=True, is_crash=end.exitcode == -signal.SIGSEGV)
            write_heartbeat(folder, Heartbeat(rank, end.pid, time.time(), DEAD, 0, failure))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
