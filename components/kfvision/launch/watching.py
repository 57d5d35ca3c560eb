"""Shows a training's progress from its status file, wherever its workers run."""

from contextlib import ExitStack

from kfvision import progress
from kfvision.training.folder import TrainingFolder


class StatusWatcher(ExitStack):
    def __init__(self, folder: TrainingFolder, main_metric: str) -> None:
        super().__init__()
        self._folder, self._main_metric = folder, main_metric
        self._bar: progress.Bar | None = None
        self._shown: set[str] = set()

    def poll(self) -> None:
        status = self._folder.read_status()
        if status is None or "resumed_from_step" not in status:
            return
        for note in status["notes"]:
            if note not in self._shown:
                self._shown.add(note)
                progress.note(note)
        if self._bar is None:
            self._bar = self.enter_context(progress.Bar("Training", status["steps"], "steps", done=status["step"]))
        figures = {
            "samples_per_second": "{:.0f} samples/s",
            "loss": "loss {:.3f}",
            f"val_{self._main_metric}": f"val {self._main_metric} {{:.3f}}",
        }
        remark = ", ".join(text.format(status[name]) for name, text in figures.items() if name in status)
        self._bar.move_to(status["step"], remark)
