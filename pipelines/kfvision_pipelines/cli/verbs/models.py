"""The commands that take a trained model."""

from typing import Annotated

import typer

from kfvision_pipelines.cli import DEFAULT_WORKSPACE
from kfvision_pipelines.cli.running import execute
from kfvision_pipelines.cli.verbs.options import (
    BoxFile,
    By,
    Detector,
    Json,
    ModelArgument,
    Reason,
    WorkspaceUri,
)


def evaluate(
    model: ModelArgument,
    data: Annotated[str, typer.Option("--data", metavar="URI", help="A folder, archive or label file.")],
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "-o", "--override", metavar="KEY=VALUE", help="data.max_bad, data.label_column or data.text_encoding."
        ),
    ] = None,
    boxes: BoxFile = "",
    detector: Detector = "",
    as_json: Json = False,
) -> None:
    """Score a model on all of the data, and on the part that it did not train on."""
    from kfvision_pipelines.cli import model_commands

    execute(lambda: model_commands.evaluate(model, data, workspace, overrides or [], boxes, detector), as_json)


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


def rollback(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model.")],
    to: Annotated[int | None, typer.Option("--to", metavar="VERSION", min=1, help="Not the one before.")] = None,
    reason: Reason = "",
    by: By = "",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Go back to the champion before. Later models are held until a person promotes a newer one."""
    from kfvision_pipelines.cli import registry_commands

    execute(lambda: registry_commands.rollback(name, workspace, to, by, reason), as_json)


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
