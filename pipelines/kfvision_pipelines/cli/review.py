"""The command that finds wrong labels."""

from typing import Annotated, Any

import typer

from kfvision import DEFAULT_WORKSPACE
from kfvision_pipelines.cli.options import Json, LabelledFiles, ModelArgument, ReadingOverrides, WorkspaceUri
from kfvision_pipelines.cli.output import show, working

commands = typer.Typer()

_PRINTED = 10


@commands.command()
def review(
    model: ModelArgument,
    data: LabelledFiles,
    count: Annotated[
        int | None,
        typer.Option("--count", metavar="N", help="How many suspects to list.", show_default="10; more with --json"),
    ] = None,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: ReadingOverrides = None,
    as_json: Json = False,
) -> None:
    """List the labels that are probably wrong, and show their pictures on a page."""
    with working():
        from kfvision.steps import review as step

        result = step.review(model, data, workspace, overrides or [], count).summary
    show(result, _text(result["review"], count or _PRINTED), as_json)


def _text(review: dict[str, Any], count: int) -> str:
    lines = [f"{one['score']:.2f}  {one['path']}{_place(one)}: {one['text']}" for one in review["suspects"][:count]]
    return "\n".join([review["text"], *review["notes"], "", *lines, "", f"Page  {review['page']}"])


def _place(suspect: dict[str, Any]) -> str:
    return f" at {[round(side) for side in suspect['box']]}" if "box" in suspect else ""
