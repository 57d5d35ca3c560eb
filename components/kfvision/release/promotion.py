"""Moves the alias `champion`, for the gate or for a person, and records who did and why."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.release.registry import CHALLENGER, CHAMPION, Registry, Version
from kfvision.tracking.client import connect
from kfvision.workspace import Workspace


@contextmanager
def locked_registry(workspace: Workspace, name: str) -> Iterator[Registry]:
    with connect(workspace) as client, workspace.mlflow().lock(f"registry-{content_id(name)}.lock"):
        yield Registry(client, name)


def promote(registry: Registry, version: Version, champion: Version | None, by: str, why: str) -> None:
    """The tags come first: an alias that has moved always has its record."""
    if not champion or champion.number != version.number:
        replaced = {"replaced": champion.number} if champion else {}
        registry.tag(version, replaced | _record("promoted", by, why))
        registry.untag(version, "rolled_back")
        registry.set_alias(CHAMPION, version)
    _drop_as_challenger(registry, version)


def version_before(registry: Registry, champion: Version) -> Version:
    """The champion that it replaced, passing over any that were rolled back themselves."""
    version, seen = champion, {champion.number}
    while (number := version.tags.get("replaced")) and (found := registry.find(number=number)):
        if found.number in seen:
            break
        if not found.tags.get("rolled_back"):
            return found
        version, seen = found, seen | {found.number}
    raise InputError(f"Version {champion.number} of '{registry.name}' has no earlier champion. Name one: --to VERSION")


def roll_back(registry: Registry, champion: Version, to: Version, by: str, why: str) -> None:
    registry.tag(champion, _record("rolled_back", by, why) | {"rolled_back": champion.tags.get("dataset", "-")})
    registry.untag(to, "rolled_back")
    registry.set_alias(CHAMPION, to)
    _drop_as_challenger(registry, to)


def rolled_back_on(registry: Registry, dataset_id: str) -> Version | None:
    return max(registry.tagged("rolled_back", dataset_id), default=None)


def rollback_note(version: Version) -> str:
    by, why = version.tags["rolled_back.by"], version.tags["rolled_back.why"].rstrip(".")
    return f"Version {version.number} was rolled back by {by}: {why}."


def _drop_as_challenger(registry: Registry, version: Version) -> None:
    if (challenger := registry.find(alias=CHALLENGER)) and challenger.number == version.number:
        registry.delete_alias(CHALLENGER)


def _record(act: str, by: str, why: str) -> dict[str, object]:
    return {f"{act}.by": by, f"{act}.why": why, f"{act}.at": datetime.now(UTC).isoformat(timespec="seconds")}
