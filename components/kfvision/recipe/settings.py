"""Reads a recipe as a list of settings, and checks them against its schema.

The settings come in layers, of which the later win: what the recipe extends, the recipe itself, then each override.
"""

import copy
import difflib
import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import PurePosixPath
from typing import Any, NamedTuple, TypeVar, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.recipe.hints import KeyPath, advice_on, meant_keys
from kfvision.recipe.schema import ByClass, ParameterGroup, Recipe, adds_up, as_list, is_mark
from kfvision.recipe.void_keys import value_of, void_keys
from kfvision.recipe.yaml_text import MAX_DEPTH, MAX_RECIPE_BYTES, parse_document, parse_value
from kfvision.storage import Store, open_file
from kfvision.storage.records import Damaged
from kfvision.system.text import encoding_named

Overrides = Sequence[str] | Mapping[str, Any]  # as `key=value` from a command, or as values by key from Python

_BUILTIN = resources.files("kfvision.recipe") / "builtin"
_MAX_KEY_LENGTH = 1000

_RecipeT = TypeVar("_RecipeT", bound=Recipe)

_MOST_LISTED = 50  # of each kind of fault
_EXPECTED = {
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number, written like 0.5 or 1e-3",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text",
    "tuple_type": "a list, written like [1, 2, 3]",
    "dict_type": "a mapping, written like {name: value}",
    "model_type": "a mapping, written like {name: value}",
}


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


def override_settings(overrides: Overrides) -> list[Setting]:
    if isinstance(overrides, Mapping):
        return list(_flatten({str(key): _plain(key, value) for key, value in overrides.items()}, (), "overrides"))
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


def check_settings(
    settings: Sequence[Setting],
    recipe_type: type[_RecipeT],
    tasks_with: Callable[[KeyPath], Sequence[str]] = lambda _: (),
) -> _RecipeT:
    """Gives the typed recipe, or raises one error that lists everything that is wrong with the settings.

    `tasks_with` gives the built-in tasks that have a key.
    """
    fields = dict(schema_keys(recipe_type))
    keys = list(fields)
    sections = {path[:depth] for path in keys for depth in range(1, len(path))}
    containers = [key for key in keys if get_origin(fields[key].annotation) in (dict, tuple)]
    known: dict[KeyPath, Setting] = {}
    unknown = []
    for setting in copy.deepcopy(settings):  # items are set in place
        if setting.path in known and adds_up(fields[setting.path]) and setting.value:
            earlier = as_list(known[setting.path].value)
            added = [item for item in as_list(setting.value) if item not in earlier]
            known[setting.path] = setting._replace(value=[*earlier, *added])
        elif setting.path in fields:
            known[setting.path] = setting
        elif key := next((key for key in containers if setting.path[: len(key)] == key), None):
            is_mapping = get_origin(fields[key].annotation) is dict
            value = (known[key].value if key in known else None) or ({} if is_mapping else [])
            if fields[key].annotation in (dict[str, int], ByClass):  # by names of the user's, which may have dots
                setting = setting._replace(path=(*key, ".".join(setting.path[len(key) :])))
            _set_inside(value, setting, len(key))
            known[key] = Setting(key, value, setting.origin)
        elif not (setting.path in sections and setting.value is None):  # a section with all lines commented out
            unknown.append(setting)
    problems = [_unknown_key(setting, keys, known, tasks_with) for setting in unknown[:_MOST_LISTED]]

    tree: dict[str, Any] = {section[0]: {} for section in sections}
    for path, setting in known.items():
        branch = tree
        for name in path[:-1]:
            branch = branch.setdefault(name, {})
        is_emptied = setting.value is None and get_origin(fields[path].annotation) is dict
        branch[path[-1]] = {} if is_emptied else setting.value
    try:
        recipe = recipe_type.model_validate(tree)
    except ValidationError as error:
        problems += [_bad_value(details, known, settings[-1].origin) for details in error.errors()[:_MOST_LISTED]]
    else:
        problems += _void_settings(recipe, settings, known, fields)
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return recipe


