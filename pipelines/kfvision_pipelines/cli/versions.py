"""The commands that list and compare versions."""

import typer

commands = typer.Typer()
