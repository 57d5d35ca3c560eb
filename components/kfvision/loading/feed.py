"""Turns plans into batches on the device, with either loader."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from kfvision.datasets.manifest import Split
from kfvision.loading.batch import Batch, assemble
from kfvision.loading.plan import Planned
from kfvision.recipe.schema import Interpolation

LoaderName = Literal["dali", "torch"]


class Loader(Protocol):
    def load(self, planned: Sequence[Planned]) -> Tensor:
        """Every view of every sample, in order, as `Batch.images` describes them."""


class Loaded(NamedTuple):
    batch: Batch
    row_numbers: list[int]


class Feed:
    def __init__(
        self, split: Split, loader: LoaderName, interpolation: Interpolation, device: torch.device, threads: int
    ) -> None:
        self._device = device
        self._loader: Loader
        if loader == "dali":
            from kfvision.loading.dali_loader import DaliLoader

            self._loader = DaliLoader(split, interpolation, threads, device)
        else:
            from kfvision.loading.torch_loader import TorchLoader

            self._loader = TorchLoader(split, interpolation, threads)

    def load(self, planned: Sequence[Planned]) -> Loaded:
        samples, plans = [row.sample for row, _ in planned], [plan for _, plan in planned]
        batch = assemble(self._loader.load(planned), samples, plans, self._device)
        return Loaded(batch, [row.number for row, _ in planned])

    def batches(self, plans: Iterable[Sequence[Planned]], ahead: int) -> Generator[Loaded, None, None]:
        """One batch for each plan, in order. With `ahead`, a thread keeps that many ready."""
        if not ahead:
            yield from map(self.load, plans)
            return
        with ThreadPoolExecutor(1, initializer=self._enter_device) as thread:
            pending: deque[Future[Loaded]] = deque()
            for planned in plans:
                pending.append(thread.submit(self.load, planned))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _enter_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # the current device is per thread
