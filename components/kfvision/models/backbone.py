"""timm's models by name: whole, as a backbone that gives feature maps, and with parts frozen."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers.patch_dropout import PatchDropout
from timm.models import VisionTransformer, get_pretrained_cfg, group_parameters
from torch import Tensor, nn
from torch.nn import functional

from kfvision.errors import InputError
from kfvision.models.hub import fetch_weights
from kfvision.storage import Store

_OTHER_NAMES = {"resnet50-vd": "resnet50d", "resnet50_vd": "resnet50d", "resnet50vd": "resnet50d"}


def full_name(name: str) -> str:
    """The name with its weights tag, because timm's default tag changes between its releases."""
    architecture, dot, tag = name.removeprefix("timm/").partition(".")
    architecture = _OTHER_NAMES.get(architecture, architecture)
    if not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture.lower(), timm.list_models(), n=1)
        remedy = f"Did you mean '{close[0]}'?" if close else "`timm.list_models()` lists them."
        raise InputError(f"model.name is '{name}', which is not a timm model. {remedy}")
    try:
        config = get_pretrained_cfg(architecture + dot + tag)
    except RuntimeError as error:
        tagged = ", ".join(timm.list_pretrained(f"{architecture}.*")) or architecture
        raise InputError(f"model.name is '{name}', but timm has no weights '{tag}'. Use one of: {tagged}.") from error
    return f"{architecture}.{config.tag}" if config and config.tag else architecture


def input_statistics(name: str) -> tuple[Sequence[float], Sequence[float]]:
    config = _config(name)
    repeats = 3 // len(config.mean)
    return list(config.mean) * repeats, list(config.std) * repeats


def has_fixed_size(name: str) -> bool:
    return bool(_config(name).fixed_input_size)


def fetch_published(name: str, weights: Store) -> str:
    repository = _config(name).hf_hub_id
    if not repository:
        raise InputError(f"timm has no published weights for {name}. Set model.pretrained=false.")
    return fetch_weights(repository, weights)


def read_published(name: str, side: int, options: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """Through timm, which renames old tensors and resizes position tables."""
    return create(name, side, options, **from_file(path)).state_dict()


def from_file(path: Path) -> dict[str, Any]:
    return {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path), "custom_load": False}}


def create(name: str, side: int, options: Mapping[str, Any], **arguments: Any) -> nn.Module:
    if taken := sorted(key for key in options if key.startswith(("pretrained", "checkpoint_path"))):
        raise InputError(f"model.options.{taken[0]} would load weights past kfvision. Use model.pretrained.")
    size: dict[str, Any] = {"img_size": side} if has_fixed_size(name) else {}
    return timm.create_model(name, **(size | dict(options)), **arguments)


def freeze_all_but(network: Any, stages: int) -> None:
    """Leave the head and the last `stages` trainable, where timm's coarse layer groups are the stages."""
    if not hasattr(network, "group_matcher"):
        raise InputError("model.trained_stages needs a timm model. Set it to null, and use model.freeze.")
    groups = group_parameters(network, network.group_matcher(coarse=True), return_values=True)
    for number in sorted(groups)[: -1 - stages]:
        for parameter in groups[number]:
            parameter.requires_grad_(False)


def layer_depths(network: Any) -> dict[str, int]:
    """By timm's fine layer groups. The head has 0."""
    groups = group_parameters(network, network.group_matcher(coarse=False))
    return {name: depth for depth, number in enumerate(sorted(groups, reverse=True)) for name in groups[number]}


def drop_patches(network: Any, share: float) -> None:
    """In training, a vision transformer leaves out this share of an image's patches. Others stay as they are."""
    if isinstance(network, VisionTransformer):
        network.patch_drop = PatchDropout(share, network.num_prefix_tokens)


def pool_class_and_mean(network: Any) -> None:
    """The head of a vision transformer with a class token gets the mean of the patches too. Others stay as they are."""
    is_vit = type(network) is VisionTransformer  # its subclasses pool in their own ways
    if is_vit and network.global_pool == "token" and isinstance(network.fc_norm, nn.Identity):
        network.attn_pool, network.pool_include_prefix = _ClassAndMean(network.num_prefix_tokens), True
        network.head = nn.Linear(2 * network.embed_dim, network.num_classes)


def build_backbone(name: str, options: Mapping[str, Any], strides: Sequence[int], weights: Path | None = None) -> Any:
    """A module from images to a list of maps. Its `channels` are theirs."""

    def trunk(**arguments: Any) -> Any:
        return create(name, 224, options, features_only=True, **arguments)

    try:
        with torch.device("meta"):
            offered = trunk().feature_info.reduction()
        if lacking := [stride for stride in strides if stride not in offered]:
            raise ValueError(f"it has no feature map of stride {lacking[0]}")
        places = [len(offered) - 1 - offered[::-1].index(stride) for stride in strides]
        backbone = trunk(out_indices=places, **(from_file(weights) if weights else {}))
    except (TypeError, ValueError, AssertionError, LookupError, RuntimeError) as error:
        raise InputError(f"{name} cannot be a backbone: {error}. Check model.name and model.options.") from error
    if getattr(backbone, "output_fmt", "NCHW") != "NCHW":
        raise InputError(f"{name} cannot be a backbone: its maps have channels last. Choose a convolutional model.")
    backbone.channels = backbone.feature_info.channels()
    return backbone


def freeze_stages(backbone: Any, stages: int) -> None:
    """The first is the stem, up to stride 2. Each further one halves the map again."""
    ends = [info["module"].replace(".", "_") for info in backbone.feature_info.info if info["reduction"] <= 2**stages]
    if not ends:
        return
    modules = [(name.replace(".", "_") + "_", module) for name, module in backbone.named_modules()]
    last = max((at for at, (name, _) in enumerate(modules) if name.startswith(f"{ends[-1]}_")), default=-1)
    for _, module in modules[: last + 1]:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)


def freeze_batch_norms(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(module, name, _FrozenBatchNorm(child))
        else:
            freeze_batch_norms(child)


def _config(name: str) -> Any:
    return get_pretrained_cfg(full_name(name)) or timm.models.PretrainedCfg()


class _ClassAndMean(nn.Module):
    def __init__(self, prefix_tokens: int) -> None:
        super().__init__()
        self._prefix_tokens = prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, 0], tokens[:, self._prefix_tokens :].mean(1)], 1)


class _FrozenBatchNorm(nn.Module):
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
