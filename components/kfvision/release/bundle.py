"""A bundle describes itself: weights, recipe, class names, lineage, and the keys that it was trained on."""

from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from kfvision import user_code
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
        self.code_sha256 = user_code.source_sha256(self.task.recipe.import_paths())  # of today
        self.id = content_id(self.weights_sha256, self.classes, self.task.recipe.result_keys(), self.code_sha256)

    def trained_keys(self) -> set[bytes]:
        return {key.tobytes() for key in read_trained_keys(self.store)}

    def damaged(self, key: str) -> InputError:
        return _damaged(self.store, key)


def write_trained_keys(store: Store, keys: np.ndarray, inherited: np.ndarray | None = None) -> None:
    """Both are (count, 32) arrays of bytes, sorted and without repeats."""
    if inherited is not None and len(inherited):
        keys = np.unique(np.concatenate([keys, inherited]).view("V32")).view(np.uint8).reshape(-1, 32)
    store.write(TRAINED_KEYS, save({"keys": np.ascontiguousarray(keys)}))


def read_trained_keys(store: Store) -> np.ndarray:
    try:
        keys: np.ndarray = load(store.read(TRAINED_KEYS))["keys"]
    except (OSError, SafetensorError) as error:
        raise _damaged(store, TRAINED_KEYS) from error
    return keys


def _damaged(store: Store, key: str) -> InputError:
    return InputError(f"{store.uri_of(key)} is damaged or missing. Copy the model again, or train anew.")
