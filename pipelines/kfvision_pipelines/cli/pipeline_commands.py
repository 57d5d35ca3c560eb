"""`run`, and `prepare` and `train`, which call the pipeline's first steps directly."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from kfvision import progress, webhook
from kfvision.errors import InputError, KfvisionError, Stopped
from kfvision.launch.job import count_workers
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Task
from kfvision.workspace import end_run
from kfvision_pipelines.cli import summary


@dataclass(frozen=True)
class Request:
    recipe: str
    data: str | None
    workspace: str
    name: str
    overrides: list[str]
    nodes: int = 1
    procs: int = 1
    fresh: bool = False

    def checked_task(self) -> Task:
        if self.data == "":  # an unset shell variable must not fall back to a recipe's example data
            raise InputError("--data is empty. Name the folder of labelled files.")
        attempt = [f"train.attempt={time.time_ns() // 1_000_000}"] if self.fresh else []
        task = load_task(self.recipe, [*self.overrides, *attempt], self.name)
        count_workers(task, self.nodes, self.procs)
        if attempt:
            progress.note(f"To resume or reuse this training, give -o {attempt[0]} in place of --fresh.")
        return task

    @contextmanager
    def saying_how_to_resume(self, task: Task) -> Iterator[None]:
        try:
            yield
        except Stopped as stop:
            if not self.fresh:
                raise
            how = f"this command with -o train.attempt={task.recipe.train.attempt} in place of --fresh"
            raise Stopped(stop.exit_status - 128, how) from None

    def arguments(self) -> list[str]:
        """These words make another command work on the same data and training."""
        words = [self.recipe, *(["--data", self.data] if self.data else []), *summary.workspace_option(self.workspace)]
        words += ["--name", self.name] if self.name else []
        return words + [word for override in self.overrides for word in ("-o", override)]


def run(request: Request) -> tuple[dict[str, Any], str]:
    from kfvision_pipelines.local_runner import run_pipeline

    task = request.checked_task()
    try:
        with request.saying_how_to_resume(task):
            result = run_pipeline(task, request.data or "", request.workspace, request.nodes, request.procs)
    except KfvisionError as error:
        webhook.notify("failed", f"{task.recipe.name}: {error}", model=task.recipe.name, run="")
        raise
    return result, summary.closing(result, summary.commands_for_version(result, request.workspace))


def prepare(request: Request) -> tuple[dict[str, Any], str]:
    with _prepared(request.checked_task(), request, for_training=False) as (_, result):
        return result, summary.closing(result, [summary.command("run", *request.arguments())])


def train(request: Request) -> tuple[dict[str, Any], str]:
    from kfvision.launch.local import LocalGroup, waiting_agent
    from kfvision.steps.train import train

    task = request.checked_task()
    workers = count_workers(task, request.nodes, request.procs)
    with (
        waiting_agent(workers) as agent,
        _prepared(task, request, for_training=True) as (dataset_uri, result),
        request.saying_how_to_resume(task),
    ):
        group_for = partial(LocalGroup, workers=workers, grace_s=task.recipe.faults.grace_s, waiting=agent)
        result |= train(task, dataset_uri, request.nodes, request.procs, group_for=group_for).summary
    attempt = ["-o", f"train.attempt={task.recipe.train.attempt}"] if request.fresh else []
    return result, summary.closing(result, [summary.command("run", *request.arguments(), *attempt)])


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
