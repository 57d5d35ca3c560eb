"""Any torch optimizer, over parameter groups by pattern."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from kfvision.devices import has_fused_optimizers
from kfvision.errors import InputError
from kfvision.models.layers import is_norm, last_layer
from kfvision.recipe.trainer_keys import OptimizerSection, ParameterGroup
from kfvision.training.by_name import call_with_options, find_class
from kfvision.training.patterns import matching

_UNFIT = {"LBFGS": "evaluates each batch many times", "SparseAdam": "takes only sparse gradients"}
_SET_BY_KEYS = ("lr", "weight_decay", "momentum")


def build_optimizer(section: OptimizerSection, model: nn.Module, device: torch.device) -> torch.optim.Optimizer:
    """Each group has an `lr_scale`, for whoever sets the rate."""
    kind = find_class(torch.optim, torch.optim.Optimizer, section.name, "optimizer.name")
    if kind.__name__ in _UNFIT:
        raise InputError(f"optimizer.name is {kind.__name__}, which {_UNFIT[kind.__name__]}. Choose another.")
    for name in section.options.keys() & _SET_BY_KEYS:
        raise InputError(f"optimizer.options.{name} has a key of its own. Set optimizer.{name}.")
    groups, accepted = parameter_groups(section, model), inspect.signature(kind).parameters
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


def parameter_groups(section: OptimizerSection, model: nn.Module) -> list[dict[str, Any]]:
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
        scale = section.norm_lr_scale if is_norm(layer) else section.head_lr_scale if layer is head else 1
        members[scale * (own.lr_scale if own else 1), decay].append(parameter)
    return [{"params": found, "lr_scale": scale, "weight_decay": decay} for (scale, decay), found in members.items()]
