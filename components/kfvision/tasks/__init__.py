"""The table of tasks. Shared code gets a task from here and knows only its protocol."""

from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

from kfvision.errors import InputError
from kfvision.recipe.checking import check_settings, unknown_key_hint
from kfvision.recipe.layers import Setting, override_settings, recipe_settings
from kfvision.recipe.schema import Recipe
from kfvision.tasks.protocol import Task

TASKS = {"classify": "kfvision.tasks.classify.task:Classify"}


def load_task(reference: str, overrides: Sequence[str] = (), name: str = "") -> Task:
    """The task of a built-in recipe or a recipe file, holding that recipe, checked whole."""
    settings = [*recipe_settings(reference), *override_settings(overrides)]
    if name:
        settings.append(Setting(("name",), name, "--name"))
    chosen = next((setting for setting in reversed(settings) if setting.path == ("task",)), None)
    if chosen is None:
        for setting in settings:
            if setting.path != ("name",) and (hint := unknown_key_hint(setting.path[:1], [("task",), ("extends",)])):
                raise InputError(f"{setting.origin}: '{setting.path[0]}' is not a recipe key. Did you mean '{hint}'?")
        raise InputError(f"{settings[0].origin}: 'task' is missing. Set it, or start with 'extends: classify'.")
    task_type = _task_type(chosen.value, chosen.origin)
    return task_type(check_settings(settings, task_type.recipe_type))


def task_from_record(recipe: Mapping[str, Any]) -> Task:
    """The task of a recipe that was stored with a snapshot, training or bundle."""
    task_type = _task_type(recipe["task"], "A stored recipe")
    recipe_type: type[Recipe] = task_type.recipe_type
    try:
        return task_type(recipe_type.model_validate(recipe))
    except ValueError as error:
        raise InputError(f"A stored recipe is from a later kfvision, or damaged. Upgrade kfvision.\n{error}") from error


def _task_type(name: object, origin: str) -> type[Task]:
    if not isinstance(name, str) or name not in TASKS:
        raise InputError(f"{origin}: 'task' is {name!r}, but it must be one of: {', '.join(TASKS)}.")
    task_type: type[Task] = resolve_name(TASKS[name])
    return task_type
