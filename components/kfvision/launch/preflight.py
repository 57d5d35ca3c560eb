"""Builds a recipe's model, optimizer and LR schedule once, so that a fault in them is named before any work starts.

This runs in the caller's process. The answer is stored in the workspace, so the same recipe needs no torch again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.storage.records import read_record, read_sound_record, write_record
from kfvision.system import user_code
from kfvision.system.machine import may_have_accelerator
from kfvision.tasks.protocol import Task
from kfvision.training.intervals import Intervals
from kfvision.training.selection import ModelSelection
from kfvision.workspace import Workspace

SOME_CLASSES = ("a", "b")  # the data's are not known yet


def resolved_model(task: Task, workspace: Workspace) -> dict[str, Any]:
    """The recipe's `model` section, with the values of today for whatever could resolve differently later."""
    resolved = resolve_once(workspace.weights(), _checked_keys(task), lambda: check_parts(task))
    return task.recipe.model.model_dump(mode="json") | resolved


def resolve_once(
    store: Store, question: object, find: Callable[[], dict[str, Any]], anew: bool = False
) -> dict[str, Any]:
    """The answer that was stored for this question, or else a new one."""
    key = f"resolved/{content_id(question)}.json"
    answer = None if anew else read_sound_record(store, key, "starting-point")
    if answer is None:
        write_record(store, key, "starting-point", find())
        answer = read_record(store, key, "starting-point")
    return answer


def check_parts(task: Task) -> dict[str, Any]:
    """Gives what the task resolved of the `model` section."""
    import torch

    from kfvision.training.fine_tuning import freeze_layers
    from kfvision.training.lr_schedule import LrSchedule
    from kfvision.training.optimizer import build_optimizer, matching

    recipe = task.recipe
    with isolated_torch():
        try:
            method = task.method(SOME_CLASSES)
        except TypeError as error:  # a user's subclass that lacks a member
            raise InputError(f"The task '{recipe.task}' cannot make its Method: {error}. Correct the class.") from error
        resolved, model = method.resolve_model(), method.build_model()
        matching(model.state_dict(), recipe.model.reset, "model.reset")
        freeze_layers(model, recipe.model)
        build_optimizer(recipe.optimizer, model, torch.device("cpu"))
        LrSchedule(Intervals(recipe, samples=100 * recipe.train.batch_size), ModelSelection(task))
    if recipe.train.compile:
        backends = torch.compiler.list_backends(())
        if recipe.train.compile not in backends:
            usual = ", ".join(name for name in ("inductor", "cudagraphs", "aot_eager", "eager") if name in backends)
            raise InputError(
                f"train.compile is '{recipe.train.compile}', which is no backend. Use one such as: {usual}."
            )
    return resolved


@contextmanager
def isolated_torch() -> Iterator[None]:
    """Models that are built in the block use up none of the caller's random numbers, and stay off any GPU."""
    import torch

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        yield


def _finds_cuda() -> bool:
    if not may_have_accelerator():
        return False
    from kfvision.system.devices import count_devices  # it imports torch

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


def _checked_keys(task: Task) -> object:
    """All that `check_parts` looks at."""
    recipe, keys = task.recipe, task.recipe.result_keys()
    optimizer = {name: value for name, value in keys.get("optimizer", {}).items() if name != "lr"}
    checked = (recipe.task, keys["model"], recipe.data.size, optimizer, keys.get("schedule"), recipe.train.compile)
    return checked, keys.get("augment"), user_code.source_sha256(recipe.import_paths())
