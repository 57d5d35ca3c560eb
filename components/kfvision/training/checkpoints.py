"""Saves checkpoints in the background, keeps the newest and the best, and finds the newest that is whole."""

import time
from collections.abc import Callable, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from kfvision.errors import KfvisionError
from kfvision.recipe.trainer_keys import CheckpointSection
from kfvision.release.tensors import is_finite
from kfvision.storage import Store
from kfvision.training.checkpoint_files import (
    DamagedCheckpoint,
    delete_checkpoints,
    key_of,
    read_checkpoint,
    saved_steps,
    under,
    write_checkpoint,
)


class Checkpoints:
    def __init__(
        self,
        store: Store,
        section: CheckpointSection,
        before_write: Callable[[], None] = lambda: None,
        infinite_constants: Set[str] = frozenset(),
    ) -> None:
        self._store, self._section, self._before_write = store, section, before_write
        self._infinite_constants, self._has_diverged = infinite_constants, False
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._copies: dict[str, Tensor] = {}  # kept between saves: new memory takes longer to fault in than to fill
        self._saved_at = time.monotonic()
        self.damaged_steps: list[int] = []

    def read_newest(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        for step in reversed(saved_steps(self._store)):
            try:
                return read_checkpoint(self._store, key_of(step))
            except DamagedCheckpoint:
                self.damaged_steps.append(step)
        return None

    def is_writing(self) -> bool:
        """This also raises what a save in the background has met."""
        if self._writing and self._writing.done():
            self.wait()
        return self._writing is not None

    def is_overdue(self) -> bool:
        minutes = self._section.every_minutes
        return not self.is_writing() and minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def save(self, step: int, tensors: Mapping[str, Tensor], record: Mapping[str, Any], best_steps: Set[int]) -> None:
        """Returns once the tensors are copied. Only a save that is still being written holds it up longer."""
        self.wait()
        device = next(iter(tensors.values())).device
        for name, tensor in tensors.items():
            if name not in self._copies:
                self._copies[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            self._copies[name].copy_(tensor, non_blocking=tensor.is_cuda)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        self._saved_at = time.monotonic()
        self._writing = self._thread.submit(self._write, step, record, best_steps)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, step: int, record: Mapping[str, Any], best_steps: Set[int]) -> None:
        if not is_finite(under("raw/", self._copies), but_for=self._infinite_constants):
            if self._has_diverged:
                raise KfvisionError(
                    f"The weights of step {step} are not finite, and are not saved. Lower optimizer.lr."
                )
            self._has_diverged = True  # the next loss should say so, and name its samples
            return
        self._before_write()
        write_checkpoint(self._store, key_of(step), self._copies, record)
        whole = [saved for saved in saved_steps(self._store) if saved < step and saved not in self.damaged_steps]
        self.damaged_steps = [damaged for damaged in self.damaged_steps if damaged != step]
        delete_checkpoints(self._store, but_for={*[*whole, step][-self._section.keep :], *best_steps})
