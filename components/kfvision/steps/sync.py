"""Copies what differs between two places, for pipelines that stage their data or publish their results."""

import shlex

from kfvision.errors import InputError
from kfvision.steps import StepResult
from kfvision.storage import open_store
from kfvision.storage.sync import sync as sync_files


def sync(source: str, target: str, delete: object, include: str, exclude: str) -> StepResult:
    # An engine may hand over a truth value as text or as a number, and "false" must not delete.
    wants_delete = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(
        str(delete).lower()
    )
    if wants_delete is None:
        raise InputError(f"delete is '{delete}'. Give true or false.")
    try:
        included, excluded = shlex.split(include), shlex.split(exclude)
    except ValueError as error:
        raise InputError(f"include or exclude cannot be split into patterns: {error}. Close each quote.") from None
    result = sync_files(source.strip(), target.strip(), delete=wants_delete, include=included, exclude=excluded)
    counts = {"copied": len(result.copied), "deleted": len(result.deleted), "unchanged": result.unchanged}
    return StepResult(open_store(target.strip()).uri, {"sync": counts})
