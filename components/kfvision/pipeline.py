"""The steps in order, in this process. The command line, Python and ModelArts all come here.

`prepare`, `train` and `run` each give the parts of the JSON output that they reached.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kfvision.errors import InputError, KfvisionError
from kfvision.launch.kubernetes.api_server import Api
from kfvision.launch.kubernetes.site import Site
from kfvision.launch.preflight import check_own_devices
from kfvision.launch.spec import count_workers
from kfvision.steps import StepResult
from kfvision.steps import train as train_step
from kfvision.steps.commit import commit
from kfvision.steps.deploy import check_can_deploy, deploy_after_run
from kfvision.steps.evaluate import evaluate
from kfvision.steps.gate import gate
from kfvision.steps.prepare import prepare as prepare_part
from kfvision.steps.register import register
from kfvision.steps.snapshot import snapshot
from kfvision.system import webhook
from kfvision.tasks.protocol import Task
from kfvision.workspace import end_run


class Prepared(NamedTuple):
    snapshot_uri: str
    dataset: StepResult


def prepare(task: Task, data: str | None, workspace: str) -> dict[str, Any]:
    with prepared(task, data, workspace, for_training=False) as (_, dataset):
        return dataset.summary


def train(task: Task, data: str | None, workspace: str, nodes: int = 1, procs: int = 1) -> dict[str, Any]:
    _check_workers(task, nodes, procs)
    with prepared(task, data, workspace) as (_, dataset):
        return dataset.summary | train_step.train(task, dataset.uri, nodes, procs).summary


def run(task: Task, data: str | None, workspace: str, nodes: int = 1, procs: int = 1) -> dict[str, Any]:
    _check_workers(task, nodes, procs)
    with _telling_the_webhook_of_failure(task.recipe.name):
        site = _site_to_deploy_to(task, workspace)
        with prepared(task, data, workspace) as ready:
            model = train_step.train(task, ready.dataset.uri, nodes, procs)
            result = score_and_register(task, ready, model)
        if site:
            result |= deploy_after_run(site, "models:/{name}/{version}".format(**result["model"]), workspace).summary
        return result


@contextmanager
def prepared(task: Task, data: str | None, workspace: str, for_training: bool = True) -> Iterator[Prepared]:
    """Snapshot, prepare and commit. Until the block ends, `gc` keeps the dataset. No `data` means the recipe's own."""
    check_data_is_not_empty(data)
    listed = snapshot(task, data or "", workspace, for_training=for_training)
    try:
        for part in listed.parts:
            prepare_part(part)
        yield Prepared(listed.uri, commit(listed.uri))
    finally:
        end_run(listed.uri)


def score_and_register(task: Task, ready: Prepared, model: StepResult, registers: bool = True) -> dict[str, Any]:
    """Evaluate, gate and register."""
    scores = evaluate(model.uri, ready.dataset.uri, task.recipe)
    result = ready.dataset.summary | model.summary | scores.summary
    if registers:
        verdict = gate(task.recipe, model.uri, ready.dataset.uri, scores.uri)
        result |= register(verdict.uri, ready.snapshot_uri).summary
    return result


def check_data_is_not_empty(data: str | None) -> None:
    if data == "":  # an unset shell variable must not fall back to a recipe's example data
        raise InputError("--data is empty. Name the folder of labelled files.")


def new_attempt() -> int:
    """A value of `train.attempt` that no training has had, so that this one starts anew."""
    return time.time_ns() // 1_000_000


def _site_to_deploy_to(task: Task, workspace: str) -> Site | None:
    """The namespace of the kubeconfig's context, or that of this pod."""
    if task.recipe.deploy.target == "none":
        return None
    check_can_deploy(site := Site.read(Api()), task.recipe.name, workspace)
    return site


def _check_workers(task: Task, nodes: int, procs: int) -> None:
    workers = count_workers(task, nodes, procs)
    if procs:  # else they train on the CPU
        check_own_devices(task, workers)


@contextmanager
def _telling_the_webhook_of_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, KfvisionError) else f"A step failed: {error!r}"
        webhook.notify("failed", f"{name}: {cause}", model=name, run="")
        raise
