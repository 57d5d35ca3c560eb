"""Turns plans into batches on the device, with either loader."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from kfvision.datasets.samples import Split
from kfvision.devices import make_current
from kfvision.loading.batch import Batch, assemble, to_device
from kfvision.loading.plan import Planned
from kfvision.recipe.schema import Interpolation

LoaderName = Literal["dali", "torch"]
T = TypeVar("T")
R = TypeVar("R")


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
        self.device = device
        self._loader: Loader
        if loader == "dali":
            from kfvision.loading.dali_loader import DaliLoader

            self._loader = DaliLoader(split, interpolation, threads, device)
        else:
            from kfvision.loading.torch_loader import TorchLoader

            self._loader = TorchLoader(split, interpolation, threads, pins=device.type == "cuda")

    def images(self, planned: Sequence[Planned]) -> Tensor:
        return to_device(self._loader.load(planned), self.device)

    def batch(self, images: Tensor, planned: Sequence[Planned]) -> Batch:
        return assemble(images, [row.sample for row, _ in planned], [plan for _, plan in planned], self.device)

    def load(self, planned: Sequence[Planned]) -> Loaded:
        return Loaded(self.batch(self.images(planned), planned), [row.number for row, _ in planned])

    def batches(self, plans: Iterable[Sequence[Planned]], ahead: int) -> Generator[Loaded, None, None]:
        return self.map_ahead(self.load, plans, ahead)

    def map_ahead(self, load: Callable[[T], R], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
        """One result for each item, in order. With `ahead`, a thread keeps that many ready."""
        if not ahead:
            yield from map(load, items)
            return
        step_threads = torch.get_num_threads()
        with ThreadPoolExecutor(1, initializer=self._become_loading_thread) as thread:
            thread.submit(int).result()
            torch.set_num_threads(step_threads)  # the thread's number also became the default for later ones
            pending: deque[Future[R]] = deque()
            for item in items:
                pending.append(thread.submit(load, item))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _become_loading_thread(self) -> None:
        make_current(self.device)
        if self.device.type == "cpu":
            torch.get_num_threads()  # a thread takes the default at its first use of torch, so that comes first
            torch.set_num_threads(1)  # for this thread: a second team of them would fight the step's
