"""A bundle's tensors. They are stored as safetensors, so loading one runs no code."""

import hashlib
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from kfvision.inference.bundle import RECORD, WEIGHTS, Bundle, write_trained_keys
from kfvision.storage import Store
from kfvision.storage.records import write_record


def host_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies, since safetensors takes neither channels-last nor shared memory."""
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def infinite_tensors(model: torch.nn.Module) -> set[str]:
    """The buffers that hold infinities by design, as an attention mask does."""
    return {name for name, buffer in model.named_buffers(remove_duplicate=False) if buffer.isinf().any()}


def is_finite(tensors: Mapping[str, Tensor], but_for: Set[str]) -> bool:
    """Of tensors on the host. With NumPy, because torch would take every core from a step that runs meanwhile."""
    return all(np.isfinite(tensor.float().numpy()).all() for name, tensor in tensors.items() if name not in but_for)


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    """Over names, types, shapes and values, and so the same for any layout in a file."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name]
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_bundle(
    store: Store,
    weights: Mapping[str, Tensor],
    recipe: Mapping[str, Any],
    classes: Sequence[str],
    trained_keys: np.ndarray,
    lineage: Mapping[str, Any],
) -> Bundle:
    tensors = host_tensors(weights)
    store.write(WEIGHTS, save(tensors))
    write_trained_keys(store, trained_keys)
    record = {"recipe": recipe, "classes": list(classes), "lineage": lineage, "weights_sha256": weights_sha256(tensors)}
    write_record(store, RECORD, "bundle", record)
    return Bundle(store)


def read_weights(bundle: Bundle) -> dict[str, Tensor]:
    return load(bundle.read_weights_file())
