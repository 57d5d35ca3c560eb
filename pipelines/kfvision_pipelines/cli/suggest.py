"""The command that chooses what to label."""

import typer

commands = typer.Typer()
