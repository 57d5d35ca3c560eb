"""The mark that a training was registered. gc goes by it, since a registry can be lost, or hide versions."""

from kfvision.errors import without_secrets
from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.tracking.client import server_uri

REGISTERED = "registered-"


def mark_registered(training: Store) -> None:
    """Leave an empty file for this registry. Call it before the version is made, so that no version lacks one."""
    training.write(REGISTERED + content_id(without_secrets(server_uri() or "").rstrip("/")), b"")
