"""A bundle describes itself: weights, recipe, class names, lineage, and the keys that it was trained on."""

from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.storage.formats import read_record
from kfvision.tasks import task_from_record

RECORD = "bundle.json"
WEIGHTS = "weights.safetensors"
TRAINED_KEYS = "trained_keys.safetensors"
FILES = (WEIGHTS, TRAINED_KEYS, RECORD)


class Bundle:
    """Opening one imports no torch."""

    def __init__(self, store: Store) -> None:
        if not store.exists(RECORD):
            raise InputError(
                f"{store.uri} is not a model: it has no {RECORD}. "
                "Give a bundle's folder, models:/NAME@champion or models:/NAME/VERSION."
            )
        record = read_record(store, RECORD, "bundle")
        self.store = store
        self.recipe: dict[str, Any] = record["recipe"]
        self.task = task_from_record(self.recipe)
        self.classes: list[str] = record["classes"]
        self.lineage: dict[str, Any] = record["lineage"]
        self.weights_sha256: str = record["weights_sha256"]
        self.id = content_id(self.weights_sha256, self.classes, self.task.recipe.result_keys())

    def trained_keys(self) -> set[bytes]:
        try:
            keys: np.ndarray = load(self.store.read(TRAINED_KEYS))["keys"]
        except (OSError, SafetensorError) as error:
            raise self.damaged(TRAINED_KEYS) from error
        return {key.tobytes() for key in keys}

    def damaged(self, key: str) -> InputError:
        return InputError(f"{self.store.uri_of(key)} is damaged or missing. Copy the bundle again, or train anew.")
