"""What torchrun starts on each rank: `python -m kfvision.training.worker TRAINING_URI`."""

import argparse
import os
import signal
import sys
import traceback

from kfvision.errors import KfvisionError
from kfvision.storage import open_store
from kfvision.training.folder import STOPPED_EXIT_STATUS, TrainingFolder
from kfvision.training.lifeline import exit_with_parents
from kfvision.training.status import StatusWriter


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("training")
    parser.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    parser.add_argument("--stdin-is-lifeline", action="store_true")
    arguments = parser.parse_args()

    # All of this comes before torch is imported, which takes seconds.
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    exit_with_parents(arguments.stdin_is_lifeline)
    folder, rank = TrainingFolder(open_store(arguments.training)), int(os.environ["RANK"])
    status = StatusWriter(folder) if rank == 0 else None

    try:
        return _work(folder, status, not arguments.cpu, signals)
    except Exception as error:
        traceback.print_exc()
        is_explained = isinstance(error, KfvisionError)
        message = str(error) if is_explained else f"Worker {rank} failed with {type(error).__name__}: {error}"
        folder.write_failure(rank, message, getattr(error, "exit_status", 1))
        return 1


def _work(folder: TrainingFolder, status: StatusWriter | None, use_gpus: bool, signals: list[int]) -> int:
    import torch

    from kfvision.training.loop import train
    from kfvision.training.run import Run
    from kfvision.training.world import World

    torch.backends.cudnn.benchmark = True
    run = Run(folder, World.join(use_gpus))
    if status:
        status.follow(run.journal, damaged_checkpoints=len(run.checkpoints.passed_over))
    finished = train(run, lambda: bool(signals))
    if status:
        result = run.write_bundle() if finished else None
        status.close("finished" if finished else "stopped")
        if result:
            folder.write_result(result)
    run.world.leave()
    return 0 if finished else STOPPED_EXIT_STATUS


if __name__ == "__main__":
    sys.exit(main())
