"""BatchNorm layers that are frozen, and statistics that are estimated anew."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from kfvision.recipe.schema import ModelSection
from kfvision.training.world import World


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def frozen_layers(model: nn.Module, section: ModelSection) -> list[str]:
    """The BatchNorms that keep their statistics. Those that keep their weights always do."""
    all_frozen = section.freeze_bn or (section.keep_bn_statistics and section.pretrained)
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, _BatchNorm) and (all_frozen or (module.affine and not module.weight.requires_grad))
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
