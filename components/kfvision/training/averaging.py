"""An exponential moving average of a model's weights and statistics."""

import copy

import torch
from torch import Tensor, nn


class MovingAverage:
    def __init__(self, model: nn.Module, decay: float, warmup: bool) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self._source, self._decay, self._warmup = model, decay, warmup

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step)) if self._warmup else self._decay
        averages: list[Tensor] = []
        values: list[Tensor] = []
        for average, value in zip(_tensors(self.model), _tensors(self._source), strict=True):
            if average.is_floating_point():
                averages.append(average)
                values.append(value)
        torch._foreach_lerp_(averages, values, 1 - decay)


def _tensors(model: nn.Module) -> list[Tensor]:
    """Those of the state, each once. Other buffers are constants, and may be infinite."""
    return list(dict.fromkeys(model.state_dict(keep_vars=True).values()))
