"""`recipes`."""

from typing import Any

from kfvision.recipe.layers import builtin_recipes


def listing() -> tuple[dict[str, Any], str]:
    recipes = builtin_recipes()
    width = max(map(len, recipes))
    text = "\n".join(f"{name:<{width}}  {description}" for name, description in recipes.items())
    return {"recipes": [{"name": name, "description": description} for name, description in recipes.items()]}, text


def show(reference: str, overrides: list[str]) -> tuple[dict[str, Any], str]:
    from kfvision.tasks import load_task

    task = load_task(reference, overrides)
    model = task.method([str(number) for number in range(task.nominal_classes)]).build_model()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    text = f"# {parameters:,} parameters with {task.nominal_classes:,} classes\n{task.recipe.to_yaml().rstrip()}"
    return {"recipe": task.recipe.model_dump(mode="json"), "parameters": parameters}, text
