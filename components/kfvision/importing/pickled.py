"""The one place that opens a file of `torch.save`. It takes tensors and plain values, and runs none of its code."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kfvision.errors import InputError

_CONTAINERS = ("state_dict", "net", "model")  # where the authors' trainers put the weights
_NUMPY_NUMBERS = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")


class _Skipped:
    """Stands in for a number of NumPy's, as which LGT-Net's trainer stores its scores beside the weights."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_tensors(path: Path, shown_as: str) -> dict[str, Tensor]:
    """The model's tensors, without a trainer's container or the prefix of DDP."""
    if shown_as.endswith(".safetensors"):
        raise InputError(f"{shown_as} needs no import. To start a training from it, give it as model.pretrained.")
    content = _load(path, shown_as)
    if isinstance(content, Mapping):
        content = next((content[key] for key in _CONTAINERS if isinstance(content.get(key), Mapping)), content)
    if not (isinstance(content, Mapping) and content and all(map(_is_named_tensor, content.items()))):
        raise InputError(
            f"{shown_as} holds no state dict, neither alone nor under {', '.join(map(repr, _CONTAINERS))}. "
            "Save the model's alone: torch.save(model.state_dict(), 'weights.pth')"
        )
    return {name.removeprefix("module."): tensor.detach() for name, tensor in content.items()}


def _load(path: Path, shown_as: str) -> object:
    with path.open("rb") as file, torch.serialization.safe_globals([(_Skipped, name) for name in _NUMPY_NUMBERS]):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a broken pickle can raise nearly anything
            if refused := re.search(r"GLOBAL (\S+)", str(error)):
                raise InputError(
                    f"{shown_as} holds a pickled object, {refused[1]}, and loading one could run any code. If you "
                    "trust the file, load it yourself and save only the weights: "
                    "torch.save(model.state_dict(), 'weights.pth')"
                ) from None
            raise InputError(
                f"{shown_as} is not a whole checkpoint of PyTorch, as torch.save writes one. Download the authors' "
                ".pth or .pkl file again."
            ) from error


def _is_named_tensor(item: tuple[Any, Any]) -> bool:
    name, tensor = item
    return isinstance(name, str) and isinstance(tensor, Tensor) and tensor.is_cpu and tensor.layout == torch.strided
