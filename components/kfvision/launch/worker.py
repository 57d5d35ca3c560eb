"""What torchrun starts on each rank. Its arguments are torchrun's pid and the training's URI."""

import os
import re
import signal
import sys
import traceback
from contextlib import suppress

import torch

from kfvision.data.loading.feed import DaliFailed
from kfvision.data.loading.processes import is_lost_process
from kfvision.errors import InputError, KfvisionError, Unavailable
from kfvision.launch.accelerators import own_device, summarize_warnings, warning_of_node
from kfvision.launch.heartbeat import ENDED, Failure, HeartbeatWriter
from kfvision.launch.torchrun import STOP_SIGNALS
from kfvision.storage import open_store
from kfvision.storage.retries import trust_settings
from kfvision.system.machine import exit_with_parent, tune_garbage_collector
from kfvision.training.activity import Activity
from kfvision.training.auto_settings import micro_batch_size
from kfvision.training.batch_norm import batch_norms
from kfvision.training.distributed import World
from kfvision.training.loop import train
from kfvision.training.out_of_memory import TooManySamples, is_out_of_memory
from kfvision.training.outcome import count_parameters, write_outcome
from kfvision.training.run import Run
from kfvision.training.time_trial import time_training
from kfvision.training.training_folder import TrainingFolder

_STOPPED_EXIT_STATUS = 75  # not 0, after which torchrun would wait five minutes for the other nodes
_MORE_MEMORY = "use a device with more free memory"
_NOT_DETERMINISTIC = re.compile(r"(.+) does not have a deterministic implementation")


def main(torchrun_pid: int, training_uri: str) -> int:
    exit_with_parent(torchrun_pid)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # until the first step, there is nothing to save
    tune_garbage_collector()
    trust_settings()
    folder, rank, activity = TrainingFolder(open_store(training_uri)), int(os.environ["RANK"]), Activity()
    heartbeat = HeartbeatWriter(folder, rank, activity)
    try:
        finished = _work(folder, rank, heartbeat, activity)
        activity.enter(ENDED)
        heartbeat.close("finished" if finished else "stopped")
    except Exception as error:
        with suppress(KfvisionError):  # on a full disk, the launcher meets the same error
            heartbeat.close("failed", _as_failure(error, rank))
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # with a peer gone, a communicator's destructor may hang
    return 0 if finished else _STOPPED_EXIT_STATUS


def _work(folder: TrainingFolder, rank: int, heartbeat: HeartbeatWriter, activity: Activity) -> bool:
    """False if a signal came before the end."""
    recipe = folder.read_job().recipe
    size, local_rank, on_node = (int(os.environ[name]) for name in ("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    device = own_device(recipe["train"]["device"], local_rank, on_node, size)
    warning = warning_of_node(recipe["train"]["device"], device, size > on_node) if local_rank == 0 else None
    world = World(rank, size, on_node, device, activity=activity).join(recipe["faults"]["timeout_s"])
    warnings = summarize_warnings(world.gather(warning), on_node)

    run = Run(folder, world)
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    heartbeat.follow(run, _notes(run), warnings)
    if run.is_trial:
        timings = time_training(run, should_stop=lambda: bool(signals))
        finished = timings is not None
        if timings and world.is_main:
            folder.write_result(timings)
    else:
        finished = train(run, should_stop=lambda: bool(signals))
        if finished and world.is_main:
            activity.enter("writing the bundle")
            folder.write_result(write_outcome(run))
    world.leave()
    return finished


def _notes(run: Run) -> list[str]:
    notes = [f"Passed over the damaged checkpoint of step {step}." for step in run.checkpoints.damaged_steps]
    if run.settings.micro_batches != run.task.recipe.train.accumulate:
        notes.append(_note_on_micro_batches(run))
    if run.resumed_from_step:
        return [*notes, f"Resuming after step {run.resumed_from_step}."]
    counts = "Training {trained_parameters:,} of {parameters:,} parameters".format(**count_parameters(run))
    where = f"{run.world.size} x {run.world.device.type}"
    if not run.job.steps:
        counts = "Fitting only the last layer"
    return [*notes, *run.loaded.notes(), f"{counts} on {where}, in {run.settings.precision}."]


def _note_on_micro_batches(run: Run) -> str:
    train, count = run.task.recipe.train, run.settings.micro_batches
    note = f"To fit in memory, a worker takes each batch in {count} micro-batches, as train.accumulate would."
    if any(layer.training for layer in batch_norms(run.learner.model)):
        samples = micro_batch_size(train, 1 if train.sync_bn else run.world.size, count)
        note += f" BatchNorm's statistics then come from at most {samples} of the batch's {train.batch_size} samples."
    return note


def _as_failure(error: Exception, rank: int) -> Failure:
    if isinstance(error, TooManySamples):
        if error.smaller:  # the user sees this only if the launcher does not lower the limit
            remedy = f"Raise train.accumulate, or {_MORE_MEMORY}."
        else:
            remedy = f"It cannot take fewer. Lower data.size, choose a smaller model.name, or {_MORE_MEMORY}."
        message = f"Worker {rank} {error}.\n{error.__cause__!r}\n{remedy}"
        return Failure(message, smaller=error.smaller, may_be_dalis=isinstance(error.__cause__, DaliFailed))
    if kernel := _NOT_DETERMINISTIC.match(str(error)):
        message = (
            f"train.deterministic is set, but {kernel[1]} has no deterministic kernel on this device. "
            "Set train.deterministic=false, or choose another model.name."
        )
        return Failure(message, InputError.exit_status)
    if isinstance(error, DaliFailed):
        return Failure(f"DALI failed at worker {rank}'s first batch: {error}", may_be_dalis=True)
    if isinstance(error, KfvisionError):
        return Failure(str(error), error.exit_status, may_pass=isinstance(error, Unavailable))
    message = f"Worker {rank} failed with {type(error).__name__}: {error}"
    if is_out_of_memory(error):  # with the model alone, or with a checkpoint's copy of it
        return Failure(f"{message}\nFewer samples would not help. Choose a smaller model.name, or {_MORE_MEMORY}.")
    lost_peer = isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error)  # gloo's is a RuntimeError
    is_transient = isinstance(error, ConnectionError | TimeoutError | torch.AcceleratorError) or is_lost_process(error)
    return Failure(message, may_pass=lost_peer or is_transient, lost_peer=lost_peer)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2]))
