"""Any timm model by name. Weights come from the hub once, as safetensors, and from the workspace after that."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError, safe_open
from timm.models import get_pretrained_cfg, group_parameters
from torch import nn

from kfvision import progress
from kfvision.errors import InputError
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


def fetch_weights(name: str, weights: Store) -> str:
    """The key of the published weights in `weights`, fetched unless they have been put there."""
    key = f"{name}.safetensors"
    if not weights.exists(key):
        weights.write(key, _download(name, weights.uri_of(key)).read_bytes())
    try:
        safe_open(weights.local_path(key), "pt")
    except SafetensorError as error:
        raise InputError(f"{weights.uri_of(key)} is not a safetensors file. Replace or delete it.") from error
    return key


def create(name: str, classes: int, side: int, weights: Path | None) -> nn.Module:
    """The published head is kept only when it has as many classes."""
    arguments: dict[str, Any] = {"img_size": side} if _config(name).fixed_input_size else {}
    if weights:
        arguments |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights), "custom_load": False}}
    return timm.create_model(full_name(name), num_classes=classes, **arguments)


def freeze_all_but(network: Any, stages: int) -> None:
    """Leave the head and the last `stages` trainable, where timm's coarse layer groups are the stages."""
    groups = group_parameters(network, network.group_matcher(coarse=True), return_values=True)
    for number in sorted(groups)[: -1 - stages]:
        for parameter in groups[number]:
            parameter.requires_grad_(False)


def _config(name: str) -> Any:
    return get_pretrained_cfg(full_name(name)) or timm.models.PretrainedCfg()


def _download(name: str, destination: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    repository = _config(name).hf_hub_id
    if not repository:
        raise InputError(f"timm has no published weights for {name}. Set model.pretrained=false.")
    progress.note(f"Fetching the weights of {name} from huggingface.co.")
    try:
        with disable_progress_bars():
            return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the client's errors share no base class
        raise InputError(
            f"The weights of {name} cannot be fetched from huggingface.co/{repository} ({type(error).__name__}). "
            f"Check the connection, or save its model.safetensors as {destination}, or set model.pretrained=false."
        ) from error
