"""Which trainings are registered, and where."""

from kfvision.errors import without_secrets
from kfvision.identity import content_id
from kfvision.release.registry import as_version
from kfvision.storage import Store
from kfvision.tracking.client import check_has_somewhere_to_track, connect, has_registry, server_uri
from kfvision.workspace import Workspace

REGISTERED = "registered-"


def mark_registered(training: Store) -> None:
    training.write(registration_mark(), b"")


def registration_mark() -> str:
    """The name of the empty file, in a training's folder, that says that it is in this registry."""
    return REGISTERED + content_id(without_secrets(server_uri() or "").rstrip("/"))


def registered_trainings(workspace: Workspace) -> dict[str, str]:
    """The dataset of each, over all models."""
    check_has_somewhere_to_track(workspace)
    found: dict[str, str] = {}
    if has_registry(workspace):
        with connect(workspace) as client:
            token = None
            while page := client.search_model_versions(max_results=1000, page_token=token):
                found |= {tags["training"]: tags["dataset"] for _, tags in map(as_version, page) if "training" in tags}
                if not (token := page.token):
                    break
    return found
