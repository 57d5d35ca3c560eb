"""Copies the weights that a recipe names into the workspace: their source may change, or be out of a worker's reach."""

import re
from collections.abc import Mapping
from typing import Any

from safetensors import SafetensorError

from kfvision.errors import InputError
from kfvision.inference.bundle import FILES, RECORD, TRAINED_KEYS, WEIGHTS, read_trained_keys
from kfvision.inference.leakage import hand_down_fingerprints
from kfvision.models.hub import checked_sha256, fetch_weights
from kfvision.registry.versions import open_model
from kfvision.storage import Store, open_file
from kfvision.training.checkpoint_files import read_checkpoint_record
from kfvision.training.folder import COPIES, StartingWeights, is_whole, sha256_of_copy
from kfvision.workspace import Workspace

_HUB_NAME = re.compile(r"(?:hf-hub:|hf://|(?=timm/))([\w.-]+/[\w.-]+)")


def hub_repository(source: str) -> str | None:
    on_hub = _HUB_NAME.fullmatch(source)
    return on_hub[1] if on_hub and not source.endswith(".safetensors") else None


def copy_weights(source: str, workspace: Workspace) -> StartingWeights:
    """`source` is a value of model.pretrained."""
    weights = workspace.weights()
    if repository := hub_repository(source):
        key = fetch_weights(repository, weights)
        return StartingWeights("file", key, checked_sha256(weights, key), source)
    if not source.startswith("models:"):
        store, key = open_file(source)
        if key == WEIGHTS and store.exists(RECORD):
            source = store.uri
        elif not store.child(key).is_folder():
            if read_file_record(store, key, "model.pretrained") is None:
                return _copy("file", {WEIGHTS: store.read(key)}, source, weights)
            return copy_checkpoint("checkpoint", store, key, weights)
    with open_model(source, workspace.store.uri) as bundle:
        bundle.verify()
        shown = f"{source} (training {bundle.lineage.get('training_id')})"
        start = _copy("bundle", {name: bundle.store.read(name) for name in FILES}, shown, weights)
        hand_down_fingerprints(bundle, workspace, start.sha256)
        return start


def read_file_record(store: Store, key: str, recipe_key: str) -> dict[str, Any] | None:
    """A checkpoint's record, or None for plain weights."""
    if not store.exists(key):
        forms = "hf-hub:OWNER/NAME, models:/NAME@champion, true" if recipe_key == "model.pretrained" else "ID@best"
        raise InputError(f"{recipe_key}: {store.uri_of(key)} does not exist. Give a .safetensors file, or {forms}.")
    try:
        return read_checkpoint_record(store, key)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{recipe_key}: {store.uri_of(key)} is not a whole safetensors file. Pickles such as .pt and .pth are "
            "never loaded; convert one that you trust with safetensors.torch.save_file."
        ) from error


def copy_checkpoint(kind: Any, store: Store, key: str, weights: Store) -> StartingWeights:
    if not store.parent().exists(TRAINED_KEYS):
        raise InputError(
            f"The checkpoint {store.uri_of(key)} needs its training's {TRAINED_KEYS} in the folder above, so that the "
            "gate knows what it was trained on. Copy the training's whole folder."
        )
    read_trained_keys(store.parent())  # a damaged file must not be kept as the starting point
    files = {WEIGHTS: store.read(key), TRAINED_KEYS: store.parent().read(TRAINED_KEYS)}
    return _copy(kind, files, store.uri_of(key), weights)


def _copy(kind: Any, files: Mapping[str, bytes], source: str, weights: Store) -> StartingWeights:
    sha256 = sha256_of_copy(files.values())
    start = StartingWeights(kind, f"{COPIES}{sha256}/{WEIGHTS}", sha256, source)
    if not is_whole(start, weights):
        for name, content in files.items():
            weights.write(f"{COPIES}{sha256}/{name}", content)
    return start
