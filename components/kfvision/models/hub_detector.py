"""The object detectors of `transformers`, built from a stored description. No code comes from a checkpoint."""

import difflib
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import metadata_load
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_OBJECT_DETECTION_MAPPING, AutoImageProcessor
from transformers import AutoModelForObjectDetection as AutoDetector
from transformers.utils import logging as their_logging

from kfvision.errors import InputError
from kfvision.models.hub_checkpoint import CARD, CONFIG, PROCESSOR, HubCheckpoint
from kfvision.models.layers import keep_in_fp32
from kfvision.system.text import decode

_LABEL_KEYS = ("id2label", "label2id", "num_labels")
# These can name code or other files on the hub, or only say how the checkpoint was saved.
_NOT_TAKEN = (
    *("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation", "quantization_config"),
    *("transformers_weights", "transformers_version", "architectures", "dtype", "torch_dtype", "return_dict"),
)
_FIXED_SIZE_KEYS = ("anchor_image_size", "eval_size")  # without them, a model takes any size
_MARKED_CLASSES = 4999  # a number of classes that no other side of a layer has


def describe(name: str, revision: str, files: Mapping[str, bytes]) -> HubCheckpoint:
    settings = _harmless(_with_own_backbone(_parsed(files, CONFIG, name), name))
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        raise InputError(
            f"{name} is a model of the type {kind!r}, which the installed transformers does not have. A checkpoint's "
            "own code is never run. Upgrade transformers, or choose another detector."
        )
    if CONFIG_MAPPING[kind] not in MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise InputError(f"{name} is a model of the type '{kind}', which is no object detector. Choose one that is.")
    processor_settings = _harmless(_parsed(files, PROCESSOR, name))
    with _quietly(), tempfile.TemporaryDirectory() as folder:
        try:
            config = CONFIG_MAPPING[kind].from_dict(settings)
            labels = [config.id2label[row] for row in range(config.num_labels)]
            # With every default spelt out, so that a later version of transformers builds the same model.
            whole = _harmless(json.loads(config.to_json_string(use_diff=False)))
            whole = {key: value for key, value in whole.items() if key not in _LABEL_KEYS}
            Path(folder, CONFIG).write_text(json.dumps(whole), "utf-8")
            Path(folder, PROCESSOR).write_text(json.dumps(processor_settings), "utf-8")
            processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            has_background = any(
                isinstance(layer, nn.Linear) and layer.out_features == _MARKED_CLASSES + 1
                for layer in _marked_model(whole).modules()
            )
            return HubCheckpoint(
                name=name,
                revision=revision,
                licence=_licence(files.get(CARD), Path(folder)),
                labels=tuple(labels),
                settings=whole,
                has_background=has_background,
                **_input_of(processor),
            )
        except InputError:
            raise
        except Exception as error:  # those of transformers share no base class
            raise InputError(
                f"transformers cannot use the {CONFIG} and {PROCESSOR} of {name}: {type(error).__name__}: {error}. "
                "Choose another detector."
            ) from error


def settings_with(checkpoint: HubCheckpoint, options: Mapping[str, Any]) -> dict[str, Any]:
    for key in options:
        if key not in checkpoint.settings or key == "model_type":
            close = difflib.get_close_matches(key, checkpoint.settings.keys() - {key}, n=1)
            remedy = f"Did you mean '{close[0]}'?" if close else "Remove it."
            raise InputError(f"model.options.{key} is no setting of {checkpoint.name}. {remedy}")
    # transformers refuses a whole number where it has a fraction.
    is_fraction = {
        key for key, value in options.items() if type(value) is int and type(checkpoint.settings[key]) is float
    }
    return checkpoint.settings | {key: float(value) if key in is_fraction else value for key, value in options.items()}


def build_detector(settings: Mapping[str, Any], classes: int) -> nn.Module:
    """With new weights."""
    with _quietly():
        model: nn.Module = AutoDetector.from_config(_config(settings, classes), trust_remote_code=False)
    for name, layer in model.named_modules():
        if "bbox" in name and isinstance(layer, nn.Linear):
            keep_in_fp32(layer)
            layer.register_forward_hook(_again_in_fp32)
    return model


