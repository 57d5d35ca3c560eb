"""The commands that serve a model, here or on the cluster."""

from typing import Annotated

import typer

from kfvision import DEFAULT_WORKSPACE
from kfvision.errors import InputError
from kfvision.server.settings import TOKEN_VARIABLE, Settings, token_from_environment
from kfvision_pipelines.cli.options import Json, ModelArgument, Namespace, SiteWorkspace, WorkspaceUri
from kfvision_pipelines.cli.output import show, working

commands = typer.Typer()


@commands.command()
def serve(
    model: ModelArgument,
    port: Annotated[int, typer.Option("--port", min=0, max=65535, help="0: any that is free.")] = Settings.port,
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help=f"Beyond loopback, set {TOKEN_VARIABLE}.")
    ] = Settings.host,
    no_token: Annotated[bool, typer.Option("--no-token", help="Something in front checks callers.")] = False,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    keep: Annotated[
        str, typer.Option("--keep", metavar="URI", help="A folder or bucket for some of the files that come.")
    ] = "",
    keep_share: Annotated[
        float | None,
        typer.Option("--keep-share", metavar="SHARE", help="How many of them.", show_default=str(Settings.keep_share)),
    ] = None,
    request_mib: Annotated[int, typer.Option("--request-mib", min=1, help="A larger request gets 413.")] = (
        Settings.request_mib
    ),
    queue_mib: Annotated[
        int, typer.Option("--queue-mib", min=1, help="What all requests may hold. A further one gets 503.")
    ] = Settings.queue_mib,
    max_megapixels: Annotated[
        int, typer.Option("--max-megapixels", min=1, help="Of an image. Some formats count about twice.")
    ] = Settings.max_megapixels,
    follow_seconds: Annotated[
        int, typer.Option("--follow-seconds", min=1, max=86_400, help="How often to look where an alias points.")
    ] = Settings.follow_seconds,
    linger_seconds: Annotated[
        int, typer.Option("--linger-seconds", min=0, help="After SIGTERM, take new requests for so long.")
    ] = Settings.linger_seconds,
) -> None:
    """Answer HTTP requests with a model's predictions. Given an alias, it follows it."""
    with working():
        if keep_share is not None and not keep:
            raise InputError("--keep-share needs a place for the files. Give --keep FOLDER too.")
        settings = Settings(
            host=host,
            port=port,
            token=token_from_environment(),
            no_token=no_token,
            request_mib=request_mib,
            queue_mib=queue_mib,
            max_megapixels=max_megapixels,
            keep=keep,
            keep_share=Settings.keep_share if keep_share is None else keep_share,
            follow_seconds=follow_seconds,
            linger_seconds=linger_seconds,
        )
        from kfvision.server import running

        running.serve(model, workspace, settings)


@commands.command()
def deploy(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model.")],
    namespace: Namespace = "",
    workspace: SiteWorkspace = "",
    unchecked: Annotated[
        bool, typer.Option("--unchecked", help="From now on, serve this version without checking it on test samples.")
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Delete the endpoint instead.")] = False,
    as_json: Json = False,
) -> None:
    """Make the model's endpoint on the cluster serve its champion, with KServe."""
    with working():
        from kfvision.launch.kubernetes.api_server import Api
        from kfvision.launch.kubernetes.site import Site
        from kfvision.steps import deploy as step

        api = Api(namespace)
        if remove:
            result = step.remove_endpoint(api, name, workspace).summary
            said = "The endpoint is deleted from" if result["removed"] else "The model has no endpoint in"
            text = f"{said} the namespace '{api.namespace}'."
        else:
            result = step.deploy(Site.read(api), name, workspace, unchecked).summary
            text = step.describe(result["deployment"])
    show(result, text, as_json)
