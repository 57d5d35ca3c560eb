"""A recipe as layers of settings: what it extends, the recipe itself, then each override."""

import difflib
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from kfvision.errors import InputError
from kfvision.recipe.stored import check_if_stored
from kfvision.recipe.values import is_mark
from kfvision.recipe.yaml_text import MAX_DEPTH, MAX_RECIPE_BYTES, parse_document, parse_value
from kfvision.storage import Store, open_file

KeyPath = tuple[str, ...]
_BUILTIN = resources.files("kfvision.recipe") / "builtin"
_MAX_KEY_LENGTH = 1000


class Setting(NamedTuple):
    path: KeyPath
    value: Any
    origin: str  # the file or option to name in an error


def builtin_recipes() -> dict[str, str]:
    """Each built-in recipe's name, and the comment on its first line."""
    files = {file.name.removesuffix(".yaml"): file for file in _BUILTIN.iterdir() if file.name.endswith(".yaml")}
    return {name: files[name].read_text("utf-8").splitlines()[0].removeprefix("# ") for name in sorted(files)}


def recipe_settings(reference: str) -> list[Setting]:
    """The settings of a built-in recipe, a file, or a recipe's own text in braces; later ones win."""
    return _settings(reference, folder=None, chain=())


def stored_settings(recipe: dict[str, Any]) -> list[Setting]:
    return list(_flatten(recipe, (), "A stored recipe"))


def override_settings(overrides: Sequence[str]) -> list[Setting]:
    settings: list[Setting] = []
    for override in overrides:
        key, equals, text = override.partition("=")
        origin = f"-o {override}"
        if not equals or not key.strip():
            raise InputError(f"{origin}: an override is written key=value, for instance train.epochs=3.")
        if key.strip() == "extends":
            raise InputError(f"{origin}: 'extends' belongs in a recipe file. Name that recipe in the command instead.")
        text = text.strip()
        # Only lists, mappings, quoted text and null go through YAML, which would cut a plain value at ' #'.
        value = parse_value(text, origin) if text in ("", "null", "~") or text[0] in "[{'\"" else text
        settings += _flatten({key.strip(): value}, (), origin)
    return settings


def split_overrides(text: str) -> list[str]:
    """The pipeline takes its overrides as one string, split as a shell would split it."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"overrides: {error}. Write items such as: train.epochs=3 'name=my model'") from error


def _settings(reference: str, folder: Store | None, chain: tuple[str, ...]) -> list[Setting]:
    content, origin, folder = _read(reference, folder, named_in=chain[-1] if chain else None)
    if origin in chain:
        raise InputError(f"{origin} extends itself, by way of {chain[-1]}. Remove one 'extends'.")
    document = parse_document(content, origin)
    base = document.pop("extends", None)
    if base is not None and not isinstance(base, str):
        raise InputError(f"{origin}: 'extends' must be one recipe's name or path, for instance 'extends: classify'.")
    inherited = _settings(base, folder, (*chain, origin)) if base else []
    own = list(_flatten(document, (), origin))
    for path, count in Counter(setting.path for setting in own).items():
        if count > 1:
            raise InputError(f"{origin}: '{'.'.join(path)}' is given twice. Keep one.")
    stem = PurePosixPath(origin.removeprefix("recipe ")).stem
    name = re.sub(r"[^\w.-]", lambda other: other[0] if is_mark(other[0]) else "-", stem)[:128].strip(".-")
    return [*inherited, Setting(("name",), name or "model", origin), *own]


def _read(reference: str, folder: Store | None, named_in: str | None) -> tuple[bytes, str, Store | None]:
    builtins = builtin_recipes()
    if reference in builtins:
        return (_BUILTIN / f"{reference}.yaml").read_bytes(), f"recipe {reference}", None
    if reference.startswith("{") and not named_in:
        return reference.encode(errors="surrogateescape"), "recipe inline", None
    if reference:
        is_relative = "://" not in reference and not reference.startswith(("/", "~"))
        store, key = open_file(folder.uri_of(reference) if folder and is_relative else reference)
        if store.exists(key):
            try:
                content = bytes(store.read_range(key, 0, MAX_RECIPE_BYTES + 1))
            except OSError as error:
                raise InputError(f"{store.uri_of(key)} cannot be read: {error.strerror}. Check the file.") from error
            check_if_stored(store, key, content)
            return content, store.uri_of(key), store
    close = difflib.get_close_matches(reference, builtins, n=1)
    remedy = f"Did you mean '{close[0]}'?" if close else f"Give a YAML file or one of: {', '.join(builtins)}."
    where = f"{named_in}, extends: " if named_in else ""
    raise InputError(f"{where}'{reference}' is neither a built-in recipe nor a file. {remedy}")


def _flatten(mapping: dict[str, Any], prefix: KeyPath, origin: str) -> Iterator[Setting]:
    for key, value in mapping.items():
        path = (*prefix, *key.split("."))
        if len(path) > MAX_DEPTH or sum(map(len, path)) > _MAX_KEY_LENGTH:
            raise InputError(f"{origin}: '{'.'.join(path):.60}...' is far too long for a recipe key. Remove it.")
        if isinstance(value, dict) and value:
            yield from _flatten(value, path, origin)
        else:
            yield Setting(path, None if value == {} else value, origin)
