"""The commands and their options. What they do is imported only when one runs, so that --help is quick."""

import sys
from typing import Annotated

import typer

from kfvision import __version__
from kfvision.errors import InputError
from kfvision.interpreter import spare_full_collections
from kfvision_pipelines.cli import DEFAULT_WORKSPACE
from kfvision_pipelines.cli.options import (
    BoxFile,
    By,
    Data,
    Detector,
    DryRun,
    Experiment,
    Fresh,
    Gpus,
    Host,
    Image,
    Json,
    ModelArgument,
    Name,
    Namespace,
    Nodes,
    Overrides,
    Pods,
    Procs,
    Reason,
    RecipeArgument,
    RequirePromotion,
    SiteWorkspace,
    Token,
    WorkspaceUri,
)
from kfvision_pipelines.cli.running import execute
from kfvision_pipelines.cli.schedule_verbs import schedule_app

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

app.add_typer(schedule_app, name="schedule")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kfvision {__version__}")
        raise typer.Exit


@app.callback()
def kfvision(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Turn a folder of labelled files into a registered, servable model. To try it: kfvision run digits"""


@app.command()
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
    from kfvision_pipelines.cli import pipeline_commands

    request = pipeline_commands.Request(recipe, data, workspace, name, overrides or [], nodes, procs, fresh)
    execute(lambda: pipeline_commands.run(request), as_json, require_promotion)


@app.command()
def prepare(
    recipe: RecipeArgument,
    data: Data = None,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    name: Name = "",
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check the data and write it into shards."""
    from kfvision_pipelines.cli import pipeline_commands

    request = pipeline_commands.Request(recipe, data, workspace, name, overrides or [])
    execute(lambda: pipeline_commands.prepare(request), as_json)


@app.command()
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
    from kfvision_pipelines.cli import pipeline_commands

    request = pipeline_commands.Request(recipe, data, workspace, name, overrides or [], nodes, procs, fresh)
    execute(lambda: pipeline_commands.train(request), as_json)


@app.command()
def evaluate(
    model: ModelArgument,
    data: Annotated[str, typer.Option("--data", metavar="URI", help="A folder, archive or label file.")],
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: Annotated[
        list[str] | None,
        typer.Option("-o", "--override", metavar="KEY=VALUE", help="data.max_bad or data.label_column."),
    ] = None,
    boxes: BoxFile = "",
    detector: Detector = "",
    as_json: Json = False,
) -> None:
    """Score a model on all of the data."""
    from kfvision_pipelines.cli import model_commands

    execute(lambda: model_commands.evaluate(model, data, workspace, overrides or [], boxes, detector), as_json)


@app.command()
def predict(
    model: ModelArgument,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Image files.")],
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    boxes: BoxFile = "",
    detector: Detector = "",
    draw: Annotated[
        str, typer.Option("--draw", metavar="FOLDER", help="Write each file with its prediction drawn.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Give one prediction for each file, in order."""
    from kfvision_pipelines.cli import model_commands

    execute(lambda: model_commands.predict(model, files, workspace, boxes, detector, draw), as_json)


@app.command()
def recipes(
    recipe: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="The recipe to show.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """List the built-in recipes, or show one with every key."""
    from kfvision_pipelines.cli import recipe_commands

    execute(lambda: recipe_commands.show(recipe, overrides or []) if recipe else recipe_commands.listing(), as_json)


@app.command()
def ui(
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    port: Annotated[int, typer.Option("--port", min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
) -> None:
    """Serve MLflow's pages for the workspace's runs and models."""
    from kfvision_pipelines.cli import ui_command

    execute(lambda: ui_command.serve(workspace, port), as_json=False)


@app.command()
def promote(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="models:/NAME/VERSION or models:/NAME@challenger.")],
    reason: Reason = "",
    by: By = "",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Make a version the champion, whatever the gate said."""
    from kfvision_pipelines.cli import registry_commands

    execute(lambda: registry_commands.promote(model, workspace, by, reason), as_json)


@app.command()
def rollback(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model.")],
    to: Annotated[int | None, typer.Option("--to", metavar="VERSION", min=1, help="Not the one before.")] = None,
    reason: Reason = "",
    by: By = "",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Go back to the champion before. No run on the same data undoes it."""
    from kfvision_pipelines.cli import registry_commands

    execute(lambda: registry_commands.rollback(name, workspace, to, by, reason), as_json)


@app.command()
def export(
    model: ModelArgument,
    output: Annotated[str, typer.Option("--output", metavar="FILE", help="Local, or in a bucket.")] = "model.onnx",
    image_size: Annotated[
        str, typer.Option("--image-size", metavar="WxH", help="Of the images that a detector will get.")
    ] = "640x480",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, checked against the original."""
    from kfvision_pipelines.cli import registry_commands

    execute(lambda: registry_commands.export(model, output, workspace, image_size), as_json)


@app.command()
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


@app.command()
def gc(
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    keep_days: Annotated[float, typer.Option("--keep-days", min=0, help="How long a run counts as recent.")] = 14,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Free what no registered model and no recent run needs."""
    from kfvision_pipelines.cli import storage_commands

    execute(lambda: storage_commands.gc(workspace, keep_days, dry_run), as_json)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def modelarts(
    context: typer.Context,
    data_url: Annotated[str, typer.Option("--data_url", metavar="URI", help="The data: local, obs:// or s3://.")],
    train_url: Annotated[str, typer.Option("--train_url", metavar="URI", help="Where the results go.")],
    recipe: Annotated[str, typer.Option("--recipe", metavar="RECIPE", help="A built-in name, or a file.")] = "classify",
    name: Name = "",
    overrides: Overrides = None,
    workspace: Annotated[
        str, typer.Option("--workspace", metavar="DIR", help="On each node's own disk.", show_default="in /cache")
    ] = "",
    port: Annotated[int, typer.Option("--port", min=1, max=65534, help="The first node uses it and the next.")] = 29400,
    as_json: Json = False,
) -> None:
    """Be the command of a ModelArts training job, on each of its nodes."""
    from kfvision_pipelines.cli import modelarts_command

    request = modelarts_command.Request(
        data_url, train_url, recipe, name, overrides or [], workspace, port, context.args
    )
    execute(lambda: modelarts_command.run(request), as_json)


@app.command("compile")
def compile_(
    target: Annotated[str, typer.Option("--target", metavar="kfp|argo", help="What will run it.")] = "kfp",
    image: Annotated[str, typer.Option("--image", metavar="IMAGE", help="The steps' image.")] = "",
    output: Annotated[str, typer.Option("--output", metavar="FILE", help="In place of standard output.")] = "",
    cron: Annotated[str, typer.Option("--cron", metavar="CRON", help="The CronWorkflow's schedule, in UTC.")] = "",
    data: Annotated[str, typer.Option("--data", metavar="URI", help="The CronWorkflow's data.")] = "",
    recipe: Annotated[str, typer.Option("--recipe", metavar="RECIPE", help="The CronWorkflow's recipe.")] = "",
    as_json: Json = False,
) -> None:
    """Write the pipeline as YAML, for Kubeflow or for plain Argo."""
    from kfvision_pipelines.cli import cluster_commands

    execute(lambda: cluster_commands.compile_to(target, image, output, cron, data, recipe), as_json)


@app.command()
def submit(
    recipe: RecipeArgument,
    data: Data = None,
    workspace: SiteWorkspace = "",
    name: Name = "",
    overrides: Overrides = None,
    nodes: Pods = 1,
    procs: Gpus = 1,
    fresh: Fresh = False,
    host: Host = "",
    namespace: Namespace = "",
    experiment: Experiment = "kfvision",
    token: Token = "",
    image: Image = "",
    require_promotion: RequirePromotion = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the run, and exit 1 unless it succeeds.")] = False,
    as_json: Json = False,
) -> None:
    """Check the recipe, and start a run on Kubeflow."""
    from kfvision_pipelines.cli import pipeline_commands, submit_command
    from kfvision_pipelines.kfp_server import Server

    request = pipeline_commands.Request(recipe, data, workspace, name, overrides or [], nodes, procs, fresh)
    how = Server(host, namespace, token), experiment, image, wait or require_promotion, require_promotion
    execute(lambda: submit_command.submit(request, *how), as_json, require_promotion)


@app.command()
def doctor(
    data: Data = None,
    workspace: SiteWorkspace = "",
    namespace: Namespace = "",
    account: Annotated[str, typer.Option("--as", metavar="ACCOUNT", help="Check as this service account.")] = "",
    as_json: Json = False,
) -> None:
    """Check what a run on the cluster will need."""
    from kfvision_pipelines.cli import cluster_commands

    if not execute(lambda: cluster_commands.doctor(namespace, account, workspace, data or ""), as_json)["ok"]:
        raise typer.Exit(InputError.exit_status)


def main() -> None:
    spare_full_collections()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="kfvision")
