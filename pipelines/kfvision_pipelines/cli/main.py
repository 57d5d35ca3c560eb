"""The entry point, and the list of commands. Each is declared in `verbs/`, and done by a `*_command(s)` module."""

import sys
from typing import Annotated

import typer

from kfvision import __version__
from kfvision.system.interpreter import spare_full_collections
from kfvision_pipelines.cli.verbs import cluster, models, storage, training
from kfvision_pipelines.cli.verbs.schedule import schedule_app

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for verb in (  # in the order of --help
    training.run,
    training.prepare,
    training.train,
    models.evaluate,
    models.predict,
    training.recipes,
    training.fetch,
    storage.ui,
    models.promote,
    models.rollback,
    models.export,
    storage.sync,
    storage.gc,
):
    app.command()(verb)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(cluster.modelarts)
app.command("compile")(cluster.compile_)
app.command()(cluster.submit)
app.command()(cluster.doctor)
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


def main() -> None:
    spare_full_collections()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="kfvision")
