"""Progress bars for a terminal."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from kfvision import progress


class Bars:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar: Progress | None = None

    def __call__(self, event: progress.Progress) -> None:
        if self._bar is None:
            columns = (TextColumn("{task.description}"), BarColumn(24), MofNCompleteColumn())
            texts = (TextColumn(f"{{task.fields[{name}]}}", markup=False) for name in ("left", "detail"))
            self._bar = Progress(*columns, *texts, console=self._console, redirect_stdout=False, refresh_per_second=4)
            self._bar.add_task(event.title, total=event.total, detail="", left="")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=event.done, detail=event.detail, left=event.time_left())
        if event.finished:
            self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
