"""Tries what a worker would try first, so that a key that does not suit the data or the starting weights is named here.

Each trial imports torch only if the recipe has the keys that it is about.
"""

from collections.abc import Sequence
from random import Random
from typing import Any

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.source.files import Found
from kfvision.data.source.splits import SplitRule
from kfvision.errors import BucketGone, InputError, Unavailable
from kfvision.launch.preflight import check_loss_weights, isolated_torch
from kfvision.launch.starting_weights import find_resumed, pretrained_weights
from kfvision.recipe.schema import OWN_SCHEDULES
from kfvision.storage import Store
from kfvision.tasks import task_from_record
from kfvision.tasks.protocol import Task
from kfvision.training.checkpoint_files import read_checkpoint, under
from kfvision.training.intervals import Intervals
from kfvision.training.selection import ModelSelection
from kfvision.training.training_folder import Job, StartingWeights
from kfvision.workspace import Workspace


def try_before_decoding(task: Task, workspace: Workspace, found: Found, rule: SplitRule) -> None:
    """With the labels alone. Data that needs no decoding skips this, since `try_job` follows at once."""
    task = task.pinned(workspace.weights())
    recipe = task.recipe
    keys = ModelSelection(task).keys_that_need_val()
    if keys and not rule.carved_share("val") and not rule.given >= {"val", "test"}:
        raise InputError(
            f"{keys[0]} chooses by the val split, which is empty. Raise data.val_share, or change that key."
        )

    record = recipe.model_dump(mode="json")
    record["data"] |= found.defined
    trained = (file for file in found.files if file.given_split in (None, "train"))
    classes = sorted({name for file in trained for name in task.classes_in(file.label)})
    if recipe.train.resume_from not in ("last", "best"):
        store, key, _ = find_resumed(recipe.train.resume_from, task, workspace)
        _try_checkpoint(record, store, key)
    elif recipe.retrain.start == "fresh" and (isinstance(recipe.model.pretrained, str) or recipe.model.options):
        try:
            start = pretrained_weights(task, workspace)
        except BucketGone:
            raise
        except Unavailable:  # the registry may be back when the data is prepared
            return
        _try_weights(record, classes, start, workspace)


def try_job(task: Task, job: Job, dataset: Dataset) -> None:
    """With the prepared data, before any worker is started."""
    if job.start and job.start.kind == "resume":
        _try_checkpoint(job.recipe, dataset.workspace.weights(), job.start.key)
    else:
        _try_weights(job.recipe, dataset.classes, job.start, dataset.workspace)
    if task.recipe.schedule.name not in OWN_SCHEDULES:
        from kfvision.training.lr_schedule import check_whole_schedule

        items = task.training_items(dataset)
        samples = dataset.split_sizes["train"] if items is None else sum(items)
        with isolated_torch():
            check_whole_schedule(Intervals(task.recipe, samples), ModelSelection(task))
    if task.recipe.loss.weights and task.recipe.task in task.recipe.import_paths():
        check_loss_weights(task, _counted_losses(task_from_record(job.recipe), dataset))


def _try_weights(
    record: dict[str, Any], classes: Sequence[str], start: StartingWeights | None, workspace: Workspace
) -> None:
    if start is None or (start.kind == "published" and not record["model"]["options"]):  # those were made for it
        return
    from kfvision.training.fine_tuning import load_starting_weights

    task = task_from_record(record)
    with isolated_torch():
        method = task.method(classes)
        model = method.build_model()
        try:
            load_starting_weights(task, method, model, start, workspace.weights())
        except RuntimeError as error:
            if start.kind != "published":
                raise
            raise InputError(
                f"The published weights of {start.source} do not fit it with these model.options. "
                "Remove the options, or set model.pretrained=false."
            ) from error


def _try_checkpoint(record: dict[str, Any], store: Store, key: str) -> None:
    tensors, saved = read_checkpoint(store, key)
    if saved["optimizer"].lower() != record["optimizer"]["name"].lower():
        raise InputError(f"train.resume_from is a checkpoint of {saved['optimizer']}. Set optimizer.name to that.")
    with isolated_torch():
        state = task_from_record(record).method(saved["classes"]).build_model().state_dict()
    if _shapes(state) != _shapes(under("raw/", tensors)):
        raise InputError("train.resume_from is a checkpoint of another model. Check model.name.")


def _shapes(tensors: Any) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _counted_losses(task: Task, dataset: Dataset) -> list[str]:
    """A task of the user's own names its losses only as it counts them, which it does from a batch's plans."""
    import torch

    from kfvision.data.loading.batch import assemble

    split, items = dataset.split("train"), task.training_items(dataset)
    if items is not None:
        split.list_items(items)
    (row,) = split.rows([0])
    with isolated_torch():
        method, random = task.method(dataset.classes), Random(0)
        plan = method.plan_training(row.sample, random)
        plan = method.fit_to_batch(plan, [plan], random) if method.reads_whole_batch else plan
        images = torch.zeros(len(plan.views), 3, *plan.views[0].size, dtype=torch.uint8)
        return list(method.counts(assemble(images, [row.sample], [plan], torch.device("cpu"))))
