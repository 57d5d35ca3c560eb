"""Any torch optimizer, over parameter groups by pattern."""

import difflib
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kfvision.errors import InputError
from kfvision.models.layers import is_norm, last_layer
from kfvision.recipe.schema import OptimizerSection, ParameterGroup
from kfvision.system.devices import has_fused_optimizers
from kfvision.tasks.protocol import Method

OPTION_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, LookupError, ArithmeticError)

_UNFIT = {"LBFGS": "evaluates each batch many times", "SparseAdam": "takes only sparse gradients"}
_SET_BY_KEYS = ("lr", "weight_decay", "momentum")


def build_optimizer(method: Method, model: nn.Module, device: torch.device) -> torch.optim.Optimizer:
    """Each group has an `lr_scale`, for whoever sets the rate."""
    section = method.recipe.optimizer
    decays = section.layer_decay != 1 and method.recipe.fine_tunes_a_known_model()
    kind = find_class(torch.optim, torch.optim.Optimizer, section.name, "optimizer.name")
    if kind.__name__ in _UNFIT:
        raise InputError(f"optimizer.name is {kind.__name__}, which {_UNFIT[kind.__name__]}. Choose another.")
    for name in _SET_BY_KEYS:
        if name in section.options:
            raise InputError(f"optimizer.options.{name} has a key of its own. Set optimizer.{name}.")
    groups = parameter_groups(section, model, method.layer_depths(model) if decays else None)
    accepted = inspect.signature(kind).parameters
    if "weight_decay" not in accepted and any(group["weight_decay"] for group in groups):
        raise InputError(f"{kind.__name__} has no weight decay. Set optimizer.weight_decay=0.")
    offered: dict[str, Any] = {"lr": section.lr, "momentum": section.momentum}
    if "betas" in accepted:
        offered["betas"] = (section.momentum, accepted["betas"].default[1])
    may_fuse = has_fused_optimizers(device) and not section.options.keys() & {"foreach", "dampening"}
    if kind.__name__ in ("SGD", "Adam", "AdamW") and may_fuse:
        offered["fused"] = True
    optimizer: torch.optim.Optimizer = call_with_options(kind, groups, offered, section.options, "optimizer.options")
    if kind is torch.optim.SGD and optimizer.defaults["fused"] and section.momentum:
        # Fused SGD makes all of these in its first step or never, and leaves them unset if fp16 skips that step.
        for parameter in (parameter for group in groups for parameter in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def parameter_groups(
    section: OptimizerSection, model: nn.Module, depths: Mapping[str, int] | None = None
) -> list[dict[str, Any]]:
    """`depths` says how many blocks each parameter lies from the head."""
    parameters = dict(model.named_parameters())
    group_of: dict[str, ParameterGroup] = {}
    for number, group in enumerate(section.groups):
        for name in matching(parameters, group.match, f"optimizer.groups.{number}.match"):
            group_of.setdefault(name, group)

    head = last_layer(model)
    members: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            continue
        own = group_of.get(name)
        decay = section.weight_decay if own is None or own.weight_decay is None else own.weight_decay
        layer = model.get_submodule(name.rpartition(".")[0])
        if (name.endswith("bias") and not section.decay_biases) or (is_norm(layer) and not section.decay_norms):
            decay = 0
        if is_norm(layer):
            scale = section.norm_lr_scale
        elif layer is head:
            scale = section.head_lr_scale
        else:
            scale = 1
        if depths:
            scale *= section.layer_decay ** depths[name]
        members[scale * (own.lr_scale if own else 1), decay].append(parameter)
    return [{"params": found, "lr_scale": scale, "weight_decay": decay} for (scale, decay), found in members.items()]


def matching(names: Collection[str], patterns: Iterable[str], key: str) -> set[str]:
    """By patterns such as `layer4`, `layer[12]` or `*.bias`. One that names a layer takes in all that is inside it."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            layers = list(dict.fromkeys(name.partition(".")[0] for name in names))
            close = difflib.get_close_matches(pattern, [*layers, *names], n=1)
            hint = f"Did you mean '{close[0]}'? " if close else ""
            raise InputError(f"{key}: '{pattern}' matches nothing. {hint}The model has: {', '.join(layers[:20])}.")
        found |= matches
    return found


def find_class(module: ModuleType, base: type, name: str, key: str, also: tuple[str, ...] = ()) -> Any:
    """One of torch's classes, by the name in a recipe's `key`. `also` are other names to suggest."""
    classes = {
        found.lower(): value
        for found, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base and found[0] != "_"
    }
    if name.lower() not in classes:
        names = {found: value.__name__ for found, value in classes.items()} | {other: other for other in also}
        close = difflib.get_close_matches(name.lower(), names, n=1)
        remedy = f"Did you mean '{names[close[0]]}'?" if close else f"Use one of: {', '.join(names.values())}."
        raise InputError(f"{key} is '{name}', which is not in {module.__name__}. {remedy}")
    return classes[name.lower()]


def call_with_options(kind: Any, first: Any, offered: Mapping[str, Any], options: Mapping[str, Any], key: str) -> Any:
    """Of what is `offered`, the class gets what it takes. It must take all `options`, which win."""
    defaults = {name: parameter.default for name, parameter in list(inspect.signature(kind).parameters.items())[1:]}
    for name, value in options.items():
        if name not in defaults:
            raise InputError(f"{key}.{name} is no argument of {kind.__name__}. It takes: {', '.join(defaults)}.")
        if isinstance(defaults[name], bool) and not isinstance(value, bool):
            raise InputError(f"{key}.{name} is {value!r}, but it must be true or false.")
        if isinstance(defaults[name], int | float) and isinstance(value, str | None):
            raise InputError(f"{key}.{name} is {value!r}, but it must be a number.")
    try:
        return kind(first, **({name: value for name, value in offered.items() if name in defaults} | dict(options)))
    except OPTION_ERRORS as error:
        raise InputError(f"{kind.__name__} refuses its arguments: {error}. Check {key}.") from error
