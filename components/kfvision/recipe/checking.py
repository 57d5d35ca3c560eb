"""Turns settings into a typed recipe, or into one message that lists everything wrong with them."""

import copy
import difflib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from kfvision.errors import InputError
from kfvision.recipe.layers import KeyPath, Setting
from kfvision.recipe.schema import Recipe

RecipeT = TypeVar("RecipeT", bound=Recipe)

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


def schema_keys(section: type[BaseModel], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from schema_keys(field.annotation, (*prefix, name))
        else:
            yield (*prefix, name), field


def check_settings(settings: Sequence[Setting], recipe_type: type[RecipeT]) -> RecipeT:
    fields = dict(schema_keys(recipe_type))
    keys = list(fields)
    sections = {path[:depth] for path in keys for depth in range(1, len(path))}
    containers = [key for key in keys if get_origin(fields[key].annotation) in (dict, tuple)]
    known: dict[KeyPath, Setting] = {}
    unknown = []
    for setting in copy.deepcopy(settings):  # items are set in place
        if setting.path in fields:
            known[setting.path] = setting
        elif key := next((key for key in containers if setting.path[: len(key)] == key), None):
            is_mapping = get_origin(fields[key].annotation) is dict
            value = (known[key].value if key in known else None) or ({} if is_mapping else [])
            if fields[key].annotation == dict[str, int]:  # by names of the user's, which may have dots
                setting = setting._replace(path=(*key, ".".join(setting.path[len(key) :])))
            _set_inside(value, setting, len(key))
            known[key] = Setting(key, value, setting.origin)
        elif not (setting.path in sections and setting.value is None):  # a section with all lines commented out
            unknown.append(setting)
    problems = [_unknown_key(setting, keys, sections) for setting in unknown[:_MOST_LISTED]]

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
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))
    return recipe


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


def unknown_key_hint(path: KeyPath, keys: Sequence[KeyPath]) -> str | None:
    """The right key nearest to a wrong one: the same name in another section, or else the closest spelling."""
    same_name = [key for key in keys if key[-1] == path[-1].lower().replace("-", "_")]
    candidates = [".".join(key) for key in same_name or keys]
    close = difflib.get_close_matches(".".join(path).lower(), candidates, n=1, cutoff=0 if same_name else 0.6)
    return close[0] if close else None


def _unknown_key(setting: Setting, keys: list[KeyPath], sections: set[KeyPath]) -> str:
    path, dotted = setting.path, ".".join(setting.path)
    siblings = [key for key in keys if key[0] == path[0]]
    if path in sections:
        example = ".".join(siblings[0])
        return f"{setting.origin}: '{dotted}' is a section, not a value. Set a key in it, such as '{example}'."
    hint = unknown_key_hint(path, [*keys, ("extends",)])
    remedy = f"Did you mean '{hint}'?" if hint else "`kfvision recipes RECIPE` shows every key."
    return f"{setting.origin}: '{dotted}' is not a recipe key. {remedy}"


def _bad_value(details: Any, known: dict[KeyPath, Setting], last_origin: str) -> str:
    location = tuple(str(part) for part in details["loc"])
    setting = next((known[path] for path in known if location[: len(path)] == path), None)
    cause = details["msg"].removeprefix("Value error, ").replace("Input should be", "it must be")
    if details["type"] in _EXPECTED:
        cause = f"it must be {_EXPECTED[details['type']]}"
    origin, dotted = setting.origin if setting else last_origin, ".".join(location)
    if details["type"] == "missing":
        return f"{origin}: '{dotted}' is missing. Set it{'' if setting else ', or extend a built-in recipe'}."
    if details["type"] == "extra_forbidden":
        return f"{origin}: '{dotted}' is not a recipe key. The manual's page on recipes lists them."
    if setting is not None:
        value = "empty" if details["input"] is None else f"{details['input']!r:.200}"
        return f"{origin}: '{dotted}' is {value}, but {cause}."
    return f"{last_origin}: {cause}."
