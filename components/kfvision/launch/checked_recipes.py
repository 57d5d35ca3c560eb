"""The preflight's answers for the recipes that run on a laptop, which spare their first step the import of torch.

`make specs` writes checked_recipes.json. A recipe whose model, optimizer or schedule differs is checked as usual.
"""

import json
from pathlib import Path
from typing import Any

from kfvision.identity import content_id
from kfvision.system import user_code
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Task

RECIPES = ("digits", "classify-small", "detect-small", "keypoints-small", "layout-small", "video-small")
ANSWERS = Path(__file__).with_suffix(".json")


def question_of(task: Task) -> object:
    """All that the preflight looks at."""
    recipe, keys = task.recipe, task.recipe.result_keys()
    optimizer = {name: value for name, value in keys.get("optimizer", {}).items() if name != "lr"}
    checked = (recipe.task, keys["model"], recipe.data.size, optimizer, keys.get("schedule"), recipe.train.compile)
    return checked, keys.get("augment"), user_code.source_sha256(recipe.import_paths())


def known_answer(task: Task) -> dict[str, Any] | None:
    answer: dict[str, Any] | None = json.loads(ANSWERS.read_bytes()).get(content_id(question_of(task)))
    return answer


def find_answers() -> dict[str, dict[str, Any]]:
    from kfvision.training.preflight import check_parts

    return {content_id(question_of(task)): check_parts(task) for task in map(load_task, RECIPES)}


if __name__ == "__main__":
    ANSWERS.write_text(json.dumps(find_answers(), indent=2) + "\n")
