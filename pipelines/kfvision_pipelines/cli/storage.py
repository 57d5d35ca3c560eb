"""The commands that work on folders, buckets and the workspace."""

from dataclasses import asdict
from typing import Annotated

import typer

from kfvision import DEFAULT_WORKSPACE
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.options import DryRun, Json, WorkspaceUri
from kfvision_pipelines.cli.output import show, working

commands = typer.Typer()


@commands.command()
def ui(
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    port: Annotated[int, typer.Option("--port", min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow's pages for the workspace's runs and models."""
    with working():
        from kfvision.registry.ui import serve

        serve(workspace, port)


@commands.command()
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
    with working():
        from kfvision.storage.sync import sync as copy_what_differs

        result = copy_what_differs(
            source, target, delete=delete, dry_run=dry_run, include=include or [], exclude=exclude or []
        )
    lines = []
    if dry_run:
        lines += [f"copy    {key}" for key in result.copied] + [f"delete  {key}" for key in result.deleted]
    copied, deleted = ("Would copy", "would delete") if dry_run else ("Copied", "deleted")
    lines.append(
        f"{copied} {len(result.copied):,} files ({summary.size(result.bytes)}), {deleted} {len(result.deleted):,}; "
        f"{result.unchanged:,} unchanged."
    )
    if result.unverified:
        lines.append(f"The server has no checksum for {result.unverified:,} of them, so only their length was checked.")
    show({"sync": asdict(result) | {"dry_run": dry_run}}, "\n".join(lines), as_json)


@commands.command()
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
    with working():
        from kfvision.gc.collect import collect

        result = collect(workspace, keep_days, dry_run, trainings or [])
    facts = asdict(result) | {"bytes": sum(result.freed.values()), "dry_run": dry_run}
    show({"gc": facts}, summary.freed_space(result, workspace, dry_run), as_json)
