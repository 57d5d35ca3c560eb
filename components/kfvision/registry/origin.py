"""The weights at the start of a model's line of trainings, and their licence."""

from collections.abc import Mapping
from typing import Any

from kfvision.errors import printable
from kfvision.inference.bundle import RECORD
from kfvision.models.hub import licence_of
from kfvision.registry.versions import Registry
from kfvision.storage import Store
from kfvision.storage.records import read_sound_record

_ORIGIN, _LICENCE = "starting_weights.origin", "starting_weights.licence"


def starting_tags(lineage: Mapping[str, Any], weights: Store, registry: Registry) -> dict[str, str]:
    """There are none for a model that started from random weights. `weights` are the workspace's."""
    start = lineage.get("starting_weights")
    return {"starting_weights": printable(start["source"]), **_origin_of(start, weights, registry)} if start else {}


def imported_tags(lineage: Mapping[str, Any]) -> dict[str, str]:
    """A line of trainings starts at an imported model."""
    return {_ORIGIN: lineage["imported"]["source"], _LICENCE: lineage["imported"]["licence"]}


def _origin_of(start: Mapping[str, str], weights: Store, registry: Registry) -> dict[str, str]:
    """A parent that is a version has the answer in its tags, even if it was trained in another workspace."""
    while parent := read_sound_record(weights, f"copies/{start['sha256']}/{RECORD}", "bundle"):
        if "imported" in parent["lineage"]:
            return imported_tags(parent["lineage"])
        version = registry.version_of(parent["lineage"].get("training_id", ""))
        if version and {_ORIGIN, _LICENCE} <= version.tags.keys():
            return {name: version.tags[name] for name in (_ORIGIN, _LICENCE)}
        if not parent["lineage"].get("starting_weights"):
            break
        start = parent["lineage"]["starting_weights"]
    return {_ORIGIN: printable(start["source"]), _LICENCE: licence_of(weights, start["sha256"]) or "unknown"}
