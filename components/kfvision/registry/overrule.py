"""A person moves the champion, whatever the gate said."""

import getpass
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from kfvision.errors import InputError
from kfvision.registry import promotion
from kfvision.registry.client import connect
from kfvision.registry.packaging import FAILED_CHECK
from kfvision.registry.versions import CHAMPION, Registry, Version, model_name, parse_reference, workspace_with_registry
from kfvision.system import webhook
from kfvision.workspace import MARKER

_NO_REASON = "no reason was given"


class ChampionChange(NamedTuple):
    model: dict[str, Any]  # its name, the version that is the champion now, and the one that it replaced
    text: str


def promote(model: str, workspace: str, by: str = "", reason: str = "") -> ChampionChange:
    name, alias, number = parse_reference(model)
    with _registry(name, workspace) as registry:
        version, by, reason = _whole(registry, registry.get(alias, number)), by or _user(), reason or _NO_REASON
        champion = registry.champion()
        promotion.promote(registry, version, champion, by, reason)
        registry.describe(version)
    return _tell("promoted", name, version, champion, f"Promoted by {by}: {reason}")


def rollback(model: str, workspace: str, to: int | None = None, by: str = "", reason: str = "") -> ChampionChange:
    name = model_name(model)
    with _registry(name, workspace) as registry:
        champion, by, reason = registry.get(CHAMPION), by or _user(), reason or _NO_REASON
        version = registry.get(number=str(to)) if to else promotion.version_before(registry, champion)
        if version.number == champion.number:
            raise InputError(f"Version {to} of '{name}' is the champion already. Give --to another.")
        promotion.roll_back(registry, champion, _whole(registry, version), by, reason)
        registry.describe(champion)
        registry.describe(version)
    return _tell("rolled_back", name, version, champion, f"Rolled back by {by}: {reason}")


@contextmanager
def _registry(name: str, workspace_uri: str) -> Iterator[Registry]:
    """With an MLflow server, a person need not have the runs' workspace."""
    workspace = workspace_with_registry(f"models:/{name}", workspace_uri)
    with ExitStack() as stack:
        if workspace.store.exists(MARKER):
            yield stack.enter_context(promotion.locked_registry(workspace, name))
        else:
            yield Registry(stack.enter_context(connect(workspace)), name)


def _whole(registry: Registry, version: Version) -> Version:
    if fault := version.tags.get(FAILED_CHECK):
        remedy = "Delete that version, and repeat the run that made it."
        raise InputError(f"Version {version.number} of '{registry.name}' {fault}\n{remedy}")
    with registry.bundle(version):  # which checks its files
        return version


def _user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return "unknown"


def _tell(event: str, name: str, version: Version, before: Version | None, how: str) -> ChampionChange:
    model = {"name": name, "version": version.number, "replaced": before.number if before else None}
    if model["replaced"] == version.number:
        return ChampionChange(model, f"{name} version {version.number} is the champion already.")
    text = f"{name} version {version.number} is the champion{f', in place of {before.number}' if before else ''}. {how}"
    webhook.notify(event, text, model=name, version=version.number)
    return ChampionChange(model, text)
