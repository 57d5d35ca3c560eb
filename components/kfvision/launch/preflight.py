"""Builds a recipe's model, optimizer and schedule once, so that a fault in them is named before any work starts."""

from typing import Any

import torch

from kfvision.errors import InputError
from kfvision.tasks.protocol import Task
from kfvision.training.fine_tuning import freeze_layers
from kfvision.training.intervals import Intervals
from kfvision.training.lr_schedule import LrSchedule
from kfvision.training.optimizer import build_optimizer, matching
from kfvision.training.selection import ModelSelection

_CLASSES = ("a", "b")


def check_parts(task: Task) -> dict[str, Any]:
    """Gives what the task resolved of the `model` section."""
    recipe = task.recipe
    try:
        method = task.method(_CLASSES)
    except TypeError as error:  # a user's subclass that lacks a member
        raise InputError(f"The task '{recipe.task}' cannot make its Method: {error}. Correct the class.") from error
    resolved, model = method.resolve_model(), method.build_model()
    matching(model.state_dict(), recipe.model.reset, "model.reset")
    freeze_layers(model, recipe.model)
    build_optimizer(recipe.optimizer, model, torch.device("cpu"))
    LrSchedule(Intervals(recipe, samples=100 * recipe.train.batch_size), ModelSelection(task))
    if recipe.train.compile and recipe.train.compile not in (backends := torch.compiler.list_backends(())):
        usual = ", ".join(name for name in ("inductor", "cudagraphs", "aot_eager", "eager") if name in backends)
        raise InputError(f"train.compile is '{recipe.train.compile}', which is no backend. Use one such as: {usual}.")
    return resolved
