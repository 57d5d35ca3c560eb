"""What `kfvision import` knows of a published model. A task's own original.py has the names of its tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

    from kfvision.recipe.schema import Recipe

NO_CLASS = "none"  # the name that Salience-DETR's trainer gives a row without a class

# Patterns with their replacements. Each is applied to what those before it have left.
Renamings = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]


class Converted(NamedTuple):
    tensors: dict[str, Tensor]  # under our names
    classes: Sequence[str]
    network_keys: dict[str, Any]  # recipe keys that make our network the authors', so a training from it needs them too
    other_keys: dict[str, Any]  # those that only this bundle needs
    trunk: tuple[str, ...] = ()  # if the file holds only the start of a training: how its tensors' names begin


class Original(NamedTuple):
    title: str
    recipe: str  # the built-in one that follows the published run
    licence: str
    allows_commerce: bool
    mark: str  # the name of a tensor that tells its files from other models'
    convert: Callable[[Mapping[str, Tensor], Recipe, Sequence[str] | None], Converted]  # with the names of `--classes`


class Misfit(Exception):
    """The cause and the remedy. They follow the file's name in a sentence."""


def renamed(tensors: Mapping[str, Tensor], renamings: Renamings) -> dict[str, Tensor]:
    def ours(name: str) -> str:
        for pattern, replacement in renamings:
            name = re.sub(pattern, replacement, name)
        return name

    return {ours(name): tensor for name, tensor in tensors.items()}


def names_of_rows(rows: int, given: Sequence[str] | None, published: Sequence[str]) -> Sequence[str]:
    names = published if given is None else given
    if len(names) != rows:
        known = "does not name them" if given is None else f"--classes names {len(given)}"
        raise Misfit(f"has rows for {rows} classes, and {known}. Give --classes a file with one line for each row.")
    return names
