"""What every command does around its work."""

import json
import sys
from collections.abc import Callable
from typing import Any

import typer

from kfvision.errors import KfvisionError, Stopped, printable

_NOT_PROMOTED = 3


def execute(
    command: Callable[[], tuple[dict[str, Any], str]], as_json: bool, requires_promotion: bool = False
) -> dict[str, Any]:
    """Run a command that gives its result twice: as JSON values, and as text for a person."""
    from kfvision_pipelines.cli.display import showing_progress
    from kfvision_pipelines.signals import stop_as_exception

    try:
        with stop_as_exception(), showing_progress():
            result, text = command()
    except (KfvisionError, Stopped) as error:
        prefix = "" if isinstance(error, Stopped) else "error: "
        print(printable(f"{prefix}{error}"), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    print(json.dumps(result, indent=2) if as_json else printable(text), flush=True)
    if requires_promotion and not result["gate"]["promoted"]:
        raise typer.Exit(_NOT_PROMOTED)
    return result