def schema_keys(section: type[BaseModel], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from schema_keys(field.annotation, (*prefix, name))
        else:
            yield (*prefix, name), field


def _check_if_stored(store: Store, key: str, content: bytes) -> None:
    """The name of a recipe in a workspace is the id of its values, and so its checksum. A user's own has none."""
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
            _check_if_stored(store, key, content)
            return content, store.uri_of(key), store
    close = difflib.get_close_matches(reference, builtins, n=1)
    remedy = f"Did you mean '{close[0]}'?" if close else f"Give a YAML file or one of: {', '.join(builtins)}."
    where = f"{named_in}, extends: " if named_in else ""
    raise InputError(f"{where}'{reference}' is neither a built-in recipe nor a file. {remedy}")


def _plain(key: str, value: Any) -> Any:
    """As YAML would give it, also from paths, tuples and NumPy's values."""

    def convert(other: Any) -> Any:
        return os.fspath(other) if isinstance(other, os.PathLike) else other.tolist()

    try:
        return json.loads(json.dumps(value, default=convert))
    except (AttributeError, TypeError, ValueError):
        raise InputError(
            f"overrides: '{key}' is {value!r:.100}. Give text, a number, a bool, None, or a list or dict of those."
        ) from None


def _flatten(mapping: dict[str, Any], prefix: KeyPath, origin: str) -> Iterator[Setting]:
    for key, value in mapping.items():
        path = (*prefix, *key.split("."))
        if len(path) > MAX_DEPTH or sum(map(len, path)) > _MAX_KEY_LENGTH:
            raise InputError(f"{origin}: '{'.'.join(path):.60}...' is far too long for a recipe key. Remove it.")
        if isinstance(value, dict) and value:
            yield from _flatten(value, path, origin)
        else:
            yield Setting(path, None if value == {} else value, origin)


def _set_inside(value: Any, setting: Setting, depth: int) -> None:
    """Set an item of a list or mapping, as `optimizer.groups.0.lr_scale` does."""
    name, above = setting.path[depth], ".".join(setting.path[:depth])
    is_item = isinstance(value, list) and name.isdecimal() and int(name) < len(value)
    if not is_item and not isinstance(value, dict):
        raise InputError(f"{setting.origin}: '{above}' has no item '{name}'. Lists count from 0; or set all of it.")
    place = int(name) if is_item else name
    if depth + 1 == len(setting.path):
        value[place] = setting.value
    else:
        _set_inside(value[place] if is_item else value.setdefault(place, {}), setting, depth + 1)


def _unknown_key(
    setting: Setting,
    keys: list[KeyPath],
    known: Mapping[KeyPath, Setting],
    tasks_with: Callable[[KeyPath], Sequence[str]],
) -> str:
    path, task = setting.path, known[("task",)].value if ("task",) in known else ""
    siblings = [".".join(key[1:]) for key in keys if key[0] == path[0] and key[1:]]
    cause = "is a section, not a value" if siblings and len(path) == 1 else "is not a recipe key"
    if others := tasks_with(path):
        cause += f" of the task '{task}', only of: {', '.join(others)}"
    said = f"{setting.origin}: '{'.'.join(path)}' {cause}."
    if advice := advice_on(path):
        return f"{said} {advice}"
    if meant := meant_keys(path, [*keys, ("extends",)]):
        return f"{said} Did you mean {' or '.join(map(repr, meant))}?"
    tops = ", ".join(dict.fromkeys(key[0] for key in keys))
    listed = f"The keys of '{path[0]}' are: {', '.join(siblings)}." if siblings else f"A recipe has: {tops}."
    # Not the user's own recipe, which may be the one that cannot be read. Each built-in task has one of its name.
    return f"{said} {listed}" + (f" `kfvision recipes {task}` shows every key." if task in builtin_recipes() else "")


def _void_settings(
    recipe: Recipe, settings: Sequence[Setting], known: Mapping[KeyPath, Setting], fields: Mapping[KeyPath, FieldInfo]
) -> Iterator[str]:
    """Only what the user chose. A recipe holds keys for its own settings, which a later layer may switch off."""
    counts = Counter(setting.origin for setting in settings)
    layers = list(counts)
    unused = recipe.unused_keys()
    for key, others in {**dict(void_keys(recipe)), **dict.fromkeys(unused, ("model.name",))}.items():
        path = tuple(key.split("."))
        if path not in known or value_of(recipe, key) == fields[path].default:
            continue
        origin = known[path].origin
        is_whole = 2 * counts[origin] > len(fields)  # as a stored recipe is, and what `kfvision recipes` prints
        causes = [known[cause].origin for other in others if (cause := tuple(other.split("."))) in known]
        is_switched_off = not origin.startswith("-o ") and any(
            layers.index(one) > layers.index(origin) for one in causes
        )
        if is_whole or is_switched_off or origin.removeprefix("recipe ") in builtin_recipes():
            continue
        if key in unused:
            yield f"{origin}: '{key}' has no effect {unused[key]}. Remove this key."
        else:
            yield f"{origin}: '{key}' has no effect without {' or '.join(others)}. Set that too, or remove this key."


def _bad_value(details: Any, known: dict[KeyPath, Setting], last_origin: str) -> str:
    location = tuple(str(part) for part in details["loc"])
    setting = next((known[path] for path in known if location[: len(path)] == path), None)
    cause = details["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    if details["type"] in _EXPECTED:
        cause = f"it must be {_EXPECTED[details['type']]}"
    origin, dotted = setting.origin if setting else last_origin, ".".join(location)
    if details["type"] == "missing":
        return f"{origin}: '{dotted}' is missing. Set it{'' if setting else ', or extend a built-in recipe'}."
    if details["type"] == "extra_forbidden" and location[:2] == ("optimizer", "groups"):
        return f"{origin}: '{dotted}' is not a recipe key. A group has: {', '.join(ParameterGroup.model_fields)}."
    if details["type"] == "extra_forbidden":
        return f"{origin}: '{dotted}' is not a recipe key. The manual's page on recipes lists them."
    if dotted == "data.encoding" and _is_text_encoding(details["input"]):
        return f"{origin}: 'data.encoding' says how shards hold pixels. Did you mean 'data.text_encoding'?"
    if setting is not None:
        value = "empty" if details["input"] is None else f"{details['input']!r:.200}"
        return f"{origin}: '{dotted}' is {value}, but {cause}."
    return f"{last_origin}: {cause}."


def _is_text_encoding(value: Any) -> bool:
    try:
        encoding_named(str(value))
    except LookupError:
        return False
    return True
