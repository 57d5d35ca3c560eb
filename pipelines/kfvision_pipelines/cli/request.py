"""A training as the command line asks for it, whether it is to run here or on a cluster."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kfvision.errors import InputError, Stopped
from kfvision.launch.spec import count_workers
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Task
from kfvision_pipelines.cli import summary

log = logging.getLogger("kfvision")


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
            log.info(f"To resume or reuse this training, give -o {attempt[0]} in place of --fresh.")
        return task

    def same_attempt(self, task: Task) -> list[str]:
        """With --fresh, the override that names the attempt that `task` was given."""
        return [f"train.attempt={task.recipe.train.attempt}"] if self.fresh else []

    @contextmanager
    def saying_how_to_resume(self, task: Task) -> Iterator[None]:
        try:
            yield
        except Stopped as stop:
            how = "the same command"
            if self.fresh:
                how = f"this command with -o {self.same_attempt(task)[0]} in place of --fresh"
            stop.say(stop.kept or "What has reached the workspace is kept", how)
            raise

    def arguments(self, task: Task) -> list[str]:
        """These words make another command work on the same data and training."""
        words = [self.recipe, *(["--data", self.data] if self.data else []), *summary.workspace_option(self.workspace)]
        words += ["--name", self.name] if self.name else []
        return words + [word for override in (*self.overrides, *self.same_attempt(task)) for word in ("-o", override)]
