"""The command that chooses what to label."""

from typing import Annotated, Any

import typer

from kfvision import DEFAULT_WORKSPACE
from kfvision_pipelines.cli.options import (
    BoxFile,
    Detector,
    FileOverrides,
    Json,
    ModelArgument,
    UnlabelledData,
    WorkspaceUri,
)
from kfvision_pipelines.cli.output import show, working

commands = typer.Typer()


@commands.command()
def suggest(
    model: ModelArgument,
    data: UnlabelledData,
    count: Annotated[int, typer.Option("--count", metavar="N", help="How many files to choose.")],
    output: Annotated[str, typer.Option("--output", metavar="URI", help=".json for Label Studio, or .xml for CVAT.")],
    url: Annotated[
        str, typer.Option("--url", metavar="URL", help="Where Label Studio finds the copies of the chosen files.")
    ] = "",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: FileOverrides = None,
    boxes: BoxFile = "",
    detector: Detector = "",
    as_json: Json = False,
) -> None:
    """Choose files to label next, and write them with the model's answers for Label Studio or CVAT."""
    with working():
        from kfvision.steps import suggest as step

        result = step.suggest(model, data, count, output, workspace, overrides or [], boxes, detector, url).summary
    show(result, _text(result["round"]), as_json)


def _text(written: dict[str, Any]) -> str:
    lines = [written["text"], "", *(f"{at}. {step}" for at, step in enumerate(written["steps"], 1)), ""]
    lines.append("Left out  {labelled:,} in the model's dataset, {failed:,} unreadable".format(**written))
    return "\n".join([*lines, f"Page      {written['page']}"])
