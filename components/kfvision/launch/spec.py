"""What a training is: its checked job, the id that the job gives it, and whether it is finished already."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.samples import Sample
from kfvision.data.source.splits import SPLITS
from kfvision.errors import InputError
from kfvision.gate.policy import check_floors_are_metrics
from kfvision.identity import TRAINING_REVISION, content_id
from kfvision.inference.bundle import FILES, RECORD, TRAINED_KEYS, WEIGHTS, Bundle, read_trained_keys
from kfvision.inference.decision import check_can_decide
from kfvision.inference.leakage import leaked_in_val
from kfvision.launch.balance import check_balance, with_balance_resolved
from kfvision.launch.preflight import check_determinism, check_loss_weights, resolve_once, resolved_model
from kfvision.launch.starting_weights import (
    champions_weights,
    copy_resumed,
    is_moving,
    is_present_file,
    pretrained_weights,
)
from kfvision.storage.records import Damaged
from kfvision.system import user_code
from kfvision.tasks.protocol import Task
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.intervals import Intervals
from kfvision.training.selection import ModelSelection
from kfvision.training.training_folder import Job, StartingWeights, TrainingFolder, is_whole, sha256_of_copy
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 256


def count_workers(task: Task, nodes: int, gpus_per_node: int) -> int:
    if nodes < 1 or gpus_per_node < 0:
        raise InputError(f"nodes is {nodes} and gpus_per_node is {gpus_per_node}. Give at least 1 and 0.")
    workers, train = nodes * max(1, gpus_per_node), task.recipe.train
    if train.batch_size < workers * train.accumulate:
        setting = f" with train.accumulate {train.accumulate}" if train.accumulate > 1 else ""
        raise InputError(
            f"train.batch_size is {train.batch_size}, too few for {workers} workers{setting}. Raise it, or use fewer."
        )
    return workers


def check_early(task: Task, workspace: Workspace) -> None:
    """Whatever can be found wrong with a training before its data is prepared."""
    ModelSelection(task)
    check_balance(task)
    check_determinism(task)
    check_floors_are_metrics(task)
    check_can_decide(task)
    task = task.pinned(workspace.weights())
    if task.recipe.task not in task.recipe.import_paths():  # a subclass may have added losses
        check_loss_weights(task, task.loss_names())
    resolved_model(task, workspace)
    if not is_moving(task.recipe.model.pretrained):
        pretrained_weights(task, workspace)


def describe_job(task: Task, dataset: Dataset, cpu_only: bool = False) -> Job:
    if dataset.task != task.recipe.task:
        raise InputError(f"{dataset.store.uri} was prepared for '{dataset.task}'. Prepare it with this recipe.")
    task = with_balance_resolved(task.pinned(dataset.workspace.weights()), dataset)
    recipe, workspace = task.recipe, dataset.workspace
    steps = intervals_of(task, dataset).steps
    _check_against_data(task, dataset, steps)
    resolver = _StartResolver(task, dataset, steps)
    start = resolver.find()
    training_id = resolver.id_with(start)

    record = recipe.model_dump(mode="json") | {"model": resolved_model(task, workspace)}
    record["data"] |= dataset.defined
    if cpu_only:
        record["train"]["device"] = "cpu"
    leaked_val = _leaked_val(start, TrainingFolder(workspace.training(training_id)), dataset)
    keys = ModelSelection(task).keys_that_need_val()
    if keys and leaked_val and len(leaked_val) == dataset.split_sizes["val"]:
        raise InputError(
            f"{keys[0]} chooses by the val split, but the starting weights were trained on all of it. "
            "Add new samples, or change that key."
        )
    return Job(training_id, record, dataset.id, start, resolver.code_sha256, steps, leaked_val)


def intervals_of(task: Task, dataset: Dataset) -> Intervals:
    items = task.training_items(dataset)
    return Intervals(task.recipe, dataset.split_sizes["train"] if items is None else sum(items))


def reuse_or_reopen(folder: TrainingFolder, job: Job, dataset: Dataset) -> bool:
    """Whether it is finished. Call this with the training's lock."""
    if _is_finished(folder, dataset):
        _mend_small_files(folder, job)
        return True
    if folder.bundle.exists(WEIGHTS) and not saved_steps(folder.checkpoints):
        _put_bundle_aside(folder)
    if folder.has_result():
        log.info("The model or the result of training %s is damaged or missing, so it is made again.", job.id)
        folder.delete_result()
    return False


