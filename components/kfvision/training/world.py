"""The group of workers. This is the one place that reads torchrun's environment."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kfvision.errors import InputError

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=10)


class Agreement(NamedTuple):
    stop: bool
    counts: dict[str, float]  # of the whole global batch
    row_numbers: list[int]  # what the workers really loaded, in the order of the global batch


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    workers_on_node: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    host_group: dist.ProcessGroup | None = None  # for values on the host, so that they never wait for a GPU

    @classmethod
    def join(cls, use_gpus: bool) -> "World":
        rank, size, local_rank, workers_on_node = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        device = torch.device("cpu")
        if use_gpus and torch.cuda.is_available():
            if workers_on_node > (gpus := torch.cuda.device_count()):
                raise InputError(
                    f"{workers_on_node} workers need a GPU each, and this machine has {gpus}. Lower --procs."
                )
            device = torch.device("cuda", local_rank)
            torch.cuda.set_device(device)
        if size == 1:
            return cls(device=device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
        host_group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        assert isinstance(host_group, dist.ProcessGroup)
        return cls(rank, size, workers_on_node, device, host_group)

    def leave(self) -> None:
        if self.size > 1:
            dist.barrier(self.host_group)
            dist.destroy_process_group()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def agree(
        self, stop: bool, counts: Mapping[str, float], row_numbers: Sequence[int], slots: range, batch_size: int
    ) -> Agreement:
        """All that the workers tell each other before a step, in one small message."""
        if self.size == 1:
            return Agreement(stop, dict(counts), list(row_numbers))
        rows = [0] * batch_size
        rows[slots.start : slots.stop] = row_numbers
        names = sorted(counts)
        message = torch.tensor([stop, *(counts[name] for name in names), *rows], dtype=torch.float64)
        dist.all_reduce(message, group=self.host_group)
        stops, *values = message.tolist()
        return Agreement(stops > 0, dict(zip(names, values, strict=False)), [int(row) for row in values[len(names) :]])

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, src=0)
