"""What the workers are to do, and the id that it gives the training."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.samples import Sample
from kfvision.data.source.splits import SPLITS
from kfvision.errors import InputError
from kfvision.identity import TRAINING_REVISION, content_id
from kfvision.inference.bundle import FILES, RECORD, TRAINED_KEYS, WEIGHTS, Bundle, read_trained_keys
from kfvision.inference.leakage import leaked_in_val
from kfvision.launch.starting_weights import (
    champions_weights,
    copy_resumed,
    is_moving,
    is_present_file,
    once,
    pretrained_weights,
    resolved_model,
)
from kfvision.storage.records import Damaged
from kfvision.system import user_code
from kfvision.tasks.protocol import Task
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.intervals import Intervals
from kfvision.training.selection import ModelSelection
from kfvision.training.training_folder import Job, StartingWeights, TrainingFolder, is_whole, sha256_of_copy

log = logging.getLogger(__name__)


# MERGED: Whether a training has left all that later steps need. If not, its workers write that again from the
# checkpoints.


def is_finished(folder: TrainingFolder, dataset: Dataset) -> bool:
    if folder.read_result() is None or not folder.bundle.exists(RECORD):
        return False
    try:
        bundle = Bundle(folder.bundle)
        bundle.verify()
    except Damaged:
        return False
    return _agrees_with_the_workspace(bundle, folder, dataset)


def reuse_or_reopen(folder: TrainingFolder, job: Job, dataset: Dataset) -> bool:
    """Whether it is finished. Call this with the training's lock."""
    if is_finished(folder, dataset):
        _mend_small_files(folder, job)
        return True
    if folder.bundle.exists(WEIGHTS) and not saved_steps(folder.checkpoints):
        _put_bundle_aside(folder)
    if folder.has_result():
        log.info(f"The model or the result of training {job.id} is damaged or missing, so it is made again.")
        folder.delete_result()
    return False


def _put_bundle_aside(folder: TrainingFolder) -> None:
    """Training again may give other weights, as it does on a GPU."""
    files = {name: folder.bundle.read(name) for name in FILES if folder.bundle.exists(name)}
    aside = folder.store.child(f"bundle-{sha256_of_copy(files.values())[:8]}")
    for name, content in files.items():
        aside.write(name, content)
    log.info(f"No checkpoint is left, so the training starts anew. Its earlier model is kept in {aside.uri}.")


def _agrees_with_the_workspace(bundle: Bundle, folder: TrainingFolder, dataset: Dataset) -> bool:
    """In a bundle from before checksums, only the weights show damage by themselves."""
    with suppress(Damaged):
        if bundle.recipe != folder.read_job().recipe:
            return False
    with suppress(Damaged):
        if not np.array_equal(read_trained_keys(bundle.store), read_trained_keys(folder.store)):
            return False
    return bundle.classes == dataset.classes


def _mend_small_files(folder: TrainingFolder, job: Job) -> None:
    try:
        folder.read_job()
    except Damaged:
        folder.write_job(replace(job, recipe=Bundle(folder.bundle).recipe))
    try:
        read_trained_keys(folder.store)
    except Damaged:
        folder.store.write(TRAINED_KEYS, folder.bundle.read(TRAINED_KEYS))
    if folder.read_status() is None:
        folder.write_status("finished", (folder.read_result() or {})["steps"], job.steps)


# MERGED: (the main part)

_ROWS_AT_ONCE = 256


def count_workers(task: Task, nodes: int, gpus_per_node: int) -> int:
    if nodes < 1 or gpus_per_node < 0:
        raise InputError(f"nodes is {nodes} and gpus_per_node is {gpus_per_node}. Give at least 1 and 0.")
    workers, train = nodes * max(1, gpus_per_node), task.recipe.train
    if train.batch_size < workers * train.accumulate:
        pieces = f" with train.accumulate {train.accumulate}" if train.accumulate > 1 else ""
        raise InputError(
            f"train.batch_size is {train.batch_size}, too few for {workers} workers{pieces}. Raise it, or use fewer."
        )
    return workers


