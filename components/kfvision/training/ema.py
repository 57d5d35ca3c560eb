"""An exponential moving average (EMA) of a model's weights and statistics."""

import copy
from collections.abc import Set

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class ModelEma:
    def __init__(self, model: nn.Module, decay: float, warmup: bool, constants: Set[str] = frozenset()) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self._source, self._decay, self._warmup, self._constants = model, decay, warmup, constants

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step)) if self._warmup else self._decay
        averages: list[Tensor] = []
        values: list[Tensor] = []
        for average, value in zip(self._tensors(self.model), self._tensors(self._source), strict=True):
            if average.is_floating_point():
                averages.append(average)
                values.append(value)
        get_ema_multi_avg_fn(decay)(averages, values, step)

    def _tensors(self, model: nn.Module) -> list[Tensor]:
        """Each once. An average of infinities would be NaN."""
        state = model.state_dict(keep_vars=True)
        return list(dict.fromkeys(tensor for name, tensor in state.items() if name not in self._constants))
