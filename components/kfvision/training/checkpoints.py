"""Saves checkpoints in the background, keeps the newest and the best, and finds the newest that is whole."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from kfvision.errors import InputError, KfvisionError
from kfvision.inference.weights import is_finite
from kfvision.recipe.schema import CheckpointSection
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
from kfvision.training.learner import Learner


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


def state_tensors(learner: Learner) -> dict[str, Tensor]:
    """They are not copies. An optimizer's state goes by its parameter's name, so that groups may change."""
    tensors = {
        f"{kind}/{name}": tensor
        for kind, model in learner.models.items()
        for name, tensor in model.state_dict().items()
    }
    for name, parameter in learner.model.named_parameters():
        slots = learner.optimizer.state.get(parameter, {})
        tensors |= {f"optimizer/{name}/{slot}": value for slot, value in slots.items() if value is not None}
    return tensors


def state_record(learner: Learner) -> dict[str, Any]:
    return {"optimizer": type(learner.optimizer).__name__, "loss_scaler": learner.scaler.state_dict()}


def load_state(learner: Learner, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Only `train.resume_from` can bring a checkpoint that does not fit."""
    optimizer = learner.optimizer
    if record["optimizer"] != type(optimizer).__name__:
        raise InputError(f"train.resume_from is a checkpoint of {record['optimizer']}. Set optimizer.name to that.")
    try:
        for kind, model in learner.models.items():
            model.load_state_dict(under(f"{kind}/", tensors) or under("raw/", tensors))
    except RuntimeError as error:
        raise InputError("train.resume_from is a checkpoint of another model. Check model.name.") from error
    if record["loss_scaler"]:
        learner.scaler.load_state_dict(record["loss_scaler"])

    parameters = dict(learner.model.named_parameters())
    in_order = (parameter for group in optimizer.param_groups for parameter in group["params"])
    numbers = {parameter: number for number, parameter in enumerate(in_order)}
    state: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, value in under("optimizer/", tensors).items():
        name, _, slot = key.rpartition("/")
        parameter = parameters[name]
        if parameter in numbers:
            # Fused optimizers walk a parameter and its state as flat memory, so their layouts must match.
            same_layout = torch.empty_like(parameter).copy_(value) if value.shape == parameter.shape else value
            state[numbers[parameter]][slot] = same_layout
    fresh = optimizer.state_dict()
    optimizer.load_state_dict(fresh | {"state": fresh["state"] | state})
