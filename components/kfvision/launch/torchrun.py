"""torchrun's agent on one node. `Agent` starts it, and gives it its order on standard input.

Without an accelerator the workers are forked from it, so torch and timm are imported once and not by each of them.
With one they are spawned: importing those libraries starts CUDA, which a forked process then cannot use.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
from typing import Any

from kfvision.system.interpreter import spare_full_collections
from kfvision.system.machine import exit_with_parent
from kfvision.training.heartbeat import DEAD


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--parent", type=int, required=True, help="end when this process, the parent, ends")
    exit_with_parent(parser.parse_args().parent)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _pass_on)
    spare_full_collections()
    try:
        start_method = _import_libraries()
    finally:  # so that the log has the traceback of a failed import
        order = _take_order()

    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from kfvision.launch import worker
    from kfvision.storage import open_store
    from kfvision.training.folder import Failure, Report, TrainingFolder

    # torchrun's own handler of SIGTERM kills the workers at a second signal, or after 30 s, in the middle of a save.
    ours = ["--signals-to-handle=SIGQUIT", f"--start-method={start_method}"]
    training = order["training"].replace("$", "$$")  # torchrun reads a script's arguments as templates
    try:
        torchrun.main([*order["options"], *ours, "--run-path", worker.__file__, training])
    except ChildFailedError as error:
        folder = TrainingFolder(open_store(order["training"]))
        for rank, end in error.failures.items():
            if end.exitcode < 0:
                hint = " If memory ran out, raise train.accumulate." if end.exitcode == -signal.SIGKILL else ""
                message = f"Worker {rank} was killed by {end.signal_name()}.{hint}"
                failure = Failure(message, may_pass=True, is_crash=end.exitcode == -signal.SIGSEGV)
                report = Report(rank, end.pid, time.time(), DEAD, 0, failure)
                folder.write_report(report)
        return 1
    return 0


def _import_libraries() -> str:
    """Gives the way to start workers."""
    from kfvision.system import devices

    if sys.platform != "linux" or devices.has_accelerator():
        return "spawn"
    import timm  # noqa: F401

    return "fork"


def _take_order() -> Any:
    order = json.load(sys.stdin)
    if order["log"]:
        log = os.open(order["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
    return order


def _pass_on(number: int, _: object) -> None:
    workers = multiprocessing.active_children()
    for process in workers:
        process.terminate()
    if not workers:
        os._exit(128 + number)


if __name__ == "__main__":
    exit_status = main()
    sys.stderr.flush()
    os._exit(exit_status)  # unloading torch would take another second
