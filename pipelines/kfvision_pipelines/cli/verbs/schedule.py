"""The verbs of `schedule`, and their options."""

from typing import Annotated

import typer

from kfvision_pipelines.cli.running import execute
from kfvision_pipelines.cli.verbs.options import (
    Data,
    Experiment,
    Gpus,
    Host,
    Image,
    Json,
    Name,
    Namespace,
    Overrides,
    Pods,
    RecipeArgument,
    SiteWorkspace,
    Token,
)
from kfvision_pipelines.kfp_server import Server

schedule_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Retrain on a schedule, in Kubeflow.")

ScheduleName = Annotated[str, typer.Argument(metavar="NAME", help="The model's name.")]


@schedule_app.command()
def create(
    recipe: RecipeArgument,
    cron: Annotated[str, typer.Option("--cron", metavar="CRON", help="Five fields, in UTC: '0 2 * * *' is 02:00.")],
    data: Data = None,
    workspace: SiteWorkspace = "",
    name: Name = "",
    overrides: Overrides = None,
    nodes: Pods = 1,
    procs: Gpus = 1,
    host: Host = "",
    namespace: Namespace = "",
    experiment: Experiment = "kfvision",
    token: Token = "",
    image: Image = "",
    as_json: Json = False,
) -> None:
    """Create a model's schedule, or replace the one that it has."""
    from kfvision_pipelines.cli import schedule_commands
    from kfvision_pipelines.cli.request import Request

    request = Request(recipe, data, workspace, name, overrides or [], nodes, procs)
    execute(lambda: schedule_commands.create(request, cron, Server(host, namespace, token), experiment, image), as_json)


@schedule_app.command("list")
def list_(host: Host = "", namespace: Namespace = "", token: Token = "", as_json: Json = False) -> None:
    """List the schedules, with their next three times."""
    from kfvision_pipelines.cli import schedule_commands

    execute(lambda: schedule_commands.listing(Server(host, namespace, token)), as_json)


@schedule_app.command()
def pause(
    name: ScheduleName, host: Host = "", namespace: Namespace = "", token: Token = "", as_json: Json = False
) -> None:
    """Start no more runs. One that has started goes on."""
    from kfvision_pipelines.cli import schedule_commands

    execute(lambda: schedule_commands.switch(name, Server(host, namespace, token), enabled=False), as_json)


@schedule_app.command()
def resume(
    name: ScheduleName, host: Host = "", namespace: Namespace = "", token: Token = "", as_json: Json = False
) -> None:
    """Start runs again, without those that were missed."""
    from kfvision_pipelines.cli import schedule_commands

    execute(lambda: schedule_commands.switch(name, Server(host, namespace, token), enabled=True), as_json)


@schedule_app.command()
def delete(
    name: ScheduleName, host: Host = "", namespace: Namespace = "", token: Token = "", as_json: Json = False
) -> None:
    """Delete a schedule."""
    from kfvision_pipelines.cli import schedule_commands

    execute(lambda: schedule_commands.delete(name, Server(host, namespace, token)), as_json)
