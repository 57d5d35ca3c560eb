"""The commands of `kfvision schedule`."""

from typing import Annotated, Any

import typer

from kfvision_pipelines.cli.options import (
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
from kfvision_pipelines.cli.output import show, working

commands = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Retrain on a schedule, in Kubeflow.")

ScheduleName = Annotated[str, typer.Argument(metavar="NAME", help="The model's name.")]


@commands.command()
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
    with working():
        from kfvision_pipelines import client
        from kfvision_pipelines.kfp_server import Server

        request = client.RunRequest(recipe, data, workspace, name, overrides or [], nodes, procs)
        schedules = client.create_schedule(request, cron, Server(host, namespace, token), experiment, image)
    _show_schedules(schedules, as_json)


@commands.command("list")
def list_(host: Host = "", namespace: Namespace = "", token: Token = "", as_json: Json = False) -> None:
    """List the schedules, with their next three times."""
    with working():
        from kfvision_pipelines import client
        from kfvision_pipelines.kfp_server import Server

        schedules = client.list_schedules(Server(host, namespace, token))
    _show_schedules(schedules, as_json)


@commands.command()
def pause(
    name: ScheduleName, host: Host = "", namespace: Namespace = "", token: Token = "", as_json: Json = False
) -> None:
    """Start no more runs. One that has started goes on."""
    _switch(name, host, namespace, token, as_json, enabled=False)


@commands.command()
def resume(
    name: ScheduleName, host: Host = "", namespace: Namespace = "", token: Token = "", as_json: Json = False
) -> None:
    """Start runs again, without those that were missed."""
    _switch(name, host, namespace, token, as_json, enabled=True)


@commands.command()
def delete(
    name: ScheduleName, host: Host = "", namespace: Namespace = "", token: Token = "", as_json: Json = False
) -> None:
    """Delete a schedule."""
    with working():
        from kfvision_pipelines import client
        from kfvision_pipelines.kfp_server import Server

        client.delete_schedule(name, Server(host, namespace, token))
    show({"deleted": name}, f"Deleted the schedule '{name}'.", as_json)


def _switch(name: str, host: str, namespace: str, token: str, as_json: bool, enabled: bool) -> None:
    with working():
        from kfvision_pipelines import client
        from kfvision_pipelines.kfp_server import Server

        schedules = client.switch_schedule(name, Server(host, namespace, token), enabled=enabled)
    _show_schedules(schedules, as_json)


def _show_schedules(schedules: list[dict[str, Any]], as_json: bool) -> None:
    lines = []
    for one in schedules:
        times = ", ".join(at[:16].replace("T", " ") for at in one["next"])
        lines.append(f"{one['name']}\t{one['cron']}\t{f'next, in UTC: {times}' if one['enabled'] else 'paused'}")
    show({"schedules": schedules}, "\n".join(lines) or "There are no schedules.", as_json)
