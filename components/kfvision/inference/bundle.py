"""A bundle describes itself: weights, recipe, class names, lineage, and the keys that it was trained on."""

import copy
import hashlib
from functools import cached_property
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize
from safetensors.numpy import load, save

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.storage.records import REMEDIES, Damaged, read_record
from kfvision.system import user_code
from kfvision.tasks import task_from_record
from kfvision.tasks.protocol import Task

RECORD = "bundle.json"
WEIGHTS = "weights.safetensors"
TRAINED_KEYS = "trained_keys.safetensors"
FILES = (WEIGHTS, TRAINED_KEYS, RECORD)
CALIBRATION, REFERENCE = HELD_OUT = "calibration.json", "reference.parquet"  # evaluation adds these
DECISION = "decision.json"  # only a version has one

# A safetensors file's names for them, and torch's, which `weights_sha256` hashes.
_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class Bundle:
    """Opening one imports no torch, and needs none of the user's code that it names."""

    def __init__(self, store: Store) -> None:
        if not store.exists(RECORD) and not (store.exists(WEIGHTS) and store.exists(TRAINED_KEYS)):
            raise InputError(
                f"{store.uri} is not a model: it has no {RECORD}. "
                "Give a bundle's folder, models:/NAME@champion or models:/NAME/VERSION."
            )
        record = read_record(store, RECORD, "bundle")
        if not {"recipe", "classes", "lineage", "weights_sha256"} <= record.keys():
            raise _damaged(store, RECORD)
        self.store = store
        self.recipe: dict[str, Any] = record["recipe"]
        self.classes: list[str] = record["classes"]
        self.lineage: dict[str, Any] = record["lineage"]
        self.weights_sha256: str = record["weights_sha256"]

    @cached_property
    def task(self) -> Task:
        return task_from_record(self.recipe)

    @cached_property
    def code_sha256(self) -> str | None:
        """Of the user's code as it is today."""
        return user_code.source_sha256(self.task.recipe.import_paths())

    @property
    def has_new_code(self) -> bool:
        return self.code_sha256 != self.lineage.get("code_sha256")

    def as_trained(self) -> "Bundle":
        """With the id that it had before any change to the user's code, to look up what was stored then."""
        then = copy.copy(self)
        then.code_sha256 = self.lineage.get("code_sha256")
        return then

    @property
    def id(self) -> str:
        return content_id(self.weights_sha256, self.classes, self.task.recipe.result_keys(), self.code_sha256)

    def trained_keys(self) -> set[bytes]:
        return {key.tobytes() for key in read_trained_keys(self.store)}

    def verify(self) -> None:
        """Raises Damaged unless each of its files is as it was written. Opening it has checked the record."""
        read_trained_keys(self.store)
        self.read_weights_file()

    def read_weights_file(self) -> bytes:
        try:
            content = self.store.read(WEIGHTS)
            tensors = dict(deserialize(content))
        except (OSError, SafetensorError) as error:
            raise self.damaged(WEIGHTS) from error
        digest = hashlib.sha256()
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name} torch.{_TYPES.get(tensor['dtype'])} {tensor['shape']}".encode())
            digest.update(tensor["data"])
        if digest.hexdigest() != self.weights_sha256:
            raise self.damaged(WEIGHTS)
        return content

    def damaged(self, key: str) -> Damaged:
        return _damaged(self.store, key)


def write_trained_keys(store: Store, keys: np.ndarray, inherited: np.ndarray | None = None) -> None:
    """Both are (count, 32) arrays of bytes, sorted and without repeats."""
    if inherited is not None and len(inherited):
        keys = np.unique(np.concatenate([keys, inherited]).view("V32")).view(np.uint8).reshape(-1, 32)
    store.write(TRAINED_KEYS, save({"keys": np.ascontiguousarray(keys), "sha256": _sha256_of(keys)}))


def read_trained_keys(store: Store) -> np.ndarray:
    try:
        tensors = load(store.read(TRAINED_KEYS))
        keys: np.ndarray = tensors.pop("keys")
    except (OSError, SafetensorError, KeyError) as error:
        raise _damaged(store, TRAINED_KEYS) from error
    has_checksum = bool(tensors)  # files from before checksums hold only the keys
    if keys.dtype != np.uint8 or (has_checksum and not np.array_equal(tensors.get("sha256", ()), _sha256_of(keys))):
        raise _damaged(store, TRAINED_KEYS)
    return keys


def _sha256_of(keys: np.ndarray) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(keys.tobytes()).digest(), np.uint8)


def _damaged(store: Store, key: str) -> Damaged:
    return Damaged(f"{store.uri_of(key)} is damaged or missing. {REMEDIES['bundle']}")
