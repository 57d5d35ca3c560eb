"""BatchNorm: layers that are frozen, statistics that are estimated anew, and statistics over all CPU workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kfvision.recipe.schema import ModelSection
from kfvision.training.distributed import World

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [module for module in model.modules() if isinstance(module, BatchNorm)]


def frozen_layers(model: nn.Module, section: ModelSection) -> list[str]:
    """The BatchNorms that keep their statistics. Those that keep their weights always do."""
    all_frozen = section.freeze_bn or (section.keep_bn_statistics and section.pretrained)
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, BatchNorm) and (all_frozen or (module.affine and not module.weight.requires_grad))
    ]


@contextmanager
def estimating_statistics(model: nn.Module, world: World, share_of_batch: float) -> Iterator[None]:
    """The statistics become their plain mean over the block's forward passes on all workers.

    It changes the layers that are in training mode. A block that fails leaves them as they were.
    """
    layers = [layer for layer in batch_norms(model) if layer.training and layer.track_running_stats]
    momenta = [layer.momentum for layer in layers]
    buffers = [buffer for layer in layers for buffer in layer.buffers(recurse=False)]
    before = [buffer.clone() for buffer in buffers]
    for layer in layers:
        layer.reset_running_stats()
        layer.momentum = None
    try:
        with torch.no_grad():
            yield
        world.add_up(buffer.mul_(share_of_batch) for buffer in buffers if buffer.is_floating_point())
    except BaseException:
        for buffer, saved in zip(buffers, before, strict=True):
            buffer.copy_(saved)
        raise
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum


class CpuSyncBatchNorm(TorchFunctionMode):
    """`train.sync_bn` on CPUs, where torch's SyncBatchNorm refuses to run.

    It replaces the function and not the layers, so their subclasses, such as timm's, need no conversion.
    """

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
