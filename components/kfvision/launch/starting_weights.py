"""The resolved model section and the starting weights: found once, then read from the workspace without torch."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from safetensors import SafetensorError

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError
from kfvision.gate.policy import check_floors_are_metrics
from kfvision.identity import content_id
from kfvision.inference.bundle import FILES, RECORD, TRAINED_KEYS, WEIGHTS, read_trained_keys
from kfvision.inference.leakage import hand_down_fingerprints
from kfvision.models.hub import checked_sha256, fetch_weights
from kfvision.registry.client import connect, has_registry
from kfvision.registry.versions import Registry, open_model
from kfvision.storage import Store, open_file
from kfvision.storage.records import Damaged, read_record, read_sound_record, write_record
from kfvision.system import user_code
from kfvision.tasks import load_task, task_from_record
from kfvision.tasks.protocol import Task
from kfvision.training.checkpoint_files import key_of, read_checkpoint, read_checkpoint_record, saved_steps
from kfvision.training.determinism import check_determinism
from kfvision.training.selection import ModelSelection
from kfvision.training.training_folder import COPIES, StartingWeights, TrainingFolder, is_whole, sha256_of_copy
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)


def check_early(task: Task, workspace: Workspace) -> None:
    """Whatever can be found wrong with a training before its data is prepared."""
    ModelSelection(task)
    check_determinism(task)
    check_floors_are_metrics(task)
    resolved_model(task, workspace)
    if not is_moving(task.recipe.model.pretrained):
        pretrained_weights(task, workspace)


def is_moving(pretrained: bool | str) -> bool:
    return isinstance(pretrained, str) and pretrained.startswith("models:")


def needs_hub(task: Task) -> bool:
    """Unless the workspace has its weights already."""
    pretrained = task.recipe.model.pretrained
    return bool(hub_repository(pretrained)) if isinstance(pretrained, str) else pretrained


def resolved_model(task: Task, workspace: Workspace) -> dict[str, Any]:
    def check() -> dict[str, Any]:
        from kfvision.launch.preflight import check_parts

        return check_parts(task)

    resolved = once(workspace.weights(), _preflight_inputs(task), check)
    return task.recipe.model.model_dump(mode="json") | resolved


def _preflight_inputs(task: Task) -> object:
    """All that the preflight looks at."""
    recipe, keys = task.recipe, task.recipe.result_keys()
    optimizer = {name: value for name, value in keys.get("optimizer", {}).items() if name != "lr"}
    checked = (recipe.task, keys["model"], recipe.data.size, optimizer, keys.get("schedule"), recipe.train.compile)
    return checked, keys.get("augment"), user_code.source_sha256(recipe.import_paths())


def pretrained_weights(task: Task, workspace: Workspace) -> StartingWeights | None:
    pretrained, store = task.recipe.model.pretrained, workspace.weights()
    if isinstance(pretrained, str):
        return copy_weights(pretrained, workspace)
    if not pretrained:
        return None

    name = resolved_model(task, workspace)["name"]

    def fetch() -> dict[str, Any]:
        return {"key": task.method(["a", "b"]).fetch_published(store)}

    key = once(store, ("published", task.recipe.task, name), fetch)["key"]
    try:
        sha256 = checked_sha256(store, key)
    except Damaged:
        key = fetch()["key"]
        sha256 = checked_sha256(store, key)
    return StartingWeights("published", key, sha256, name)


def champions_weights(task: Task, workspace: Workspace) -> StartingWeights | None:
    if not has_registry(workspace):
        return None
    with connect(workspace) as client:
        if not (champion := (registry := Registry(client, task.recipe.name)).champion()):
            return None
        with registry.bundle(champion) as bundle:
            theirs = bundle.recipe["model"]["name"]
    if theirs != resolved_model(task, workspace)["name"]:
        log.info(f"The champion is another model, {theirs}, so this training starts afresh.")
        return None
    return copy_weights(f"models:/{task.recipe.name}/{champion.number}", workspace)


def once(store: Store, question: object, find: Callable[[], dict[str, Any]], anew: bool = False) -> dict[str, Any]:
    """The answer that was stored for this question, or else a new one."""
    key = f"resolved/{content_id(question)}.json"
    answer = None if anew else read_sound_record(store, key, "starting-point")
    if answer is None:
        write_record(store, key, "starting-point", find())
        answer = read_record(store, key, "starting-point")
    return answer


def fetch_for_later(names: Sequence[str], overrides: Sequence[str], workspace_uri: str) -> list[dict[str, str | None]]:
    """Store published weights in the workspace. Each name is a recipe, or a repository on the hub."""
    tasks = {name: load_task(name, overrides) for name in names if not hub_repository(name)}
    workspace, fetched = Workspace.create(workspace_uri), []
    for name in dict.fromkeys(names):
        if name in tasks:
            start = pretrained_weights(tasks[name], workspace) if needs_hub(tasks[name]) else None
        else:
            start = copy_weights(name, workspace)
        path, sha256 = (workspace.weights().uri_of(start.key), start.sha256) if start else (None, None)
        fetched.append({"for": name, "path": path, "sha256": sha256})
    return fetched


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


_KEY = "train.resume_from"
_BY_ID = re.compile(r"([0-9a-f]{20})(?:@(-?\w+))?")


def is_present_file(reference: str) -> bool:
    store, key = open_file(reference)
    return not _BY_ID.fullmatch(reference) and store.exists(key)


def copy_resumed(reference: str, task: Task, dataset: Dataset, steps: int) -> StartingWeights:
    """`reference` is `ID@last`, `ID@best`, `ID@METRIC` or a checkpoint's file."""
    if named := _BY_ID.fullmatch(reference):
        store = TrainingFolder(dataset.workspace.training(named[1])).checkpoints
        key = key_of(_find_step(store, named[2] or "last"))
    else:
        store, key = open_file(reference)
    record, remedy = read_file_record(store, key, _KEY), "To take only its weights, give it as model.pretrained."
    if record is None:
        raise InputError(f"{_KEY}: {store.uri_of(key)} is not a checkpoint. {remedy}")
    step, batch_size = record["history"]["step"], record["recipe"]["train"]["batch_size"]
    if record["dataset_id"] != dataset.id:
        raise InputError(f"{_KEY}: {store.uri_of(key)} was trained on another dataset. {remedy}")
    if batch_size != task.recipe.train.batch_size:
        raise InputError(f"{_KEY}: {store.uri_of(key)} counts its steps with train.batch_size {batch_size}. {remedy}")
    if step > steps:
        raise InputError(f"{_KEY} is at step {step}, and this training ends at {steps}. Raise train.epochs.")
    read_checkpoint(store, key)  # a damaged one must not be kept as the starting point
    return copy_checkpoint("resume", store, key, dataset.workspace.weights())


def _find_step(store: Store, which: str) -> int:
    steps = saved_steps(store)
    for newest in reversed(steps):
        with suppress(InputError):
            _, record = read_checkpoint(store, key_of(newest))
            break
    else:
        raise InputError(
            f"{_KEY}: there is no whole checkpoint in {store.uri}. Name an earlier training as ID@{which}."
        )
    if which == "last":
        return newest
    task = task_from_record(record["recipe"])
    if which != "best" and which.removeprefix("-") not in task.metric_names:
        raise InputError(f"{_KEY}: after the @ comes last, best, or one of: {', '.join(task.metric_names)}.")
    best = ModelSelection(task).ranking(record["history"]["validations"], None if which == "best" else which)[:1]
    if not best or best[0].step not in steps:
        raise InputError(f"{_KEY}: {store.uri} has no checkpoint for '{which}'. It needs val, and checkpoint.best_by.")
    return best[0].step
