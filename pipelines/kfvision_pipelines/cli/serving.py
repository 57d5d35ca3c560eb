"""The command that serves a model."""

import typer

commands = typer.Typer()
