"""A detector of `transformers` as it was published: with all of its classes, and at its own input size."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kfvision.errors import InputError
from kfvision.importing.conversion import Fitted
from kfvision.models.hub import checked_sha256
from kfvision.models.hub_checkpoint import HubCheckpoint
from kfvision.recipe.void_keys import value_of
from kfvision.storage import Store
from kfvision.tasks.protocol import Task

_ALLOW_COMMERCE = ("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "cc0-1.0", "cc-by-4.0")


def fit_from_hub(
    name: str, task_with: Callable[[Mapping[str, Any]], Task], names: Sequence[str] | None, weights: Store
) -> tuple[Fitted, str]:
    """Also gives the checksum of its file."""
    keys: dict[str, Any] = {"model.name": name}
    checkpoint: HubCheckpoint | None = value_of(task_with(keys).pinned(weights).recipe, "model.checkpoint")
    if not checkpoint or checkpoint.name != name:
        raise InputError(f"{name} can only be imported as a detector. Use the recipe detect-pretrained, as it is.")
    if names is not None and len(names) != len(checkpoint.labels):
        raise InputError(
            f"{name} has rows for {len(checkpoint.labels)} classes, and --classes names {len(names)}. "
            "Give it a file with one line for each row."
        )
    keys["model.revision"] = checkpoint.revision
    task = task_with(keys | {"data.size": checkpoint.size, "data.max_size": checkpoint.max_size}).pinned(weights)
    classes = _distinct(checkpoint.labels if names is None else names)
    method = task.method(classes)
    key = method.fetch_published(weights)
    with weights.reading(key) as path, torch.random.fork_rng(devices=[]):
        tensors, state = dict(method.read_published(path)), method.build_model().state_dict()
    if lacking := [one for one in state if one not in tensors]:
        raise InputError(f"{name} has no weights for {lacking[0]}, so it can only start a training, as model.name.")
    licence = checkpoint.licence or "unknown"
    allows_commerce = True if licence in _ALLOW_COMMERCE else False if "-nc" in licence else None
    return Fitted(task, name, licence, allows_commerce, tensors, classes, keys, True), checked_sha256(weights, key)


def _distinct(labels: Sequence[str]) -> list[str]:
    """Some checkpoints give all their unused rows one name."""
    counts = Counter(labels)
    return [label if label and counts[label] == 1 else f"{label} ({row})".strip() for row, label in enumerate(labels)]