class _StartResolver:
    """Finds a training's starting weights, on which its id depends."""

    def __init__(self, task: Task, dataset: Dataset, steps: int) -> None:
        self._task, self._recipe, self._dataset, self._steps = task, task.recipe, dataset, steps
        self._workspace = dataset.workspace
        self.code_sha256 = user_code.source_sha256(task.recipe.import_paths())

    def id_with(self, start: StartingWeights | None) -> str:
        parts: list[object] = [TRAINING_REVISION, self._dataset.id, start and start.sha256, self._recipe.result_keys()]
        if start and start.kind == "resume":
            parts.append("resume")
        if self.code_sha256:
            parts.append(self.code_sha256)
        return content_id(*parts)

    def find(self) -> StartingWeights | None:
        reference = self._recipe.train.resume_from
        if reference == "last":
            return self._pretrained()
        if reference == "best":
            reference = f"{self.id_with(self._pretrained())}@best"
        copy = partial(copy_resumed, reference, self._task, self._dataset, self._steps)
        return self._pinned(reference, copy, anew=is_present_file(reference))

    def _pretrained(self) -> StartingWeights | None:
        pretrained = partial(pretrained_weights, self._task, self._workspace)
        if self._recipe.retrain.start == "champion":
            return self._pinned("champion", lambda: champions_weights(self._task, self._workspace) or pretrained())
        return self._pinned("", pretrained) if is_moving(self._recipe.model.pretrained) else pretrained()

    def _pinned(
        self, reference: str, find: Callable[[], StartingWeights | None], anew: bool = False
    ) -> StartingWeights | None:
        """What a reference meant at this training's first start, though the champion or the best has moved since."""

        def find_record() -> dict[str, Any]:
            found = find()
            return asdict(found) if found else {}

        question = (self._recipe.name, self.id_with(None), self._recipe.model.pretrained, reference)
        record = resolve_once(self._workspace.weights(), question, find_record, anew)
        start = StartingWeights(**record) if record else None
        if start and not anew and self._is_lost(start):
            log.info("The workspace's copy of %s is damaged or missing, so it is looked up again.", start.source)
            return self._pinned(reference, find, anew=True)
        return start

    def _is_lost(self, start: StartingWeights) -> bool:
        """A finished training has no more need of its starting weights."""
        folder = TrainingFolder(self._workspace.training(self.id_with(start)))
        return not is_whole(start, self._workspace.weights()) and not _is_finished(folder, self._dataset)


def _leaked_val(start: StartingWeights | None, folder: TrainingFolder, dataset: Dataset) -> list[int]:
    if start is None or start.kind in ("published", "file") or _is_finished(folder, dataset):
        return []
    inherited = read_trained_keys(dataset.workspace.weights().child(start.key).parent())
    rows = leaked_in_val({key.tobytes() for key in inherited}, start.sha256, dataset)
    if rows:
        log.info("Left out of val: %s samples that the starting weights have met in training.", f"{len(rows):,}")
    return rows


def _check_against_data(task: Task, dataset: Dataset, steps: int) -> None:
    recipe = task.recipe
    keys = ModelSelection(task).keys_that_need_val()
    if keys and not dataset.split_sizes["val"]:
        raise InputError(
            f"{keys[0]} chooses by the val split, which is empty. Raise data.val_share, or change that key."
        )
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


def _is_finished(folder: TrainingFolder, dataset: Dataset) -> bool:
    """Whether it has left all that later steps need. If not, its workers write that again from the checkpoints."""
    if folder.read_result() is None or not folder.bundle.exists(RECORD):
        return False
    try:
        bundle = Bundle(folder.bundle)
        bundle.verify()
    except Damaged:
        return False
    return _agrees_with_the_workspace(bundle, folder, dataset)


def _put_bundle_aside(folder: TrainingFolder) -> None:
    """Training again may give other weights, as it does on a GPU."""
    files = {name: folder.bundle.read(name) for name in FILES if folder.bundle.exists(name)}
    aside = folder.store.child(f"bundle-{sha256_of_copy(files.values())[:8]}")
    for name, content in files.items():
        aside.write(name, content)
    log.info("No checkpoint is left, so the training starts anew. Its earlier model is kept in %s.", aside.uri)


def _agrees_with_the_workspace(bundle: Bundle, folder: TrainingFolder, dataset: Dataset) -> bool:
    """In a bundle from before checksums, only the weights show damage by themselves.

    A damaged file of the training's own is passed over, since it is mended from the bundle.
    """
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
