"""How far a training has come: its step, the samples that it consumed, and its curves."""

import hashlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kfvision.errors import KfvisionError
from kfvision.training.folder import Point
from kfvision.training.world import World


@dataclass
class History:
    """The part of a checkpoint that is not tensors."""

    step: int = 0
    plan_sha256: str = hashlib.sha256().hexdigest()
    seconds: float = 0.0  # spent in steps and waiting for their data, over all attempts
    curves: list[Point] = field(default_factory=list)


class Journal:
    def __init__(self, history: History, world: World, batch_size: int) -> None:
        self.history = history
        self._world, self._batch_size = world, batch_size
        self._unread: list[Mapping[str, Tensor]] = []
        self._lr = 0.0
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def record_step(self, keys: bytes, losses: Mapping[str, Tensor], lr: float) -> None:
        self.history.step += 1
        self.history.plan_sha256 = hashlib.sha256(bytes.fromhex(self.history.plan_sha256) + keys).hexdigest()
        self._unread.append(losses)
        self._lr = lr

    def record_losses(self) -> None:
        """Add a point to the curves. This is the only place in which training waits for the device."""
        if not self._unread:
            return
        steps, names = len(self._unread), sorted(self._unread[0])
        mine = torch.stack([torch.stack([losses[name] for losses in self._unread]).mean() for name in names]).tolist()
        totals = [sum(shares) for shares in zip(*self._world.gather(mine), strict=True)]
        if not math.isfinite(sum(totals)):
            raise KfvisionError(
                f"The loss is not finite between steps {self.history.step - steps + 1} and {self.history.step}. "
                "These weights were not saved. Lower optimizer.lr."
            )
        seconds = time.perf_counter() - self._clock
        self.history.seconds += seconds
        point = {"loss": sum(totals), "lr": self._lr, "samples_per_second": steps * self._batch_size / seconds}
        if len(names) > 1:
            point |= {f"loss_{name}": total for name, total in zip(names, totals, strict=True)}
        self.record_metrics(point)
        self._unread.clear()
        self.restart_clock()

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        self.history.curves.append({"step": self.history.step, **metrics})

    def latest(self) -> dict[str, float]:
        """The newest value of each curve."""
        return {name: value for point in self.history.curves for name, value in point.items() if name != "step"}
