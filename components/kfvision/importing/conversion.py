"""Fits the tensors of an author's checkpoint to a recipe's model. None may be left over, and none missing."""

from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfvision.errors import InputError
from kfvision.inference.weights import host_tensors, is_finite
from kfvision.recipe.void_keys import value_of
from kfvision.tasks import TASKS
from kfvision.tasks.original import Converted, Misfit, Original
from kfvision.tasks.protocol import Task

_COUNTER = "num_batches_tracked"  # old files lack them, and so does a frozen BatchNorm


class Fitted(NamedTuple):
    task: Task
    title: str
    licence: str
    allows_commerce: bool | None  # None: only the licence's own text can say
    tensors: dict[str, Tensor]
    classes: Sequence[str]
    network_keys: dict[str, Any]  # with the values that the model was built with
    is_whole: bool  # false for a trunk that a training is to start from


def fit(
    tensors: Mapping[str, Tensor],
    shown_as: str,
    task_with: Callable[[Mapping[str, Any]], Task],
    names: Sequence[str] | None,
) -> Fitted:
    """`task_with` gives the user's task with some more recipe keys, over which the user's overrides still win."""
    task = task_with({})
    try:
        original = _original_of(tensors, task)
        converted = _converted(original, tensors, task, names)
        task = task_with(converted.network_keys | converted.other_keys)
        weights = _matched(converted, task, original)
    except Misfit as error:
        raise InputError(f"{shown_as} {error}") from error
    network_keys = {key: value_of(task.recipe, key) for key in converted.network_keys}
    facts = original.title, original.licence, original.allows_commerce
    return Fitted(task, *facts, weights, converted.classes, network_keys, not converted.trunk)


def _original_of(tensors: Mapping[str, Tensor], task: Task) -> Original:
    if not task.is_pinned:
        raise Misfit(
            f"cannot be imported with {task.recipe.model.name} as model.name. Use the recipe of the file's own model."
        )
    if task.original and task.original.mark in tensors:
        return task.original
    known: list[Original] = [one for path in TASKS.values() if (one := resolve_name(path).original)]
    if other := next((one for one in known if one.mark in tensors), None):
        raise Misfit(
            f"is a checkpoint of {other.title}, which is no model of the task '{task.recipe.task}'. "
            f"Import it with the recipe {other.recipe}."
        )
    raise Misfit(
        f"is no checkpoint of {', '.join(one.title for one in known[:-1])} or {known[-1].title}: its tensors have "
        f"names such as {next(iter(tensors))!r:.100}. To start a training from other weights, save them with "
        "safetensors.torch.save_file, and give that file as model.pretrained."
    )


def _converted(original: Original, tensors: Mapping[str, Tensor], task: Task, names: Sequence[str] | None) -> Converted:
    try:
        return original.convert(tensors, task.recipe, names)
    except (LookupError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        cause = "it lacks" if isinstance(error, KeyError) else "a tensor is not as expected:"
        raise Misfit(
            f"is not a whole {original.title}: {cause} {error}. Give a file that its authors released."
        ) from error


def _matched(converted: Converted, task: Task, original: Original) -> dict[str, Tensor]:
    method = task.method(converted.classes)
    with torch.device("meta"):
        state = method.build_model().state_dict()
    source = {name: tensor for name, tensor in converted.tensors.items() if not name.endswith(_COUNTER)}
    if converted.trunk:
        state = {name: tensor for name, tensor in state.items() if name.startswith(converted.trunk)}
    counters = {name: torch.tensor(0) for name in state if name.endswith(_COUNTER)}
    if fault := _first_fault({**method.fit_weights(source, state), **counters}, state):
        raise Misfit(
            f"does not fit the recipe's {original.title} with {task.recipe.model.name}: {fault}. Import it with the "
            f"recipe {original.recipe}, and if it is another variant, set model.name and that variant's other keys."
        )
    weights = host_tensors({name: tensor.to(state[name].dtype) for name, tensor in source.items()}) | counters
    if not is_finite(weights, but_for=set()):
        raise Misfit("has weights that are not finite. Download it again, or give an earlier checkpoint.")
    return weights


def _first_fault(source: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> str | None:
    for name, wanted in state.items():
        if name not in source:
            return f"it has nothing for {name}"
        if source[name].shape != wanted.shape:
            return f"its tensor for {name} is {list(source[name].shape)}, and not {list(wanted.shape)}"
    return next((f"the model has no place for its {name}" for name in source if name not in state), None)