def describe_job(task: Task, dataset: Dataset, cpu_only: bool = False) -> Job:
    recipe, workspace = task.recipe, dataset.workspace
    if dataset.task != recipe.task:
        raise InputError(f"{dataset.store.uri} was prepared for '{dataset.task}'. Prepare it with this recipe.")
    items = task.count_items(dataset.labels_of("train"))
    steps = Intervals(recipe, dataset.split_sizes["train"] if items is None else sum(items)).steps
    _check_against_data(task, dataset, steps)
    code = user_code.source_sha256(recipe.import_paths())

    def id_with(start: StartingWeights | None) -> str:
        mode = ["resume"] if start and start.kind == "resume" else []
        own_code = [code] if code else []
        return content_id(TRAINING_REVISION, dataset.id, start and start.sha256, recipe.result_keys(), *mode, *own_code)

    def pinned(
        reference: str, find: Callable[[], StartingWeights | None], anew: bool = False
    ) -> StartingWeights | None:
        """What a reference meant at this training's first start, though the champion or the best has moved since."""
        question = (recipe.name, id_with(None), recipe.model.pretrained, reference)
        answer = once(workspace.weights(), question, lambda: asdict(found) if (found := find()) else {}, anew)
        start = StartingWeights(**answer) if answer else None
        if start and not anew and is_lost(start):
            log.info(f"The workspace's copy of {start.source} is damaged or missing, so it is looked up again.")
            return pinned(reference, find, anew=True)
        return start

    def is_lost(start: StartingWeights) -> bool:
        """A finished training has no more need of it."""
        folder = TrainingFolder(workspace.training(id_with(start)))
        return not is_whole(start, workspace.weights()) and not is_finished(folder, dataset)

    def pretrained() -> StartingWeights | None:
        if recipe.retrain.start == "champion":
            return pinned("champion", lambda: champions_weights(task, workspace) or pretrained_weights(task, workspace))
        if is_moving(recipe.model.pretrained):
            return pinned("", lambda: pretrained_weights(task, workspace))
        return pretrained_weights(task, workspace)

    reference = recipe.train.resume_from
    if reference == "best":
        reference = f"{id_with(pretrained())}@best"
    start = (
        pretrained()
        if reference == "last"
        else pinned(reference, lambda: copy_resumed(reference, task, dataset, steps), anew=is_present_file(reference))
    )
    record = recipe.model_dump(mode="json") | {"model": resolved_model(task, workspace)}
    record["data"] |= dataset.defined
    if cpu_only:
        record["train"]["device"] = "cpu"
    leaked_val = _leaked_val(start, TrainingFolder(workspace.training(id_with(start))), dataset)
    if (
        leaked_val
        and len(leaked_val) == dataset.split_sizes["val"]
        and (keys := ModelSelection(task).keys_that_need_val())
    ):
        raise InputError(
            f"{keys[0]} chooses by the val split, but the starting weights were trained on all of it. "
            "Add new samples, or change that key."
        )
    return Job(id_with(start), record, dataset.id, start, code, steps, leaked_val)


def _leaked_val(start: StartingWeights | None, folder: TrainingFolder, dataset: Dataset) -> list[int]:
    if start is None or start.kind in ("published", "file") or is_finished(folder, dataset):
        return []
    inherited = read_trained_keys(dataset.workspace.weights().child(start.key).parent())
    rows = leaked_in_val({key.tobytes() for key in inherited}, start.sha256, dataset)
    if rows:
        log.info(f"Left out of val: {len(rows):,} samples that the starting weights have met in training.")
    return rows


def _check_against_data(task: Task, dataset: Dataset, steps: int) -> None:
    recipe = task.recipe
    for key in ModelSelection(task).keys_that_need_val() if not dataset.split_sizes["val"] else ():
        raise InputError(f"{key} chooses by the val split, which is empty. Raise data.val_share, or change that key.")
    if (recipe.profile.start_step or 0) > steps:
        raise InputError(f"profile.start_step is {recipe.profile.start_step}, past the last step, {steps}. Lower it.")
    task.check_samples(_named_samples(dataset))


def _named_samples(dataset: Dataset) -> Iterator[tuple[str, Sample]]:
    """Nothing is read until the first is asked for."""
    for name in SPLITS:
        split = dataset.split(name)
        numbers = range(len(split))
        paths = dataset.paths(name, numbers)
        for start in numbers[::_ROWS_AT_ONCE]:
            for row in split.rows(numbers[start : start + _ROWS_AT_ONCE]):
                yield paths[row.number], row.sample
