"""BatchNorm over all workers on CPUs, where torch's SyncBatchNorm refuses to run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kfvision.training.world import World


class SharedStatistics(TorchFunctionMode):
    """It replaces the function and not the layers, so their subclasses, such as timm's, need no conversion."""

    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        values: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        channels = values.shape[1]
        axes, shape = [0, *range(2, values.ndim)], (channels, *[1] * (values.ndim - 2))
        exact = values.float()
        count = exact.new_tensor([values.numel() / channels])
        sums, count = _SumOverWorkers.apply(torch.cat([exact.sum(axes), count]), self._world).split(channels)
        mean, count = sums / count.detach(), count.detach()
        centred = exact - mean.view(shape)
        variance: Tensor = _SumOverWorkers.apply(centred.square().sum(axes), self._world) / count
        if running_mean is not None and running_var is not None:
            running_mean.lerp_(mean.detach(), momentum)
            running_var.lerp_(variance.detach() * count / (count - 1), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        result: Tensor = centred * scale.view(shape) + (0 if bias is None else bias.view(shape))
        return result.to(values.dtype)


class _SumOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, world: World) -> Tensor:
        ctx.world = world
        return world.total(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.world.total(gradient), None
