"""Averages the gradients of one machine's CPU workers through shared memory.

gloo would copy them through sockets, on the cores that also compute. It still says when each worker may read.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel

from kfvision.training.distributed import World


def share_gradients(replica: DistributedDataParallel, world: World) -> None:
    """Where the workers cannot share memory, the exchange stays DDP's own."""
    trained = [parameter for parameter in replica.parameters() if parameter.requires_grad]
    if world.device.type != "cpu" or world.workers_on_node < world.size or not hasattr(os, "memfd_create"):
        return
    if any(parameter.dtype != torch.float32 for parameter in trained):
        return
    if any(getattr(layer, "sparse", False) for layer in replica.modules()):  # embeddings with sparse gradients
        return
    if boards := _open_boards(world, sum(parameter.numel() for parameter in trained)):
        replica.register_comm_hook(_Exchange(world, boards), _Exchange.take)


def _open_boards(world: World, length: int) -> list[Tensor]:
    """One for each worker. Unlike a file in /dev/shm, it has no limit of 64 MB in a container, and outlives no kill."""
    path, boards = "", []
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.memfd_create("kfvision-gradients"))
            os.ftruncate(descriptor, 4 * length)
            path = f"{Path('/proc/self').resolve()}/fd/{descriptor}"
        if all(paths := world.gather(path)):
            with suppress(RuntimeError):  # a sandbox may hide one process's files from another
                boards = [torch.from_file(one, shared=True, size=length, dtype=torch.float32) for one in paths]
        return boards if all(world.gather(bool(boards))) else []


class _Exchange:
    """Each worker averages one part of each bucket, and writes only to its own board."""

    def __init__(self, world: World, boards: list[Tensor]) -> None:
        self._world, self._boards = world, boards
        self._buckets: list[Tensor] = []

    def take(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        """DDP reads no result before the last bucket, so the workers need not wait for each other until then."""
        self._buckets.append(bucket.buffer())
        if bucket.is_last():
            self._average()
            self._buckets.clear()
        result: torch.futures.Future[Tensor] = torch.futures.Future()
        result.set_result(bucket.buffer())
        return result

    def _average(self) -> None:
        rank, size = self._world.rank, self._world.size
        parts = [part for bucket in self._buckets for part in bucket.tensor_split(size)]
        lengths = [len(part) for part in parts]
        places = zip(*(board[: sum(lengths)].split(lengths) for board in self._boards), strict=True)
        shares = [(number % size, *pair) for number, pair in enumerate(zip(parts, places, strict=True))]
        for owner, part, on_boards in shares:
            if owner != rank:
                on_boards[rank].copy_(part)
        self._world.meet()
        for owner, part, on_boards in shares:
            if owner == rank:
                for other in on_boards[:rank] + on_boards[rank + 1 :]:
                    part.add_(other)
                on_boards[rank].copy_(part.div_(size))
        self._world.meet()
        for owner, part, on_boards in shares:
            if owner != rank:
                part.copy_(on_boards[owner])
        self._world.meet()  # DDP may regroup its buckets, and the next writing then falls where others still read
