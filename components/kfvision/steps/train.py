"""Trains on a prepared dataset, or goes on with that training, or finds it finished."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from kfvision.data.prepared.manifest import Dataset
from kfvision.launch.budget import Budget
from kfvision.launch.kubernetes.group import ClusterGroup, giving_up_once
from kfvision.launch.kubernetes.manifests import JobRequest
from kfvision.launch.kubernetes.site import Site
from kfvision.launch.local import LocalGroup
from kfvision.launch.spec import count_workers, describe_job, reuse_or_reopen
from kfvision.launch.supervisor import Group, GroupFor, StatusWatcher, run_workers
from kfvision.launch.trials import try_job
from kfvision.registry.runs import LiveCurves
from kfvision.steps import StepResult
from kfvision.storage import Store
from kfvision.storage.retries import configured_deadline_s, retry_deadline
from kfvision.tasks.protocol import Task
from kfvision.training.metrics import describe_wait, read_curves
from kfvision.training.training_folder import TrainingFolder
from kfvision.workspace import mark_in_use

log = logging.getLogger(__name__)


class Outside(NamedTuple):
    """For a workspace that is lost when the run ends."""

    answers: Store  # where a time budget's number of steps is stored
    keeping: Callable[[TrainingFolder], AbstractContextManager[None]]  # brings the training's folder, and copies it


def train(
    task: Task,
    dataset_uri: str,
    nodes: int = 1,
    gpus_per_node: int = 1,
    site: Site | None = None,
    group_for: GroupFor | None = None,
    outside: Outside | None = None,
) -> StepResult:
    """One worker runs for each GPU, and no GPUs means one on the CPU. By default, all run on this machine."""
    count_workers(task, nodes, gpus_per_node)
    dataset = Dataset.open(dataset_uri)
    group_for = group_for or partial(_group, task, dataset, nodes, gpus_per_node, site)
    # A cluster's workers go on through an outage of the storage for this long, so their launcher does too.
    with retry_deadline(configured_deadline_s(default=site.settings.orphan_after_seconds)) if site else nullcontext():
        dataset.workspace.claim(dataset.store)
        summary = (_train_within_budget if task.recipe.train.time_budget_minutes else _train)(
            task, dataset, gpus_per_node == 0, group_for, outside
        )
    if site and summary.get("data_wait_cause") and not summary["reused"]:  # elsewhere, the command's summary says it
        log.info(describe_wait(summary["data_wait_share"], summary["data_wait_cause"]))
    return StepResult(summary["bundle"], {"training": summary})


def _train_within_budget(
    task: Task, dataset: Dataset, cpu_only: bool, group_for: GroupFor, outside: Outside | None
) -> dict[str, Any]:
    budget = Budget(task, dataset, cpu_only, outside.answers if outside else None)
    task, answer = budget.resolve(group_for)
    summary = _train(task, dataset, cpu_only, group_for, outside, budget)
    return summary | {"budget": asdict(answer), "probe": budget.with_trials_features(summary.get("probe"))}


def _train(
    task: Task,
    dataset: Dataset,
    cpu_only: bool,
    group_for: GroupFor,
    outside: Outside | None,
    budget: Budget | None = None,
) -> dict[str, Any]:
    job = describe_job(task, dataset, cpu_only)
    folder, restarts = TrainingFolder(dataset.workspace.training(job.id)), 0
    curves = LiveCurves(folder.store, job.id, job.recipe, partial(read_curves, folder.curves, warns=False))

    waiting = f"Another run is training {job.id}; waiting for it."
    with (
        outside.keeping(folder) if outside else nullcontext(),
        folder.store.lock("lock", on_wait=lambda: log.info(waiting)) as check_is_held,
    ):
        mark_in_use(folder.store)
        reused = reuse_or_reopen(folder, job, dataset)
        if reused:
            log.info(f"Training {job.id} is already finished, so there is nothing to train.")
            curves.send_what_was_missed()
        else:
            if not (budget and budget.has_tried):
                try_job(task, job, dataset)
            if budget:
                budget.hand_over(folder)
            start = f", from {job.start.source}" if job.start and job.start.kind != "published" else ""
            log.info(f"Training {job.id}: {job.recipe['model']['name']}, {job.steps:,} steps{start}.")
            folder.write_job(job)
            with curves, StatusWatcher(folder, task.main_metric) as watcher, group_for(folder) as group:
                restarts = run_workers(folder, group, task.recipe.faults, (check_is_held, watcher.poll))
    return {**(folder.read_result() or {}), "reused": reused, "restarts": restarts, "bundle": folder.bundle.uri}


@contextmanager
def _group(
    task: Task, dataset: Dataset, nodes: int, gpus_per_node: int, site: Site | None, folder: TrainingFolder
) -> Iterator[Group]:
    grace_s = task.recipe.faults.grace_s
    if site is None:
        with LocalGroup(folder, count_workers(task, nodes, gpus_per_node), grace_s) as local:
            yield local
        return
    shards_gb = dataset.shard_bytes("train", "val") / 2**30
    request = JobRequest(folder.store.uri, nodes, gpus_per_node, grace_s, site.image, site.owner, shards_gb)
    with giving_up_once(folder.store, site), ClusterGroup(folder, site, request) as pods:
        yield pods
