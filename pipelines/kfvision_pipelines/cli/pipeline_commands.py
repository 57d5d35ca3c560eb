"""`run`, and `prepare` and `train`, which call the pipeline's first steps directly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from kfvision.errors import KfvisionError
from kfvision.launch.spec import count_workers
from kfvision.system import webhook
from kfvision.tasks.protocol import Task
from kfvision.workspace import end_run
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.request import Request


def run(request: Request) -> tuple[dict[str, Any], str]:
    from kfvision_pipelines.local_runner import run_pipeline

    task = request.checked_task()
    try:
        with request.saying_how_to_resume(task):
            result = run_pipeline(task, request.data or "", request.workspace, request.nodes, request.procs)
    except KfvisionError as error:
        webhook.notify("failed", f"{task.recipe.name}: {error}", model=task.recipe.name, run="")
        raise
    return result, summary.closing(result, summary.commands_for_version(result, request.workspace, task.medium))


def prepare(request: Request) -> tuple[dict[str, Any], str]:
    task = request.checked_task()
    with request.saying_how_to_resume(task), _prepared(task, request, for_training=False) as (_, result):
        return result, summary.closing(result, [summary.command("run", *request.arguments(task))])


def train(request: Request) -> tuple[dict[str, Any], str]:
    from kfvision.launch.local import LocalGroup, waiting_agent
    from kfvision.steps.train import train

    task = request.checked_task()
    workers = count_workers(task, request.nodes, request.procs)
    with (
        request.saying_how_to_resume(task),
        waiting_agent(workers) as agent,
        _prepared(task, request, for_training=True) as (dataset_uri, result),
    ):
        group_for = partial(LocalGroup, workers=workers, grace_s=task.recipe.faults.grace_s, waiting=agent)
        result |= train(task, dataset_uri, request.nodes, request.procs, group_for=group_for).summary
    return result, summary.closing(result, [summary.command("run", *request.arguments(task))])


@contextmanager
def _prepared(task: Task, request: Request, for_training: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    from kfvision.steps.commit import commit
    from kfvision.steps.prepare import prepare
    from kfvision.steps.snapshot import snapshot

    listed = snapshot(task, request.data or "", request.workspace, for_training=for_training)
    try:
        for part in listed.parts:
            prepare(part)
        yield commit(listed.uri)
    finally:
        end_run(listed.uri)
