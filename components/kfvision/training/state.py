"""A learner's state as named tensors, and back."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kfvision.errors import InputError
from kfvision.training.checkpoint_files import under
from kfvision.training.learner import Learner


def state_tensors(learner: Learner) -> dict[str, Tensor]:
    """Not copies. An optimizer's state goes by its parameter's name, so that groups may change."""
    tensors = {
        f"{kind}/{name}": tensor
        for kind, model in learner.models.items()
        for name, tensor in model.state_dict().items()
    }
    for name, parameter in learner.model.named_parameters():
        slots = learner.optimizer.state.get(parameter, {})
        tensors |= {f"optimizer/{name}/{slot}": value for slot, value in slots.items() if value is not None}
    return tensors


def state_record(learner: Learner) -> dict[str, Any]:
    return {"optimizer": type(learner.optimizer).__name__, "loss_scaler": learner.scaler.state_dict()}


def load_state(learner: Learner, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Only `train.resume_from` can bring a checkpoint that does not fit."""
    optimizer = learner.optimizer
    if record["optimizer"] != type(optimizer).__name__:
        raise InputError(f"train.resume_from is a checkpoint of {record['optimizer']}. Set optimizer.name to that.")
    try:
        for kind, model in learner.models.items():
            model.load_state_dict(under(f"{kind}/", tensors) or under("raw/", tensors))
    except RuntimeError as error:
        raise InputError("train.resume_from is a checkpoint of another model. Check model.name.") from error
    if record["loss_scaler"]:
        learner.scaler.load_state_dict(record["loss_scaler"])

    parameters = dict(learner.model.named_parameters())
    in_order = (parameter for group in optimizer.param_groups for parameter in group["params"])
    numbers = {parameter: number for number, parameter in enumerate(in_order)}
    state: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, value in under("optimizer/", tensors).items():
        name, _, slot = key.rpartition("/")
        if (parameter := parameters[name]) in numbers:
            # Fused optimizers walk a parameter and its state as flat memory, so their layouts must match.
            same_layout = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
            state[numbers[parameter]][slot] = same_layout
    fresh = optimizer.state_dict()
    optimizer.load_state_dict(fresh | {"state": fresh["state"] | state})
