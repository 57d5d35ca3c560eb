"""The commands that work on folders, buckets and the workspace."""

from typing import Annotated

import typer

from kfvision_pipelines.cli import DEFAULT_WORKSPACE
from kfvision_pipelines.cli.running import execute
from kfvision_pipelines.cli.verbs.options import (
    DryRun,
    Json,
    WorkspaceUri,
)


def ui(
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    port: Annotated[int, typer.Option("--port", min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow's pages for the workspace's runs and models."""
    from kfvision_pipelines.cli import ui_command

    execute(lambda: ui_command.serve(workspace, port), as_json=False)


def sync(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A folder or file: local, s3:// or obs://.")],
    target: Annotated[str, typer.Argument(metavar="DST", help="It gets the content of SRC.")],
    delete: Annotated[bool, typer.Option("--delete", help="Delete the files that SRC lacks.")] = False,
    dry_run: DryRun = False,
    include: Annotated[list[str] | None, typer.Option("--include", metavar="GLOB", help="Only these.")] = None,
    exclude: Annotated[list[str] | None, typer.Option("--exclude", metavar="GLOB", help="Never these.")] = None,
    as_json: Json = False,
) -> None:
    """Copy what differs, between any two of folder, S3 and OBS."""
    from kfvision_pipelines.cli import storage_commands

    execute(lambda: storage_commands.sync(source, target, delete, dry_run, include or [], exclude or []), as_json)


def gc(
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    keep_days: Annotated[float, typer.Option("--keep-days", min=0, help="How long a run counts as recent.")] = 14,
    trainings: Annotated[
        list[str] | None,
        typer.Option("--training", metavar="ID", help="Also free this finished, unregistered training."),
    ] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Free what no finished model and no recent run needs."""
    from kfvision_pipelines.cli import storage_commands

    execute(lambda: storage_commands.gc(workspace, keep_days, dry_run, trainings or []), as_json)
