"""Trains on a prepared dataset, or goes on with that training, or finds it finished."""

from kfvision import progress
from kfvision.datasets.manifest import Dataset
from kfvision.errors import InputError
from kfvision.identity import TRAINING_REVISION, content_id
from kfvision.launch.local import run_workers
from kfvision.launch.watching import StatusWatcher
from kfvision.loading.plan import TrainingOrder
from kfvision.steps import StepResult
from kfvision.tasks.protocol import Task
from kfvision.tracking.live import LiveCurves
from kfvision.training.folder import Job, TrainingFolder
from kfvision.training.starting_point import find_starting_point


def train(task: Task, dataset_uri: str, nodes: int = 1, gpus_per_node: int = 1) -> StepResult:
    """One worker runs for each GPU, or that many on the CPU where there is none. No GPUs means one CPU worker."""
    workers = count_workers(task, nodes, gpus_per_node)
    dataset = Dataset.open(dataset_uri)
    job = describe_job(task, dataset)
    folder = TrainingFolder(dataset.workspace.training(job.id))

    with folder.store.lock("lock", on_wait=lambda: progress.note(f"Another run is training {job.id}; waiting for it.")):
        reused = folder.read_result() is not None
        if reused:
            progress.note(f"Training {job.id} is already finished, so there is nothing to train.")
        else:
            progress.note(f"Training {job.id}: {job.recipe['model']['name']}, {job.steps:,} steps.")
            folder.write_job(job)
            folder.write_status("starting", (folder.read_status() or {"step": 0})["step"], job.steps)
            with (
                LiveCurves(dataset.workspace, job.id, job.recipe, folder.read_curves),
                StatusWatcher(folder, task.main_metric) as watcher,
            ):
                run_workers(folder, workers, gpus_per_node > 0, watcher.poll)
    summary = {**(folder.read_result() or {}), "reused": reused, "bundle": folder.bundle.uri}
    return StepResult(folder.bundle.uri, {"training": summary})


def count_workers(task: Task, nodes: int, gpus_per_node: int) -> int:
    if nodes < 1 or gpus_per_node < 0:
        raise InputError(f"nodes is {nodes} and gpus_per_node is {gpus_per_node}. Give at least 1 and 0.")
    workers, batch_size = nodes * max(1, gpus_per_node), task.recipe.train.batch_size
    if batch_size < workers:
        raise InputError(f"train.batch_size is {batch_size}, too few for {workers} workers. Raise it, or use fewer.")
    return workers


def describe_job(task: Task, dataset: Dataset) -> Job:
    recipe, start = task.recipe, find_starting_point(task, dataset.workspace)
    if dataset.task != recipe.task:
        raise InputError(f"{dataset.store.uri} was prepared for '{dataset.task}'. Prepare it with this recipe.")
    order = TrainingOrder(dataset.split_sizes["train"], recipe.train.batch_size, recipe.train.seed)
    steps = max(1, order.steps_in(recipe.train.epochs))
    return Job(
        id=content_id(TRAINING_REVISION, dataset.id, start.weights_sha256, recipe.result_keys()),
        recipe=recipe.model_dump(mode="json") | {"model": start.model},
        dataset_id=dataset.id,
        starting_weights=start.weights,
        starting_weights_sha256=start.weights_sha256,
        steps=min(steps, recipe.train.max_steps or steps),
    )
