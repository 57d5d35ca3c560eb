"""A task's half of `kfvision review`."""

from kfvision.tasks.protocol import Task


class Reviewer:
    def __init__(self, task: Task) -> None:
        self.task = task
