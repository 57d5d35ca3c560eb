"""Finds the weights that a training starts from, and copies them into the workspace.

Their source may change, or be out of a worker's reach. Once they are there, finding them again needs no torch.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from safetensors import SafetensorError

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError
from kfvision.inference.bundle import FILES, RECORD, TRAINED_KEYS, WEIGHTS, read_trained_keys
from kfvision.inference.leakage import hand_down_fingerprints
from kfvision.launch.preflight import SOME_CLASSES, isolated_torch, resolve_once, resolved_model
from kfvision.models.hub import checked_sha256, fetch_weights
from kfvision.registry.client import connect, has_registry
from kfvision.registry.versions import Registry, open_model
from kfvision.storage import Store, open_file
from kfvision.storage.records import Damaged
from kfvision.tasks import load_task, task_from_record
from kfvision.tasks.protocol import Task
from kfvision.training.checkpoint_files import key_of, read_checkpoint, read_checkpoint_record, saved_steps
from kfvision.training.selection import ModelSelection
from kfvision.training.training_folder import COPIES, StartingWeights, TrainingFolder, is_whole, sha256_of_copy
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(?:hf-hub:|hf://|(?=timm/))([\w.-]+/[\w.-]+)")
_RESUME_KEY = "train.resume_from"
_ONLY_WEIGHTS = "To take only its weights, give it as model.pretrained."
_BY_ID = re.compile(r"([0-9a-f]{20})(?:@(-?\w+))?")


def pretrained_weights(task: Task, workspace: Workspace) -> StartingWeights | None:
    """For model.pretrained."""
    pretrained, store = task.recipe.model.pretrained, workspace.weights()
    if isinstance(pretrained, str):
        return _copy_weights(pretrained, workspace)
    if not pretrained:
        return None

    task = task.pinned(store)
    model = resolved_model(task, workspace)
    name = model["name"]

    def fetch() -> dict[str, Any]:
        with isolated_torch():
            return {"key": task.method(SOME_CLASSES).fetch_published(store)}

    revision = [model["revision"]] if model.get("revision") else []
    key = resolve_once(store, ("published", task.recipe.task, name, *revision), fetch)["key"]
    try:
        sha256 = checked_sha256(store, key)
    except Damaged:
        key = fetch()["key"]
        sha256 = checked_sha256(store, key)
    return StartingWeights("published", key, sha256, name)


def champions_weights(task: Task, workspace: Workspace) -> StartingWeights | None:
    """For retrain.start=champion."""
    if not has_registry(workspace):
        return None
    with connect(workspace) as client:
        registry = Registry(client, task.recipe.name)
        champion = registry.champion()
        if not champion:
            return None
        with registry.bundle(champion) as bundle:
            theirs = bundle.recipe["model"]["name"]
    if theirs != resolved_model(task, workspace)["name"]:
        log.info("The champion is another model, %s, so this training starts afresh.", theirs)
        return None
    return _copy_weights(f"models:/{task.recipe.name}/{champion.number}", workspace)


def find_resumed(reference: str, task: Task, workspace: Workspace) -> tuple[Store, str, dict[str, Any]]:
    """Where the checkpoint of train.resume_from lies, and its record.

    The reference is `ID@last`, `ID@best`, `ID@METRIC` or a checkpoint's file.
    """
    if named := _BY_ID.fullmatch(reference):
        store = TrainingFolder(workspace.training(named[1])).checkpoints
        key = key_of(_find_step(store, named[2] or "last"))
    else:
        store, key = open_file(reference)
    record = _read_file_record(store, key, _RESUME_KEY)
    if record is None:
        raise InputError(f"{_RESUME_KEY}: {store.uri_of(key)} is not a checkpoint. {_ONLY_WEIGHTS}")
    batch_size = record["recipe"]["train"]["batch_size"]
    if batch_size != task.recipe.train.batch_size:
        raise InputError(
            f"{_RESUME_KEY}: {store.uri_of(key)} counts its steps with train.batch_size {batch_size}. {_ONLY_WEIGHTS}"
        )
    return store, key, record


def copy_resumed(reference: str, task: Task, dataset: Dataset, steps: int) -> StartingWeights:
    store, key, record = find_resumed(reference, task, dataset.workspace)
    if record["dataset_id"] != dataset.id:
        raise InputError(f"{_RESUME_KEY}: {store.uri_of(key)} was trained on another dataset. {_ONLY_WEIGHTS}")
    step = record["history"]["step"]
    if step > steps:
        raise InputError(f"{_RESUME_KEY} is at step {step}, and this training ends at {steps}. Raise train.epochs.")
    read_checkpoint(store, key)  # a damaged one must not be kept as the starting point
    return _copy_checkpoint("resume", store, key, dataset.workspace.weights())


def fetch_for_later(names: Sequence[str], overrides: Sequence[str], workspace_uri: str) -> list[dict[str, str | None]]:
    """Store published weights in the workspace. Each name is a recipe, or a repository on the hub."""
    tasks = {name: load_task(name, overrides) for name in names if not _hub_repository(name)}
    workspace, fetched = Workspace.create(workspace_uri), []
    for name in dict.fromkeys(names):
        if name in tasks:
            tasks[name] = tasks[name].pinned(workspace.weights())
            start = pretrained_weights(tasks[name], workspace) if needs_hub(tasks[name]) else None
        else:
            start = _copy_weights(name, workspace)
        path, sha256 = (workspace.weights().uri_of(start.key), start.sha256) if start else (None, None)
        fetched.append({"for": name, "path": path, "sha256": sha256})
    return fetched


def needs_hub(task: Task) -> bool:
    """Whether its weights come from the Hugging Face hub, unless the workspace has them already."""
    pretrained = task.recipe.model.pretrained
    return bool(_hub_repository(pretrained)) if isinstance(pretrained, str) else pretrained


def is_moving(pretrained: bool | str) -> bool:
    """Whether this value of model.pretrained may mean other weights tomorrow."""
    return isinstance(pretrained, str) and pretrained.startswith("models:")


def is_present_file(reference: str) -> bool:
    store, key = open_file(reference)
    return not _BY_ID.fullmatch(reference) and store.exists(key)


def _hub_repository(source: str) -> str | None:
    on_hub = _HUB_NAME.fullmatch(source)
    return on_hub[1] if on_hub and not source.endswith(".safetensors") else None


def _copy_weights(source: str, workspace: Workspace) -> StartingWeights:
    """`source` is a value of model.pretrained."""
    weights = workspace.weights()
    if repository := _hub_repository(source):
        key = fetch_weights(repository, weights)
        return StartingWeights("file", key, checked_sha256(weights, key), source)
    if not source.startswith("models:"):
        store, key = open_file(source)
        if key == WEIGHTS and store.exists(RECORD):
            source = store.uri
        elif not store.child(key).is_folder():
            if _read_file_record(store, key, "model.pretrained") is None:
                return _copy("file", {WEIGHTS: store.read(key)}, source, weights)
            return _copy_checkpoint("checkpoint", store, key, weights)
    with open_model(source, workspace.store.uri) as bundle:
        bundle.verify()
        shown = f"{source} (training {bundle.lineage.get('training_id')})"
        start = _copy("bundle", {name: bundle.store.read(name) for name in FILES}, shown, weights)
        hand_down_fingerprints(bundle, workspace, start.sha256)
        return start


def _read_file_record(store: Store, key: str, recipe_key: str) -> dict[str, Any] | None:
    """A checkpoint's record, or None for plain weights."""
    if not store.exists(key):
        forms = "hf-hub:OWNER/NAME, models:/NAME@champion, true" if recipe_key == "model.pretrained" else "ID@best"
        raise InputError(f"{recipe_key}: {store.uri_of(key)} does not exist. Give a .safetensors file, or {forms}.")
    try:
        return read_checkpoint_record(store, key)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{recipe_key}: {store.uri_of(key)} is not a whole safetensors file. Pickles such as .pt and .pth are "
            "not loaded here. If the authors of a published model released it, run `kfvision import` on it first. "
            "Convert any other that you trust with safetensors.torch.save_file."
        ) from error


def _copy_checkpoint(kind: Any, store: Store, key: str, weights: Store) -> StartingWeights:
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


def _find_step(store: Store, which: str) -> int:
    newest, record = _newest_whole_checkpoint(store, which)
    if which == "last":
        return newest
    task = task_from_record(record["recipe"])
    if which != "best" and which.removeprefix("-") not in task.metric_names:
        raise InputError(f"{_RESUME_KEY}: after the @ comes last, best, or one of: {', '.join(task.metric_names)}.")
    best = ModelSelection(task).ranking(record["history"]["validations"], None if which == "best" else which)[:1]
    if not best or best[0].step not in saved_steps(store):
        raise InputError(
            f"{_RESUME_KEY}: {store.uri} has no checkpoint for '{which}'. It needs val, and checkpoint.best_by."
        )
    return best[0].step


def _newest_whole_checkpoint(store: Store, which: str) -> tuple[int, dict[str, Any]]:
    for step in reversed(saved_steps(store)):
        try:
            return step, read_checkpoint(store, key_of(step))[1]
        except InputError:
            continue
    raise InputError(
        f"{_RESUME_KEY}: there is no whole checkpoint in {store.uri}. Name an earlier training as ID@{which}."
    )
