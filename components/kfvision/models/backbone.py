"""The trunk of any timm model, as the feature maps of some strides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kfvision.errors import InputError
from kfvision.models import timm_models


def build_backbone(name: str, options: Mapping[str, Any], strides: Sequence[int], weights: Path | None = None) -> Any:
    """A module from images to a list of maps. Its `channels` are theirs."""

    def create(**arguments: Any) -> Any:
        return timm_models.create(name, 224, options, features_only=True, **arguments)

    try:
        with torch.device("meta"):
            offered = create().feature_info.reduction()
        if lacking := [stride for stride in strides if stride not in offered]:
            raise ValueError(f"it has no feature map of stride {lacking[0]}")
        places = [len(offered) - 1 - offered[::-1].index(stride) for stride in strides]
        backbone = create(out_indices=places, **(timm_models.from_file(weights) if weights else {}))
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise InputError(f"{name} cannot be a backbone: {error}. Check model.name and model.options.") from error
    if getattr(backbone, "output_fmt", "NCHW") != "NCHW":
        raise InputError(f"{name} cannot be a backbone: its maps have channels last. Choose a convolutional model.")
    backbone.channels = backbone.feature_info.channels()
    return backbone


def freeze_stages(backbone: Any, stages: int) -> None:
    """The first is the stem, up to stride 2. Each further one halves the map again."""
    ends = [info["module"].replace(".", "_") for info in backbone.feature_info.info if info["reduction"] <= 2**stages]
    modules = [(name.replace(".", "_") + "_", module) for name, module in backbone.named_modules()]
    last = max(
        (at for at, (name, _) in enumerate(modules) for end in ends[-1:] if name.startswith(f"{end}_")), default=-1
    )
    for _, module in modules[: last + 1]:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)


def freeze_batch_norms(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, FrozenBatchNorm(child))
        else:
            freeze_batch_norms(child)


class FrozenBatchNorm(nn.Module):
    """All four tensors are buffers. Unlike torchvision's, it is one kernel, and keeps its input's precision."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: nn.BatchNorm2d) -> None:
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, getattr(layer, name).detach())
        self.eps = layer.eps
        self.act = getattr(layer, "act", nn.Identity())  # some of timm's norms hold the activation

    def forward(self, maps: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var, self.weight, self.bias
        return self.act(functional.batch_norm(maps, *statistics, training=False, eps=self.eps))  # type: ignore[no-any-return]
