"""The resolved model section and the starting weights: found once, then read from the workspace without torch."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.storage.formats import read_record, write_record
from kfvision.tasks.protocol import Task
from kfvision.workspace import Workspace


@dataclass(frozen=True)
class StartingPoint:
    model: dict[str, Any]
    weights: str | None  # a key in the workspace's weights
    weights_sha256: str | None


def find_starting_point(task: Task, workspace: Workspace) -> StartingPoint:
    recipe, store = task.recipe, workspace.weights()
    key = f"resolved/{content_id(recipe.task, recipe.result_keys()['model'], recipe.data.size)}.json"
    if store.exists(key):
        known = StartingPoint(**read_record(store, key, "starting-point"))
        if known.weights_sha256 == _sha256(store, known.weights):
            return known
    model, weights = task.method(["a", "b"]).resolve_model(store)
    found = StartingPoint(model, weights, _sha256(store, weights))
    write_record(store, key, "starting-point", asdict(found))
    return found


def _sha256(store: Store, key: str | None) -> str | None:
    return hashlib.sha256(store.read(key)).hexdigest() if key and store.exists(key) else None
