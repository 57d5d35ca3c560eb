"""Fits a linear layer to features by L-BFGS, with the L2 penalty that suits val best.

It is in torch so that it runs on the worker's device, takes the task's own loss, and shows progress to the launcher.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

Loss = Callable[[Tensor, Tensor], Tensor]  # from logits and targets to their sum

# For features whose variance is 1 on average. Each is the inverse of the penalty's weight, as scikit-learn's C is.
_INVERSE_PENALTIES, _WITHOUT_VAL = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0), 0.03
_ITERATIONS, _ROWS_AT_ONCE = 200, 16_384


class Labelled(NamedTuple):
    features: Tensor
    targets: Tensor

    def in_parts(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """All of them may not fit on the device."""
        for features, targets in zip(
            self.features.split(_ROWS_AT_ONCE), self.targets.split(_ROWS_AT_ONCE), strict=True
        ):
            yield features.to(device), targets.to(device)


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor
    inverse_penalty: float


class HeadFit:
    def __init__(
        self, train: Labelled, outputs: int, loss: Loss, device: torch.device, on_progress: Callable[[], None]
    ) -> None:
        self._train, self._loss, self._device, self._on_progress = train, loss, device, on_progress
        variances, mean = torch.var_mean(train.features, 0, correction=0)
        self._mean, self._scale = mean.to(device), float(variances.mean().sqrt()) or 1.0
        self._weight = torch.zeros(outputs, len(mean), device=device, requires_grad=True)
        self._bias = torch.zeros(outputs, device=device, requires_grad=True)

    def best_on(self, val: Labelled) -> Head:
        """From the strongest penalty down, for as long as val's loss falls."""
        if not len(val.targets):
            return self.with_penalty(_WITHOUT_VAL)
        tried: list[tuple[float, Head]] = []
        for inverse_penalty in _INVERSE_PENALTIES:
            head = self.with_penalty(inverse_penalty)
            parts = val.in_parts(self._device)
            loss = sum(float(self._loss(linear(features, head.weight, head.bias), own)) for features, own in parts)
            if tried and loss >= tried[-1][0]:
                break
            tried.append((loss, head))
        return tried[-1][1]

    def with_penalty(self, inverse_penalty: float) -> Head:
        """It goes on from the last fit."""
        count = len(self._train.targets)
        optimizer = torch.optim.LBFGS(
            [self._weight, self._bias],
            max_iter=_ITERATIONS,
            history_size=10,
            tolerance_grad=1e-5,
            tolerance_change=1e-8,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            total = _with_gradient(self._weight.square().sum() / (2 * inverse_penalty * count))
            for features, targets in self._train.in_parts(self._device):
                total += _with_gradient(self._loss(linear(features, *self._for_raw_features()), targets) / count)
                self._on_progress()
            return total

        optimizer.step(objective)
        weight, bias = self._for_raw_features()
        return Head(weight.detach(), bias.detach(), inverse_penalty)

    def _for_raw_features(self) -> tuple[Tensor, Tensor]:
        """The parameters are those for centred and scaled features, on which L-BFGS needs far fewer steps."""
        weight = self._weight / self._scale
        return weight, self._bias - weight @ self._mean


def _with_gradient(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()
