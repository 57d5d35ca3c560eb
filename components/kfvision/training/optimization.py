"""The optimizer and its learning rate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from kfvision.recipe.schema import OptimizerSection


def build_optimizer(section: OptimizerSection, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if section.name == "SGD":
        return torch.optim.SGD(trained, section.lr, section.momentum, weight_decay=section.weight_decay, fused=True)
    adam = torch.optim.AdamW if section.name == "AdamW" else torch.optim.Adam
    return adam(trained, section.lr, (section.momentum, 0.999), weight_decay=section.weight_decay, fused=True)


@dataclass(frozen=True)
class Schedule:
    """The rate depends on the step alone, so a resumed run has nothing of it to restore."""

    name: str
    peak_lr: float
    warmup_steps: int
    steps: int

    def lr(self, step: int) -> float:
        """Steps count from 1."""
        warmup = min(self.warmup_steps, self.steps // 2)
        if step <= warmup:
            return self.peak_lr * step / warmup
        if self.name == "constant":
            return self.peak_lr
        return self.peak_lr * (1 + math.cos(math.pi * (step - 1 - warmup) / (self.steps - warmup))) / 2
