"""What torchrun starts on each rank, with its own pid and the training's URI as the arguments."""

import gc
import os
import signal
import sys
import traceback
from contextlib import suppress

import torch

from kfvision.data.loading.feed import DaliFailed
from kfvision.data.loading.processes import is_lost_process
from kfvision.errors import KfvisionError, Unavailable
from kfvision.launch.torchrun import STOP_SIGNALS
from kfvision.storage import open_store
from kfvision.storage.retries import trust_settings
from kfvision.system.machine import exit_with_parent
from kfvision.training.activity import ENDED, Activity, StatusWriter
from kfvision.training.auto_settings import micro_batch_size
from kfvision.training.batch_norm import batch_norms
from kfvision.training.determinism import as_refusal
from kfvision.training.distributed import World
from kfvision.training.loop import train
from kfvision.training.out_of_memory import TooManySamples, is_out_of_memory
from kfvision.training.outcome import count_parameters, write_outcome
from kfvision.training.run import Run
from kfvision.training.training_folder import Failure, TrainingFolder

_STOPPED_EXIT_STATUS = 75  # not 0, for which the agents on other nodes would wait five minutes
_MORE_MEMORY = "use a device with more free memory"


def main(torchrun_pid: int, training_uri: str) -> int:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # until the first step, there is nothing to save
    gc.freeze()  # or each full collection would stall a step, to go through all that was imported
    exit_with_parent(torchrun_pid)
    trust_settings()
    folder, rank, activity = TrainingFolder(open_store(training_uri)), int(os.environ["RANK"]), Activity()
    status = StatusWriter(folder, rank, activity)
    try:
        finished = _work(folder, status, activity)
        activity.enter(ENDED)
        status.close("finished" if finished else "stopped")
    except Exception as error:
        with suppress(KfvisionError):  # on a full disk, the launcher meets the same error
            status.close("failed", _as_failure(error, rank))
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # with a peer gone, a communicator's destructor may hang
    return 0 if finished else _STOPPED_EXIT_STATUS


def _work(folder: TrainingFolder, status: StatusWriter, activity: Activity) -> bool:
    recipe = folder.read_job().recipe
    run = Run(folder, World.join(recipe["train"]["device"], recipe["faults"]["timeout_s"], activity))
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    status.follow(run, [*run.world.warnings, *_notes(run)])
    finished = train(run, lambda: bool(signals))
    if finished and run.world.is_main:
        activity.enter("writing the bundle")
        folder.write_result(write_outcome(run))
    run.world.leave()
    return finished


def _notes(run: Run) -> list[str]:
    notes = [f"Passed over the damaged checkpoint of step {step}." for step in run.checkpoints.damaged_steps]
    notes += _notes_on_pieces(run)
    if run.resumed_from_step:
        return [*notes, f"Resuming after step {run.resumed_from_step}."]
    counts = "Training {trained_parameters:,} of {parameters:,} parameters".format(**count_parameters(run))
    return [
        *notes,
        *run.loaded.notes(),
        f"{counts} on {run.world.size} x {run.world.device.type}, in {run.settings.precision}.",
    ]


def _notes_on_pieces(run: Run) -> list[str]:
    train, pieces = run.task.recipe.train, run.settings.pieces
    if pieces == train.accumulate:
        return []
    note = f"To fit in memory, a worker takes its share of each batch in {pieces} pieces, as train.accumulate would."
    if any(layer.training for layer in batch_norms(run.learner.model)):
        samples = micro_batch_size(train, 1 if train.sync_bn else run.world.size, pieces)
        note += f" BatchNorm's statistics then come from at most {samples} of the batch's {train.batch_size} samples."
    return [note]


def _as_failure(error: Exception, rank: int) -> Failure:
    if isinstance(error, TooManySamples):
        remedy = f"It cannot take fewer. Lower data.size, choose a smaller model.name, or {_MORE_MEMORY}."
        if error.smaller:  # shown only if the launcher does not lower the limit
            remedy = f"Raise train.accumulate, or {_MORE_MEMORY}."
        message = f"Worker {rank} {error}.\n{error.__cause__!r}\n{remedy}"
        return Failure(message, smaller=error.smaller, may_be_dalis=isinstance(error.__cause__, DaliFailed))
    error = as_refusal(error) or error
    if isinstance(error, DaliFailed):
        return Failure(f"DALI failed at worker {rank}'s first batch: {error}", may_be_dalis=True)
    if isinstance(error, KfvisionError):
        return Failure(str(error), error.exit_status, may_pass=isinstance(error, Unavailable))
    message = f"Worker {rank} failed with {type(error).__name__}: {error}"
    if is_out_of_memory(error):  # with the model alone, or with a checkpoint's copy of it
        return Failure(f"{message}\nFewer samples would not help. Choose a smaller model.name, or {_MORE_MEMORY}.")
    lost_peer = isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error)  # gloo's is a RuntimeError
    is_machines = isinstance(error, ConnectionError | TimeoutError | torch.AcceleratorError) or is_lost_process(error)
    return Failure(message, may_pass=lost_peer or is_machines, lost_peer=lost_peer)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2]))
