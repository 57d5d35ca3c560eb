"""Finds one of torch's classes by a recipe's name, and calls it with the recipe's options."""

import difflib
import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from kfvision.errors import InputError

OPTION_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, LookupError, ArithmeticError)


def find_class(module: ModuleType, base: type, name: str, key: str, also: tuple[str, ...] = ()) -> Any:
    classes = {
        found.lower(): value
        for found, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, base) and value is not base and found[0] != "_"
    }
    if name.lower() not in classes:
        names = {found: value.__name__ for found, value in classes.items()} | {other: other for other in also}
        close = difflib.get_close_matches(name.lower(), names, n=1)
        remedy = f"Did you mean '{names[close[0]]}'?" if close else f"Use one of: {', '.join(names.values())}."
        raise InputError(f"{key} is '{name}', which is not in {module.__name__}. {remedy}")
    return classes[name.lower()]


def call_with_options(kind: Any, first: Any, offered: Mapping[str, Any], options: Mapping[str, Any], key: str) -> Any:
    """Of what is `offered`, the class gets what it takes. It must take all `options`, which win."""
    defaults = {name: parameter.default for name, parameter in list(inspect.signature(kind).parameters.items())[1:]}
    for name, value in options.items():
        if name not in defaults:
            raise InputError(f"{key}.{name} is no argument of {kind.__name__}. It takes: {', '.join(defaults)}.")
        if isinstance(defaults[name], bool) and not isinstance(value, bool):
            raise InputError(f"{key}.{name} is {value!r}, but it must be true or false.")
        if isinstance(defaults[name], int | float) and isinstance(value, str):
            raise InputError(f"{key}.{name} is {value!r}, but it must be a number.")
    try:
        return kind(first, **({name: value for name, value in offered.items() if name in defaults} | dict(options)))
    except OPTION_ERRORS as error:
        raise InputError(f"{kind.__name__} refuses its arguments: {error}. Check {key}.") from error
