"""The commands for Kubeflow, Argo and ModelArts."""

from typing import Annotated, Any

import typer

from kfvision.errors import InputError, NotPromoted
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.options import (
    Data,
    Experiment,
    Fresh,
    Gpus,
    Host,
    Image,
    Json,
    Name,
    Namespace,
    Overrides,
    Pods,
    RecipeArgument,
    RequirePromotion,
    SiteWorkspace,
    Token,
)
from kfvision_pipelines.cli.output import show, working
from kfvision_pipelines.cli.training import with_attempt

commands = typer.Typer()


@commands.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def modelarts(
    context: typer.Context,
    data_url: Annotated[str, typer.Option("--data_url", metavar="URI", help="The data: local, obs:// or s3://.")],
    train_url: Annotated[str, typer.Option("--train_url", metavar="URI", help="Where the results go.")],
    weights_url: Annotated[
        str, typer.Option("--weights_url", metavar="URI", help="The workspace of `fetch`.", show_default="--train_url")
    ] = "",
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
    with working():
        from kfvision.modelarts.job import read_hyperparameters, run_node
        from kfvision.modelarts.nodes import Topology
        from kfvision.tasks import load_task

        named_recipe, hyperparameters = read_hyperparameters(context.args)
        task = load_task(named_recipe or recipe, [*hyperparameters, *(overrides or [])], name)
        result = run_node(task, Topology.from_environment(port), data_url, train_url, workspace, weights_url)
    show(result, summary.closing(result, []), as_json)


@commands.command("compile")
def compile_(
    target: Annotated[str, typer.Option("--target", metavar="kfp|argo", help="What will run it.")] = "kfp",
    image: Annotated[str, typer.Option("--image", metavar="IMAGE", help="The steps' image.")] = "",
    output: Annotated[str, typer.Option("--output", metavar="FILE", help="In place of standard output.")] = "",
    cron: Annotated[str, typer.Option("--cron", metavar="CRON", help="The CronWorkflow's schedule, in UTC.")] = "",
    data: Annotated[str, typer.Option("--data", metavar="URI", help="The CronWorkflow's data.")] = "",
    recipe: Annotated[str, typer.Option("--recipe", metavar="RECIPE", help="The CronWorkflow's recipe.")] = "",
    run_as_non_root: Annotated[
        bool, typer.Option("--run-as-non-root", help='For a "restricted" namespace. It needs KFP 2.16.')
    ] = False,
    as_json: Json = False,
) -> None:
    """Write the pipeline as YAML, for Kubeflow or for plain Argo."""
    with working():
        from kfvision.storage import open_file
        from kfvision_pipelines.client import compile_for
        from kfvision_pipelines.pipeline import as_yaml

        documents = compile_for(target, image, cron, data, recipe, run_as_non_root)
        result: dict[str, Any] = {"documents": documents}
        text = as_yaml(*documents)
        if output:
            store, key = open_file(output)
            store.write(key, text.encode())
            result, text = {"output": store.uri_of(key)}, f"Wrote {store.uri_of(key)}"
    show(result, text.rstrip(), as_json)


@commands.command()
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
    with working():
        from kfvision_pipelines import client
        from kfvision_pipelines.kfp_server import Server

        request = client.RunRequest(recipe, data, workspace, name, with_attempt(overrides, fresh), nodes, procs)
        result, text = client.submit(
            request, Server(host, namespace, token), experiment, image, wait, require_promotion
        )
    show(result, text, as_json)
    if require_promotion and not result["gate"]["promoted"]:
        raise typer.Exit(NotPromoted.exit_status)


@commands.command()
def doctor(
    data: Data = None,
    workspace: SiteWorkspace = "",
    namespace: Namespace = "",
    account: Annotated[str, typer.Option("--as", metavar="ACCOUNT", help="Check as this service account.")] = "",
    host: Host = "",
    token: Token = "",
    as_json: Json = False,
) -> None:
    """Check what a run on the cluster will need."""
    with working():
        from kfvision_pipelines.client import check_cluster

        checks = check_cluster(namespace, account, workspace, data or "", host, token)
    is_ok = all(check.ok for check in checks)
    text = "\n".join(f"{'ok' if ok else 'FAILED':<8}{name:<11}{message}" for name, ok, message in checks)
    show({"checks": [check._asdict() for check in checks], "ok": is_ok}, text, as_json)
    if not is_ok:
        raise typer.Exit(InputError.exit_status)
