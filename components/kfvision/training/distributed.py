"""This worker's place among the ranks, and every collective besides DDP's exchange of gradients."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kfvision.system.devices import backend_of, make_current
from kfvision.training.activity import Activity

T = TypeVar("T")

_TIMEOUT_MARGIN_S = 600  # the launcher's own limit comes first, since it can name the worker at fault


class Agreement(NamedTuple):
    """What all workers must know before a step."""

    stop: bool
    save: bool
    counts: dict[str, float]  # of the whole global batch
    row_numbers: list[int]  # what the workers really loaded, in the order of the global batch


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    workers_on_node: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    host_group: dist.ProcessGroup | None = None  # for values on the host, so that they never wait for a GPU
    activity: Activity = field(default_factory=Activity)

    def join(self, timeout_s: float) -> "World":
        """Meet the other ranks, and give this world with its process groups."""
        make_current(self.device)
        if self.size == 1:
            return self
        timeout = timedelta(seconds=timeout_s + _TIMEOUT_MARGIN_S)
        dist.init_process_group(backend_of(self.device), timeout=timeout)
        host_group = dist.new_group(backend="gloo", timeout=timeout)
        assert isinstance(host_group, dist.ProcessGroup)
        return replace(self, host_group=host_group)

    def leave(self) -> None:
        """No worker exits before all are done, since torchrun then ends the others."""
        if self.size > 1:
            with self.activity.waiting():
                dist.barrier(self.host_group)
            dist.destroy_process_group()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def agree(self, mine: Agreement, slots: range, batch_size: int) -> Agreement:
        """One small all-reduce joins each worker's part."""
        if self.size == 1:
            return mine
        rows = [0] * batch_size
        rows[slots.start : slots.stop] = mine.row_numbers
        names = sorted(mine.counts)
        message = [mine.stop, mine.save, *(mine.counts[name] for name in names), *rows]
        stops, saves, *values = self.total(torch.tensor(message, dtype=torch.float64)).tolist()
        counts = dict(zip(names, values, strict=False))
        return Agreement(stops > 0, saves > 0, counts, [int(row) for row in values[len(names) :]])

    def total(self, on_host: Tensor) -> Tensor:
        total = on_host.clone(memory_format=torch.contiguous_format)
        with self.activity.waiting():
            dist.all_reduce(total, group=self.host_group)
        return total

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self.activity.waiting():
                dist.all_gather_object(values, value, self.host_group)
        return values

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        if self.size == 1:
            return
        with self.activity.waiting():
            for tensor in tensors:
                dist.all_reduce(tensor)

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.size == 1:
            return
        with self.activity.waiting():
            for tensor in tensors:
                dist.broadcast(tensor, src=0)
