"""The commands that take a trained model."""

import re
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kfvision import DEFAULT_WORKSPACE
from kfvision.errors import InputError, KfvisionError
from kfvision_pipelines.cli import summary
from kfvision_pipelines.cli.options import (
    BoxFile,
    By,
    Detector,
    Json,
    LabelledFiles,
    ModelArgument,
    Name,
    Overrides,
    ReadingOverrides,
    Reason,
    RecipeArgument,
    WorkspaceUri,
)
from kfvision_pipelines.cli.output import show, working

if TYPE_CHECKING:
    from kfvision.registry.overrule import ChampionChange

commands = typer.Typer()


@commands.command()
def evaluate(
    model: ModelArgument,
    data: LabelledFiles,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: ReadingOverrides = None,
    boxes: BoxFile = "",
    detector: Detector = "",
    as_json: Json = False,
) -> None:
    """Score a model on all of the data, and on the part that it did not train on."""
    with working():
        from kfvision.inference.evaluation import evaluate_folder
        from kfvision.inference.model import open_extra_source
        from kfvision.registry.versions import open_model

        opener = partial(open_model, workspace_uri=workspace)
        with opener(model) as bundle, open_extra_source(bundle, boxes, detector, opener) as extra:
            result = evaluate_folder(bundle, data, overrides or [], extra, workspace)
    show(result, summary.class_table(result["per_class"]) + "\n" + summary.closing(result, [], bundle.classes), as_json)


@commands.command("import")
def import_model(
    recipe: RecipeArgument,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The authors' .pth or .pkl, or hf-hub:OWNER/NAME.")],
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    name: Name = "",
    overrides: Overrides = None,
    classes: Annotated[
        str, typer.Option("--classes", metavar="FILE", help="The class of each row of its head, one in a line.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Make a checkpoint of Salience-DETR, GloRe, LGT-Net or FastPose, or a hub's detector, a version."""
    with working():
        from kfvision.steps import import_model as step

        result = step.import_model(recipe, file, workspace, name, overrides or [], classes)
    show(result, summary.imported(result, workspace), as_json)


@commands.command()
def promote(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="models:/NAME/VERSION or models:/NAME@challenger.")],
    reason: Reason = "",
    by: By = "",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Make a version the champion, whatever the gate said. Its endpoint follows."""
    with working():
        from kfvision.registry import overrule

        result, text = _with_endpoints(overrule.promote(model, workspace, by, reason), workspace)
    show(result, text, as_json)


@commands.command()
def rollback(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model.")],
    to: Annotated[int | None, typer.Option("--to", metavar="VERSION", min=1, help="Not the one before.")] = None,
    reason: Reason = "",
    by: By = "",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    as_json: Json = False,
) -> None:
    """Go back to the champion before, with its endpoint. Later models are held until a person promotes one."""
    with working():
        from kfvision.registry import overrule

        result, text = _with_endpoints(overrule.rollback(name, workspace, to, by, reason), workspace)
    show(result, text, as_json)


def _with_endpoints(change: "ChampionChange", workspace: str) -> tuple[dict[str, Any], str]:
    from kfvision.steps.deploy import describe, move_endpoints

    try:
        moved = move_endpoints(change.model["name"], workspace)
    except KfvisionError as error:  # whose exit status must not say that nothing was done
        raise KfvisionError(f"{change.text}\n{error}") from None
    return {"model": change.model, "deployments": moved}, "\n".join([change.text, *map(describe, moved)])


@commands.command()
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
    with working():
        from kfvision.registry.versions import open_model
        from kfvision.storage import open_file

        sides = re.fullmatch(r"\s*([1-9]\d{0,4})\s*[xX*\xd7]\s*([1-9]\d{0,4})\s*", image_size)
        if not sides:
            raise InputError(f"--image-size is '{image_size}'. Give a width and a height, such as 1920x1080.")
        store, key = open_file(output)
        if store.child(key).is_folder():
            raise InputError(f"--output {output} is a folder. Name the file, such as model.onnx.")
        with open_model(model, workspace) as bundle:
            from kfvision.inference.export import to_onnx

            content, facts = to_onnx(bundle, (int(sides[2]), int(sides[1])))
        store.write(key, content)
    text = f"Wrote {store.uri_of(key)}. In onnxruntime, it is within {facts['largest_difference']:.1g} of the original."
    show({"export": {"path": store.uri_of(key), **facts}}, text, as_json)
