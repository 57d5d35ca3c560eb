"""A recipe in a workspace, as one step hands it to the next. Its name is the id of its values, and so its checksum."""

import re

import yaml

from kfvision.identity import content_id
from kfvision.storage import Store
from kfvision.storage.formats import Damaged


def check_if_stored(store: Store, key: str, content: bytes) -> None:
    """A user's own recipe passes unchecked."""
    if store.name != "recipes" or not re.fullmatch(r"[0-9a-f]{20}\.yaml", key):
        return
    try:
        is_sound = f"{content_id(yaml.safe_load(content))}.yaml" == key
    except (yaml.YAMLError, ValueError, TypeError):
        is_sound = False
    if not is_sound:
        raise Damaged(
            f"{store.uri_of(key)} is damaged, or was edited. Start the run again from your own recipe, which stores "
            "it anew. To edit a stored recipe, copy it under another name."
        )
