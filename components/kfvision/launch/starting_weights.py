"""The resolved model section and the starting weights: found once, then read from the workspace without torch."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from kfvision.gate.limits import check_floors_are_metrics
from kfvision.identity import content_id
from kfvision.launch.weight_sources import copy_weights, hub_repository
from kfvision.models.hub import checked_sha256
from kfvision.registry.client import connect, has_registry
from kfvision.registry.versions import Registry
from kfvision.storage import Store
from kfvision.storage.records import Damaged, read_record, read_sound_record, write_record
from kfvision.system import user_code
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Task
from kfvision.training.determinism import check_determinism
from kfvision.training.folder import StartingWeights
from kfvision.training.selection import Selection
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)


def check_early(task: Task, workspace: Workspace) -> None:
    """Whatever can be found wrong with a training before its data is prepared."""
    Selection(task)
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
        from kfvision.training.preflight import check_parts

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
