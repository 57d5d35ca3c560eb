"""What every component does around its one call."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING
from urllib.parse import quote

from kfvision import progress
from kfvision.errors import InputError, KfvisionError, Stopped, printable
from kfvision.recipe.layers import split_overrides
from kfvision_pipelines import events
from kfvision_pipelines.signals import stop_as_exception

if TYPE_CHECKING:
    from kfvision.steps import StepResult
    from kfvision.tasks.protocol import Task

# kfp.local replaces each of these wherever it stands in a parameter's value.
_REWRITTEN_BY_KFP = re.compile(r"python3|kfp-workspace|\{\{")


@contextmanager
def step() -> Iterator[None]:
    """Report progress, and end an explained failure with its message alone."""
    try:
        with stop_as_exception(), ExitStack() as stack:
            if events.are_enabled():
                events.send("started", pid=os.getpid())
                stack.callback(events.send, "ended")
                stack.enter_context(
                    progress.listening(lambda event: events.send(type(event).__name__, **asdict(event)))
                )
            yield
    except (KfvisionError, Stopped) as error:
        if events.are_enabled():
            events.send("failed", message=str(error), exit_status=error.exit_status)
        else:
            sys.stderr.write(f"error: {printable(str(error))}\n")
        raise SystemExit(error.exit_status) from None


def task_of(recipe: str, overrides: str = "", name: str = "") -> "Task":
    from kfvision.tasks import load_task

    return load_task(recipe, split_overrides(overrides), name)


def workspace_of(parameter: str) -> str:
    workspace = parameter or os.environ.get("KFVISION_WORKSPACE")
    if not workspace:
        raise InputError("workspace is empty, and KFVISION_WORKSPACE is not set. Give a folder that all steps share.")
    return workspace


def hand_on(result: "StepResult") -> str:
    """Report the step's summary, and give its output."""
    if events.are_enabled():
        events.send("summary", parts=result.summary)
    else:
        sys.stderr.write(json.dumps(result.summary) + "\n")
    return as_parameter(result.uri)


def as_parameter(uri: str) -> str:
    """A path that KFP would rewrite, or that is not UTF-8, travels as an escaped file:// URI."""
    if not uri.startswith("/") or not (_REWRITTEN_BY_KFP.search(uri) or printable(uri) != uri):
        return uri
    return "file://" + _REWRITTEN_BY_KFP.sub(lambda m: f"%{ord(m[0][0]):02X}{m[0][1:]}", quote(os.fsencode(uri)))
