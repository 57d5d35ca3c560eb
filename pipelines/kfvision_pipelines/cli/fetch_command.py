"""`fetch`."""

from typing import Any

from kfvision.launch.starting_weights import needs_hub, pretrained_weights
from kfvision.launch.weight_sources import copy_weights, hub_repository
from kfvision.tasks import load_task
from kfvision.workspace import Workspace


def run(names: list[str], overrides: list[str], workspace_uri: str) -> tuple[dict[str, Any], str]:
    """Each name is a recipe, or a repository on the hub."""
    tasks = {name: load_task(name, overrides) for name in names if not hub_repository(name)}
    workspace, fetched, lines = Workspace.create(workspace_uri), [], []
    for name in dict.fromkeys(names):
        if name in tasks:
            start = pretrained_weights(tasks[name], workspace) if needs_hub(tasks[name]) else None
        else:
            start = copy_weights(name, workspace)
        path = start and workspace.weights().uri_of(start.key)
        fetched.append({"for": name, "path": path, "sha256": start and start.sha256})
        lines.append(f"{name}: {path or 'it needs nothing from the hub.'}")
    return {"weights": fetched}, "\n".join(lines)
