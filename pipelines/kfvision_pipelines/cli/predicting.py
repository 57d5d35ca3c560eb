"""The commands that run a model on unlabelled files."""

from functools import partial
from typing import Annotated, Any

import typer

from kfvision import DEFAULT_WORKSPACE
from kfvision.errors import InputError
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

_LISTED = 5


@commands.command()
def predict(
    model: ModelArgument,
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE...]", help="Image or video files.")] = None,
    data: Annotated[
        str | None, typer.Option("--data", metavar="URI", help="In place of files: a folder, archive or bucket.")
    ] = None,
    output: Annotated[
        str, typer.Option("--output", metavar="URI", help="The table for --data: .parquet, .csv or .jsonl.")
    ] = "",
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: FileOverrides = None,
    boxes: BoxFile = "",
    detector: Detector = "",
    draw: Annotated[
        str, typer.Option("--draw", metavar="FOLDER", help="Write each file with its prediction drawn.")
    ] = "",
    as_json: Json = False,
) -> None:
    """Give one prediction for each file, in order, or write those of all files in --data to a table."""
    with working():
        if data is None and (not files or output or overrides):
            raise InputError("Give files to predict, or --data FOLDER with --output TABLE. Only --data takes -o.")
        if data is not None and (files or draw):
            raise InputError("--data takes neither files nor --draw. Give one or the other.")
    if data is None:
        _predict_files(model, files or [], workspace, boxes, detector, draw, as_json)
        return
    with working():
        from kfvision.steps import predict as step

        result = step.predict(model, data, output, workspace, overrides or [], boxes, detector).summary
    text = "Wrote {output}: {predicted:,} predicted, {reused:,} reused, {failed:,} failed."
    show(result, text.format(**result["batch"]), as_json)


@commands.command()
def drift(
    model: ModelArgument,
    data: UnlabelledData,
    level: Annotated[float, typer.Option("--level", metavar="RATE", help="The rate of false alarms.")] = 0.05,
    workspace: WorkspaceUri = DEFAULT_WORKSPACE,
    overrides: FileOverrides = None,
    as_json: Json = False,
) -> None:
    """Tell whether new files are like those that a model was made from."""
    with working():
        from kfvision.steps import drift as step

        result = step.drift(model, data, workspace, overrides or [], level).summary
    show(result, _drift_text(result["drift"]), as_json)


def _predict_files(
    model: str, files: list[str], workspace: str, boxes: str, detector: str, draw: str, as_json: bool
) -> None:
    """The good files are printed before the bad ones end the command."""
    with working():
        from kfvision.inference.model import Model, check_exists
        from kfvision.registry.versions import open_model

        for path in files:  # before the model takes its seconds to load
            check_exists(path)
        opener = partial(open_model, workspace_uri=workspace)
        with opener(model) as bundle:
            loaded = Model(bundle, opener)
        with loaded:
            answers = loaded.predict(files, boxes=boxes, detector=detector, draw=draw, keep_going=True)
    good, bad = ([one for one in answers if ("error" in one) is is_bad] for is_bad in (False, True))
    if good:
        show({"predictions": answers}, "\n".join(f"{one['path']}\t{loaded.describe(one)}" for one in good), as_json)
    if bad:
        with working():
            lines = (f"{one['path']} cannot be read: {one['error']}. Repair it, or leave it out." for one in bad)
            raise InputError("\n".join(lines))


def _drift_text(drift: dict[str, Any]) -> str:
    lines = [drift["text"], "", "Compared  {samples:,} samples with {reference_samples:,} held out".format(**drift)]
    lines += [f"{one['test'].capitalize():<10}p = {one['p_value']:<8.2g}{one['detail']}" for one in drift["tests"]]
    lines += [f"{'' if at else 'Unlike':<10}{one['path']}" for at, one in enumerate(drift["least_alike"][:_LISTED])]
    return "\n".join([*lines, f"Page      {drift['page']}"])
