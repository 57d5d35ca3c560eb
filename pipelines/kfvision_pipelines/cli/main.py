"""The entry point, which joins the groups of commands."""

import sys
from typing import Annotated

import typer

from kfvision import __version__
from kfvision.system.machine import tune_garbage_collector
from kfvision_pipelines.cli import (
    cluster,
    models,
    predicting,
    review,
    schedule,
    serving,
    storage,
    suggest,
    training,
    versions,
)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (training, models, versions, predicting, review, suggest, serving, storage, cluster):
    app.add_typer(group.commands)
app.add_typer(schedule.commands, name="schedule")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kfvision {__version__}")
        raise typer.Exit


@app.callback()
def kfvision(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Turn a folder of labelled files into a registered, servable model. To try it: kfvision run digits"""


def main() -> None:
    tune_garbage_collector()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="kfvision")
