"""The commands that take a recipe, on this machine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from kfvision import DEFAULT_WORKSPACE
from kfvision.errors import NotPromoted, saying_how_to_resume
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.options import (
    Data,
    Fresh,
    Json,
    Name,
    Nodes,
    Overrides,
    Procs,
    RecipeArgument,
    RequirePromotion,
    WorkspaceUri,
)
from kfvision_pipelines.cli.output import show, working

if TYPE_CHECKING:
    from kfvision.tasks.protocol import Task

log = logging.getLogger("kfvision")
commands = typer.Typer()


@commands.command()
def run(
    recipe: RecipeArgument,
    data: Data = None,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    name: Name = "",
    overrides: Overrides = None,
    nodes: Nodes = 1,
    procs: Procs = 1,
    fresh: Fresh = False,
    require_promotion: RequirePromotion = False,
    as_json: Json = False,
) -> None:
    """Run the whole pipeline on this machine."""
    with working(), _task(recipe, overrides, name, fresh) as (task, _):
        from kfvision import pipeline

        result = pipeline.run(task, data, workspace, nodes, procs)
        text = summary.closing(result, summary.commands_for_version(result, workspace, task.medium))
    show(result, text, as_json)
    if require_promotion and not result["gate"]["promoted"]:
        raise typer.Exit(NotPromoted.exit_status)


@commands.command()
def prepare(
    recipe: RecipeArgument,
    data: Data = None,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    name: Name = "",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check the data, write it into shards, and show what was understood."""
    with working(), _task(recipe, overrides, name, fresh=False) as (task, overrides):
        from kfvision import pipeline

        result = pipeline.prepare(task, data, workspace)
    show(result, summary.understood(result, [summary.run_command(recipe, data, workspace, name, overrides)]), as_json)


@commands.command()
def train(
    recipe: RecipeArgument,
    data: Data = None,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    name: Name = "",
    overrides: Overrides = None,
    nodes: Nodes = 1,
    procs: Procs = 1,
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Prepare and train, without evaluating or registering."""
    with working(), _task(recipe, overrides, name, fresh) as (task, overrides):
        from kfvision import pipeline

        result = pipeline.train(task, data, workspace, nodes, procs)
    show(result, summary.closing(result, [summary.run_command(recipe, data, workspace, name, overrides)]), as_json)


@commands.command()
def recipes(
    recipe: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="The recipe to show.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """List the built-in recipes, or show one with every key."""
    if not recipe:
        from kfvision.recipe.settings import builtin_recipes

        rows = [{"name": name, "description": description} for name, description in builtin_recipes().items()]
        width = max(len(row["name"]) for row in rows)
        return show(
            {"recipes": rows}, "\n".join(f"{row['name']:<{width}}  {row['description']}" for row in rows), as_json
        )
    with working():
        from kfvision.tasks import load_task

        task = load_task(recipe, overrides or [])
        text, parameters = task.recipe.to_yaml().rstrip(), None
        if task.is_pinned:  # else only the hub knows
            model = task.method([str(number) for number in range(task.nominal_classes)]).build_model()
            parameters = sum(parameter.numel() for parameter in model.parameters())
            text = f"# {parameters:,} parameters with {task.nominal_classes:,} classes\n{text}"
    return show({"recipe": task.recipe.model_dump(mode="json"), "parameters": parameters}, text, as_json)


@commands.command()
def fetch(
    names: Annotated[list[str], typer.Argument(metavar="RECIPE...", help="Recipes, or hf-hub:OWNER/NAME.")],
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Put the recipes' published weights into the workspace, so that they start with no internet."""
    with working():
        from kfvision.launch.starting_weights import fetch_for_later

        weights = fetch_for_later(names, overrides or [], workspace)
    lines = [f"{one['for']}: {one['path'] or 'it needs nothing from the hub.'}" for one in weights]
    show({"weights": weights}, "\n".join(lines), as_json)


def with_attempt(overrides: list[str] | None, fresh: bool) -> list[str]:
    """The overrides, and for --fresh one more, which names a new attempt."""
    if not fresh:
        return overrides or []
    from kfvision.pipeline import new_attempt

    attempt = f"train.attempt={new_attempt()}"
    log.info(f"To resume or reuse this training, give -o {attempt} in place of --fresh.")
    return [*(overrides or []), attempt]


@contextmanager
def _task(recipe: str, overrides: list[str] | None, name: str, fresh: bool) -> Iterator[tuple["Task", list[str]]]:
    """The task, with the overrides that give the same training again. A stop in the block says how to go on."""
    from kfvision.tasks import load_task

    overrides = with_attempt(overrides, fresh)
    task = load_task(recipe, overrides, name)
    with saying_how_to_resume(
        f"this command with -o {overrides[-1]} in place of --fresh" if fresh else "the same command"
    ):
        yield task, overrides
