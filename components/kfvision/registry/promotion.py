"""Moves the alias `champion`, for the gate or for a person, and records who did and why."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.registry.client import connect
from kfvision.registry.versions import CHALLENGER, CHAMPION, Registry, Version
from kfvision.workspace import Workspace

THE_GATE = "the gate"


@contextmanager
def locked_registry(workspace: Workspace, name: str) -> Iterator[Registry]:
    with connect(workspace) as client, workspace.mlflow().lock(f"registry-{content_id(name)}.lock"):
        yield Registry(client, name)


def promote(
    registry: Registry, version: Version, champion: Version | None, by: str, why: str, anchor: int | None = None
) -> None:
    """The tags come first: an alias that has moved always has its record."""
    if not champion or champion.number != version.number:
        replaced = {"replaced": champion.number} if champion else {}
        registry.tag(version, replaced | {"anchor": anchor or version.number} | _record("promoted", by, why))
        registry.untag(version, "rolled_back")
        registry.untag(version, "returned_from")
        registry.set_alias(CHAMPION, version)
    _drop_as_challenger(registry, version)


def anchor_of(registry: Registry, champion: Version) -> int:
    """The last champion that was promoted as better, or that a person chose."""
    version, seen = champion, {champion.number}
    # Versions from before the tag `anchor` say in their reason how they were promoted.
    while "anchor" not in version.tags and "within gate.margin" in version.tags.get("promoted.why", ""):
        earlier = registry.find(number=version.tags["replaced"]) if "replaced" in version.tags else None
        if earlier is None or earlier.number in seen:
            break
        version, seen = earlier, seen | {earlier.number}
    return int(version.tags.get("anchor", version.number))


def version_before(registry: Registry, champion: Version) -> Version:
    """The champion that it replaced, passing over any that were rolled back themselves."""
    version, seen = champion, {champion.number}
    while version.tags.get("replaced"):
        found = registry.find(number=version.tags["replaced"])
        if found is None or found.number in seen:
            break
        if not found.tags.get("rolled_back"):
            return found
        version, seen = found, seen | {found.number}
    raise InputError(f"Version {champion.number} of '{registry.name}' has no earlier champion. Name one: --to VERSION")


def roll_back(registry: Registry, champion: Version, to: Version, by: str, why: str) -> None:
    undone = {"rolled_back.to": to.number, "rolled_back": champion.tags.get("dataset", "-")}
    registry.tag(champion, _record("rolled_back", by, why) | undone)
    registry.tag(to, {"anchor": to.number, "returned_from": champion.number})
    registry.untag(to, "rolled_back")
    registry.set_alias(CHAMPION, to)
    _drop_as_challenger(registry, to)


def rollback_hold(registry: Registry, champion: Version | None) -> str | None:
    """Says who left a newer champion for this one: by `rollback`, by `promote`, or in MLflow's own pages."""
    number, tags = (champion.number, champion.tags) if champion else (0, {})
    replaced, is_by_gate = int(tags.get("replaced", 0)), tags.get("promoted.by") == THE_GATE
    passed_by_gate = replaced if is_by_gate else 0
    left = int(tags.get("returned_from", 0 if is_by_gate else replaced))  # known even if it has been deleted since
    versions = [*registry.newer_than(number), *registry.tagged("rolled_back.to", str(number))]
    for version in sorted(versions, key=lambda version: -version.number):
        is_newer = version.number > number
        if version.tags.get("rolled_back") and (is_newer or version.tags.get("rolled_back.to") == str(number)):
            return rollback_note(version)
        if champion and is_newer and version.number > passed_by_gate and has_been_champion(version):
            left = max(left, version.number)
    return f"Version {left} was the champion, and a person went back to version {number}." if left > number else None


def has_been_champion(version: Version) -> bool:
    """The gate's tags of promotion alone may be those of a step that was killed before it moved the alias."""
    return version.tags.get("gate.outcome") == "promoted" or version.tags.get("promoted.by", THE_GATE) != THE_GATE


def rollback_note(version: Version) -> str:
    by, why = version.tags["rolled_back.by"], version.tags["rolled_back.why"].rstrip(".")
    return f"Version {version.number} was rolled back by {by}: {why}."


def _drop_as_challenger(registry: Registry, version: Version) -> None:
    challenger = registry.find(alias=CHALLENGER)
    if challenger and challenger.number == version.number:
        registry.delete_alias(CHALLENGER)


def _record(act: str, by: str, why: str) -> dict[str, object]:
    return {f"{act}.by": by, f"{act}.why": why, f"{act}.at": datetime.now(UTC).isoformat(timespec="seconds")}
