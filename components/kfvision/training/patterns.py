"""Layers by pattern: `layer4`, `layer[12]`, `*.bias`. A pattern that names a layer takes in all that is inside it."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from kfvision.errors import InputError


def matching(names: Collection[str], patterns: Iterable[str], key: str) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matches:
            layers = list(dict.fromkeys(name.partition(".")[0] for name in names))
            close = difflib.get_close_matches(pattern, [*layers, *names], n=1)
            hint = f"Did you mean '{close[0]}'? " if close else ""
            raise InputError(f"{key}: '{pattern}' matches nothing. {hint}The model has: {', '.join(layers[:20])}.")
        found |= matches
    return found
