"""torchrun's agent on one node: `python -m kfvision.training.node TRAINING_URI [torchrun's options]`.

Without an accelerator the workers are forked from it, so torch and timm are imported once and not by each of them.
With one they are spawned: importing those libraries starts CUDA, which a forked process then cannot use.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import time

from kfvision.training.lifeline import exit_with_parent
from kfvision.training.pulse import DEAD


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("training")
    parser.add_argument("--parent", type=int, help="end when this process, the parent, ends")
    arguments, torchrun_options = parser.parse_known_args()
    if arguments.parent:
        exit_with_parent(arguments.parent)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _pass_on)

    from kfvision import devices

    start_method = "fork" if sys.platform == "linux" and not devices.has_accelerator() else "spawn"
    if start_method == "fork":
        import timm  # noqa: F401
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from kfvision.storage import open_store
    from kfvision.training import worker
    from kfvision.training.folder import Failure, Report, TrainingFolder

    # torchrun's own handler of SIGTERM kills the workers at a second signal, or after 30 s, in the middle of a save.
    ours = ["--signals-to-handle=SIGQUIT", f"--start-method={start_method}"]
    try:
        torchrun.main([*torchrun_options, *ours, "--run-path", worker.__file__, arguments.training])
    except ChildFailedError as error:
        for rank, end in error.failures.items():
            if end.exitcode < 0:
                hint = " If memory ran out, raise train.accumulate." if end.exitcode == -signal.SIGKILL else ""
                failure = Failure(f"Worker {rank} was killed by {end.signal_name()}.{hint}", may_pass=True)
                report = Report(rank, end.pid, time.time(), DEAD, 0, failure)
                TrainingFolder(open_store(arguments.training)).write_report(report)
        return 1
    return 0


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
