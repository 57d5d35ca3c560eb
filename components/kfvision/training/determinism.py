"""Refuses `train.deterministic`: for a task before any work, or for a model at its first step."""

import re
from collections.abc import Callable

from kfvision.errors import InputError
from kfvision.tasks.protocol import Task

_TORCHS_REFUSAL = re.compile(r"(.+) does not have a deterministic implementation")


def _finds_cuda() -> bool:
    from kfvision.system.devices import count_devices

    return count_devices("cuda") > 0


def check_determinism(task: Task, has_cuda: Callable[[], bool] = _finds_cuda) -> None:
    """`has_cuda` is about the workers' machines."""
    train, kernel = task.recipe.train, task.not_deterministic_on_cuda
    if train.deterministic and kernel and (train.device == "cuda" or (train.device == "auto" and has_cuda())):
        raise InputError(
            f"train.deterministic is set, but the task '{task.recipe.task}' needs {kernel}, which CUDA cannot do "
            "deterministically. Set train.deterministic=false, or train on the CPU: train.device=cpu, and on a "
            "cluster gpus_per_node=0."
        )


def as_refusal(error: Exception) -> InputError | None:
    if not (found := _TORCHS_REFUSAL.match(str(error))):
        return None
    return InputError(
        f"train.deterministic is set, but {found[1]} has no deterministic kernel on this device. "
        "Set train.deterministic=false, or choose another model.name."
    )
