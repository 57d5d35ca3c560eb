"""What every command shows: its progress and errors on standard error, and its result on standard output."""

import json
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import typer

from kfvision import progress
from kfvision.errors import KfvisionError, Stopped, printable, stop_on_signals, without_secrets


@contextmanager
def working() -> Iterator[None]:
    """Around a command's work. It shows the progress, and ends a failure with its message and its exit status."""
    try:
        # What a library or the user's own code prints must not get into the JSON.
        with stop_on_signals(), redirect_stdout(sys.stderr), ExitStack() as stack:
            if not sys.warnoptions:  # the libraries' warnings are not for our users, unless PYTHONWARNINGS asks
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            if sys.stderr.isatty():
                stack.enter_context(_progress_bars())
            yield
    except (KfvisionError, Stopped) as error:
        print(printable(str(error) if isinstance(error, Stopped) else f"error: {error}"), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    except Exception:
        print(without_secrets(traceback.format_exc()), end="", file=sys.stderr)
        raise typer.Exit(KfvisionError.exit_status) from None


def show(result: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(result, indent=2) if as_json else printable(text), flush=True)


@contextmanager
def _progress_bars() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(file=sys.stderr, soft_wrap=True)
    if console.is_dumb_terminal:
        yield
        return
    columns = TextColumn("{task.description}"), BarColumn(24), MofNCompleteColumn()
    texts = [TextColumn(f"{{task.fields[{name}]}}", markup=False) for name in ("left", "detail")]
    bars: dict[str, Progress] = {}

    def draw(event: progress.Progress) -> None:
        if event.title not in bars:
            bars[event.title] = Progress(*columns, *texts, console=console, refresh_per_second=4)
            bars[event.title].add_task(event.title, total=event.total, detail="", left="")
            bars[event.title].start()
        bar = bars[event.title]
        bar.update(bar.task_ids[0], completed=event.done, detail=event.detail, left=event.time_left())
        if event.finished:
            bars.pop(event.title).stop()

    try:
        with progress.listening(draw):
            yield
    finally:
        for bar in bars.values():
            bar.stop()
