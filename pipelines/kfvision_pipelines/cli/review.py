"""The command that finds wrong labels."""

import typer

commands = typer.Typer()
