"""A task's half of `kfvision suggest`."""

from kfvision.tasks.protocol import Task


class Prelabeller:
    def __init__(self, task: Task) -> None:
        self.task = task
