"""What `train.balance=auto` means for a dataset. The training's id and its bundle hold the answer."""

from collections import Counter

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError
from kfvision.tasks.protocol import Task

_UNEVEN_FROM = 3  # the commonest class over the rarest


def check_balance(task: Task) -> None:
    if task.recipe.train.balance == "classes" and not task.balanced_metric:
        raise InputError(f"The task '{task.recipe.task}' cannot balance its classes. Set train.balance=none.")


def with_balance_resolved(task: Task, dataset: Dataset) -> Task:
    check_balance(task)
    if task.recipe.train.balance != "auto":
        return task
    labels = dataset.labels_of("train") if task.balanced_metric else ()
    counts = Counter(name for label in labels for name in task.classes_in(label)).values()
    is_uneven = counts and max(counts) >= _UNEVEN_FROM * min(counts)
    return type(task)(task.recipe.with_train(balance="classes" if is_uneven else "none"))
