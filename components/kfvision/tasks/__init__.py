"""The table of tasks. Shared code gets a task from here and knows only its protocol.

A task's folder holds task.py, with its recipe keys and its `Task`, method.py, with its `Method`, and formats.py, with
its label formats. Detection and keypoints share objects/formats.py.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from kfvision.errors import InputError
from kfvision.recipe.hints import KeyPath, meant_keys
from kfvision.recipe.schema import Recipe
from kfvision.recipe.settings import (
    Overrides,
    Setting,
    check_settings,
    override_settings,
    recipe_settings,
    schema_keys,
)
from kfvision.system import user_code
from kfvision.tasks.protocol import Task

TASKS = {
    "classify": "kfvision.tasks.classify.task:Classify",
    "multilabel": "kfvision.tasks.multilabel.task:Multilabel",
    "detect": "kfvision.tasks.detect.task:Detect",
    "keypoints": "kfvision.tasks.keypoints.task:Keypoints",
    "video": "kfvision.tasks.video.task:Video",
    "layout": "kfvision.tasks.layout.task:Layout",
}


def load_task(reference: str, overrides: Overrides = (), name: str = "") -> Task:
    """The task of a built-in recipe or a recipe file, holding that recipe, checked whole."""
    settings = [*recipe_settings(reference), *override_settings(overrides)]
    if name:
        settings.append(Setting(("name",), name, "--name"))
    chosen = next((setting for setting in reversed(settings) if setting.path == ("task",)), None)
    if chosen is None:
        for setting in settings:
            meant = meant_keys(setting.path[:1], [("task",), ("extends",)])
            if meant and setting.path != ("name",):
                raise InputError(
                    f"{setting.origin}: '{setting.path[0]}' is not a recipe key. Did you mean '{meant[0]}'?"
                )
        raise InputError(f"{settings[0].origin}: 'task' is missing. Set it, or start with 'extends: classify'.")
    task_type = _task_type(chosen.value, chosen.origin)
    return task_type(check_settings(settings, task_type.recipe_type, _tasks_with))


def task_from_record(recipe: Mapping[str, Any]) -> Task:
    """The task of a recipe that was stored with a snapshot, training or bundle."""
    task_type = _task_type(recipe["task"], "A stored recipe")
    recipe_type: type[Recipe] = task_type.recipe_type
    try:
        return task_type(recipe_type.model_validate(recipe))
    except ValueError as error:
        raise InputError(f"A stored recipe is from a later kfvision, or damaged. Upgrade kfvision.\n{error}") from error


def _tasks_with(path: KeyPath) -> list[str]:
    return [name for name in TASKS if path in dict(schema_keys(_task_type(name, "").recipe_type))]


def _task_type(name: object, origin: str) -> type[Task]:
    if isinstance(name, str) and name in TASKS:
        task_type: type[Task] = resolve_name(TASKS[name])
        return task_type
    if not isinstance(name, str) or not user_code.is_import_path(name):
        raise InputError(f"{origin}: 'task' is {name!r}, but it must be module:Class, or one of: {', '.join(TASKS)}.")
    task_type = user_code.resolve(name, f"{origin}: 'task'")
    if not (isinstance(task_type, type) and issubclass(task_type, Task)):
        raise InputError(
            f"{origin}: 'task' is '{name}', which is no subclass of kfvision.api.Task. Derive it from that."
        )
    lacking = [
        *sorted(task_type.__abstractmethods__),
        *([] if hasattr(task_type, "metric_names") else ["metric_names"]),
    ]
    if lacking:
        raise InputError(f"{origin}: the task '{name}' lacks {', '.join(lacking)}. Add that to the class.")
    if not (isinstance(task_type.recipe_type, type) and issubclass(task_type.recipe_type, Recipe)):
        raise InputError(f"{origin}: the recipe_type of '{name}' is no subclass of kfvision.api.Recipe. Make it one.")
    return task_type
