"""`train.resume_from`: a new training that goes on from another one's checkpoint, with its step and optimizer."""

import re
from contextlib import suppress

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError
from kfvision.launch.weight_sources import copy_checkpoint, read_file_record
from kfvision.storage import Store, open_file
from kfvision.tasks import task_from_record
from kfvision.tasks.protocol import Task
from kfvision.training.checkpoint_files import key_of, read_checkpoint, saved_steps
from kfvision.training.folder import StartingWeights, TrainingFolder
from kfvision.training.selection import Selection

_KEY = "train.resume_from"
_BY_ID = re.compile(r"([0-9a-f]{20})(?:@(-?\w+))?")


def is_present_file(reference: str) -> bool:
    store, key = open_file(reference)
    return not _BY_ID.fullmatch(reference) and store.exists(key)


def copy_resumed(reference: str, task: Task, dataset: Dataset, steps: int) -> StartingWeights:
    """`reference` is `ID@last`, `ID@best`, `ID@METRIC` or a checkpoint's file."""
    if named := _BY_ID.fullmatch(reference):
        store = TrainingFolder(dataset.workspace.training(named[1])).checkpoints
        key = key_of(_find_step(store, named[2] or "last"))
    else:
        store, key = open_file(reference)
    record, remedy = read_file_record(store, key, _KEY), "To take only its weights, give it as model.pretrained."
    if record is None:
        raise InputError(f"{_KEY}: {store.uri_of(key)} is not a checkpoint. {remedy}")
    step, batch_size = record["history"]["step"], record["recipe"]["train"]["batch_size"]
    if record["dataset_id"] != dataset.id:
        raise InputError(f"{_KEY}: {store.uri_of(key)} was trained on another dataset. {remedy}")
    if batch_size != task.recipe.train.batch_size:
        raise InputError(f"{_KEY}: {store.uri_of(key)} counts its steps with train.batch_size {batch_size}. {remedy}")
    if step > steps:
        raise InputError(f"{_KEY} is at step {step}, and this training ends at {steps}. Raise train.epochs.")
    read_checkpoint(store, key)  # a damaged one must not be kept as the starting point
    return copy_checkpoint("resume", store, key, dataset.workspace.weights())


def _find_step(store: Store, which: str) -> int:
    steps = saved_steps(store)
    for newest in reversed(steps):
        with suppress(InputError):
            _, record = read_checkpoint(store, key_of(newest))
            break
    else:
        raise InputError(
            f"{_KEY}: there is no whole checkpoint in {store.uri}. Name an earlier training as ID@{which}."
        )
    if which == "last":
        return newest
    task = task_from_record(record["recipe"])
    if which != "best" and which.removeprefix("-") not in task.metric_names:
        raise InputError(f"{_KEY}: after the @ comes last, best, or one of: {', '.join(task.metric_names)}.")
    best = Selection(task).ranking(record["history"]["validations"], None if which == "best" else which)[:1]
    if not best or best[0].step not in steps:
        raise InputError(f"{_KEY}: {store.uri} has no checkpoint for '{which}'. It needs val, and checkpoint.best_by.")
    return best[0].step