def _again_in_fp32(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """In bf16, a box would lie on a grid of 256 steps. These layers are small, and transformers calls them itself."""
    if output.dtype == torch.float32:
        return output
    with torch.autocast(output.device.type, enabled=False):
        return nn.functional.linear(inputs[0].float(), layer.weight, layer.bias)


def read_detector(settings: Mapping[str, Any], classes: int, path: Path) -> dict[str, Tensor]:
    """Through transformers, which renames the tensors of older files. What the file has nothing for is left out."""
    config = _config(settings, classes)
    with _quietly(), torch.random.fork_rng(devices=[]):
        model, report = MODEL_FOR_OBJECT_DETECTION_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=load_file(path),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in new}


def class_layers(settings: Mapping[str, Any]) -> set[str]:
    """The names of the layers that have a row for each class."""
    return {
        name.rpartition(".")[0]
        for name, tensor in _marked_model(settings).state_dict().items()
        if {_MARKED_CLASSES, _MARKED_CLASSES + 1} & set(tensor.shape)
    }


def _marked_model(settings: Mapping[str, Any]) -> nn.Module:
    with torch.device("meta"):
        return build_detector(settings, _MARKED_CLASSES)


def _config(settings: Mapping[str, Any], classes: int) -> Any:
    settings = _harmless(settings) | {key: None for key in _FIXED_SIZE_KEYS if key in settings}
    return CONFIG_MAPPING[settings["model_type"]].from_dict(settings | {"num_labels": classes})


def _with_own_backbone(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """An older config only names its backbone, and transformers would then ask the hub about that name."""
    backbone, arguments = settings.get("backbone"), settings.get("backbone_kwargs")
    if not backbone or settings.get("backbone_config"):
        return settings
    if "/" in str(backbone):
        raise InputError(
            f"The backbone of {name} is described in another repository, {backbone}. Load the detector with "
            "transformers, write it to a folder with save_pretrained, and name that as hf-hub:./FOLDER."
        )
    if not isinstance(arguments, dict) or not arguments:
        return settings
    return settings | {"backbone_config": {**arguments, "model_type": "timm_backbone", "backbone": backbone}}


def _harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, since transformers takes keys out of what it is given."""
    if settings.get("model_type") == "timm_backbone" and ":" in str(settings.get("backbone")):
        raise InputError(f"The detector's backbone is in another place, {settings['backbone']}. Choose another.")
    return {
        key: _harmless(value) if isinstance(value, dict) and key not in _LABEL_KEYS else value
        for key, value in settings.items()
        if key not in _NOT_TAKEN and not key.startswith("_")
    }


def _parsed(files: Mapping[str, bytes], key: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(decode(files[key], f"The {key} of {name}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"The {key} of {name} is no JSON object: {error}. Mend it, or save it again.") from error


def _input_of(processor: Any) -> dict[str, Any]:
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    level = 255 * processor.rescale_factor if processor.do_rescale else 255  # what white becomes before that
    size = dict(processor.size)
    short = size.get("shortest_edge")
    return {
        "mean": (torch.tensor(mean, dtype=torch.float64).expand(3) / level).tolist(),
        "std": (torch.tensor(std, dtype=torch.float64).expand(3) / level).tolist(),
        "size": short or size.get("height") or size["max_height"],
        "max_size": (size.get("longest_edge") or round(short * 1333 / 800)) if short else None,
    }


def _licence(card: bytes | None, scratch: Path) -> str | None:
    if card is None:
        return None
    (scratch / CARD).write_bytes(card)
    try:
        facts = metadata_load(scratch / CARD) or {}
    except (ValueError, yaml.YAMLError):  # a model with a faulty card still works
        return None
    licence = facts.get("license_name") or facts.get("license")
    return ", ".join(map(str, licence)) if isinstance(licence, list) else licence and str(licence)


@contextmanager
def _quietly() -> Iterator[None]:
    """kfvision says itself which tensors were not loaded."""
    level, has_bars = their_logging.get_verbosity(), their_logging.is_progress_bar_enabled()
    their_logging.set_verbosity_error()
    their_logging.disable_progress_bar()
    try:
        yield
    finally:
        their_logging.set_verbosity(level)
        if has_bars:
            their_logging.enable_progress_bar()
