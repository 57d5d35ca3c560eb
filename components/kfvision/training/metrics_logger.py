"""Turns steps into metrics, for the curves and for TensorBoard: losses, speed, the wait for data, and memory."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import profile

from kfvision.recipe.schema import ProfileSection, Recipe
from kfvision.storage import Store
from kfvision.storage.store import Mirror
from kfvision.system.devices import peak_memory_bytes
from kfvision.system.machine import peak_resident_bytes
from kfvision.training.distributed import World
from kfvision.training.metrics import NOTEWORTHY_WAIT_SHARE, WAIT_AT_START, CurveWriter, describe_wait
from kfvision.training.selection import History
from kfvision.training.training_folder import TrainingFolder

_TELL_AFTER_S = 60  # of waiting: a long training need not end before its user hears of it


class NonFiniteLoss(Exception):
    def __init__(self, step: int, ranks: list[int]) -> None:
        self.step, self.ranks = step, ranks


class _WorkerFigures(NamedTuple):
    losses: list[list[float]]  # this worker's share of each loss, for each step since the last point
    costs: dict[str, float]
    waits: dict[str, float]  # seconds, by their cause


class MetricsLogger:
    def __init__(self, history: History, recipe: Recipe, folder: TrainingFolder, world: World) -> None:
        self._history, self._world, self._batch_size = history, world, recipe.train.batch_size
        self._curves = CurveWriter(folder.curves, history.step) if world.is_main else None
        boards = folder.store.child("tensorboard")
        has_board = world.is_main and (recipe.log.tensorboard or recipe.log.per_rank)
        self._board = _TensorBoard(boards.child("all"), history.step) if has_board else None
        self._own_board = (
            _TensorBoard(boards.child(f"rank-{world.rank}"), history.step) if recipe.log.per_rank else None
        )
        self.latest: dict[str, float] = {}  # the newest value of each curve
        self._unread: list[Mapping[str, Tensor]] = []
        self._lr = self._waited_s = 0.0
        self._waits = defaultdict[str, float](float)  # this worker's, by their cause
        self.wait_cause = ""  # of the worker that has waited most
        self.wait_note = ""
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def record_step(self, losses: Mapping[str, Tensor], lr: float, waited_s: float, slowest_stage: str) -> None:
        self._waits[slowest_stage if self._waits else WAIT_AT_START] += waited_s
        self._unread.append(losses)
        self._lr = lr
        self._waited_s += waited_s

    def record_losses(self) -> None:
        """Add a point to the curves. This is the only place in which a step waits for the device."""
        if not self._unread:
            return
        steps, names = len(self._unread), sorted(self._unread[0])
        losses = torch.stack([torch.stack([step[name] for name in names]) for step in self._unread]).tolist()
        seconds = time.perf_counter() - self._clock
        costs = {"data_wait_share": self._waited_s / seconds, "memory_mb": peak_resident_bytes() / 2**20}
        if on_device := peak_memory_bytes(self._world.device):
            costs["device_memory_mb"] = on_device / 2**20
        workers = self._world.gather(_WorkerFigures(losses, costs, dict(self._waits)))
        for index, step in enumerate(range(self._history.step - steps + 1, self._history.step + 1)):
            ranks = [rank for rank, worker in enumerate(workers) if not math.isfinite(sum(worker.losses[index]))]
            if ranks:
                raise NonFiniteLoss(step, ranks)

        rows = [row for worker in workers for row in worker.losses]
        totals = [sum(column) / steps for column in zip(*rows, strict=True)]
        point = {"loss": sum(totals), "lr": self._lr, "samples_per_second": steps * self._batch_size / seconds}
        point |= {name: max(worker.costs[name] for worker in workers) for name in costs}
        if len(names) > 1:
            point |= {f"loss_{name}": total for name, total in zip(names, totals, strict=True)}
        self.record_metrics(point)
        if self._own_board:
            own_loss = sum(map(sum, losses)) / steps * self._world.size
            self._own_board.add(self._history.step, {"loss": own_loss, "seconds_per_step": seconds / steps, **costs})
        self._history.seconds += seconds
        self._note_waits(point["data_wait_share"] * seconds, [worker.waits for worker in workers])
        self._unread, self._waited_s = [], 0.0
        self.restart_clock()

    def _note_waits(self, waited_s: float, by_worker: Sequence[Mapping[str, float]]) -> None:
        history, worst = self._history, max(by_worker, key=lambda waits: sum(waits.values()))
        history.waited_s += waited_s
        self.wait_cause = max(worst, key=lambda cause: worst[cause])
        if not self.wait_note and history.wait_share > NOTEWORTHY_WAIT_SHARE and sum(worst.values()) > _TELL_AFTER_S:
            self.wait_note = f"So far, {describe_wait(history.wait_share, self.wait_cause)}"

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        self.latest = self.latest | dict(metrics)
        for sink in (self._curves, self._board):
            if sink:
                sink.add(self._history.step, metrics)

    def flush(self) -> None:
        if self._curves:
            self._curves.flush()
        for board in (self._board, self._own_board):
            if board:
                board.send()

    def close(self) -> None:
        for board in (self._board, self._own_board):
            if board:
                board.close()
        self.flush()


class ProfilerWindow:
    """Records a trace of a few steps, for Perfetto or chrome://tracing."""

    def __init__(self, section: ProfileSection, store: Store, rank: int) -> None:
        self._steps = range(section.start_step, section.start_step + section.steps) if section.start_step else range(0)
        self._store, self._key = store, f"rank-{rank}.json"
        self._profile: profile | None = None

    def before(self, step: int) -> None:
        if step not in self._steps:
            self.close()
        elif self._profile is None:
            self._profile = profile(record_shapes=True)
            self._profile.start()

    def close(self) -> None:
        recording, self._profile = self._profile, None
        if recording:
            recording.stop()
            with self._store.writing(self._key) as path:
                recording.export_chrome_trace(str(path))


class _TensorBoard:
    def __init__(self, store: Store, step: int) -> None:
        """What an earlier attempt wrote after `step` is hidden."""
        from torch.utils.tensorboard import SummaryWriter

        self._mirror = Mirror(store)
        self._writer = SummaryWriter(str(self._mirror.folder), purge_step=step + 1, flush_secs=10)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def send(self) -> None:
        self._mirror.send()

    def close(self) -> None:
        self._writer.close()
        self._mirror.close()
