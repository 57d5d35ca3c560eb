"""Turns plans into batches on the device, with either loader.

Processes plan, read and pack steps. One thread in the worker takes them to the device, on a stream of its own.
"""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from kfvision.data.loading.batch import Batch, Mix, mix_images, to_device
from kfvision.data.loading.plan import MicroBatchPlan
from kfvision.data.loading.processes import (
    Carrier,
    LoadingProcesses,
    PackedBatch,
    PackedLabels,
    PackedStep,
    StepDataset,
    StoredImage,
)
from kfvision.data.prepared.samples import Split
from kfvision.recipe.schema import Interpolation
from kfvision.system.devices import make_current
from kfvision.system.machine import usable_cores

LoaderName = Literal["dali", "torch"]

_STEPS_READY, _LEAVING_S = 2, 3
_MOST_PROCESSES = {"dali": 4, "torch": 16}  # DALI's only plan and read


class DaliFailed(RuntimeError):
    """At its first batch, so it may not work on this device at all."""


class Loader(Protocol):
    depth: int  # how many batches it works on at once

    def pack(self, images: Sequence[StoredImage], carrier: Carrier) -> Any:
        """In a loading process."""

    def start(self, packed: Any) -> Callable[[], Tensor]:
        """In the worker. The results, called for in order, are as `Batch.images` describes them."""


class StepInput(NamedTuple):
    micro_batches: list[Batch]
    row_numbers: list[int]
    slowest_stage: str


@dataclass(frozen=True)
class Loading:
    """How one worker loads."""

    loader: LoaderName
    interpolation: Interpolation
    device: torch.device
    processes: int
    cores: int = 1
    workers_on_node: int = 1

    @classmethod
    def for_worker(
        cls, loader: LoaderName, interpolation: Interpolation, device: torch.device, workers_on_node: int
    ) -> "Loading":
        cores = max(1, usable_cores() // workers_on_node)
        # A step on a CPU needs nearly all of its cores, and one on a GPU needs one. DALI's threads need some too.
        wanted_beside_gpu = cores / 2 if loader == "dali" else cores - 1
        wanted = cores / 8 if device.type == "cpu" else wanted_beside_gpu
        processes = max(1, min(math.ceil(wanted), _MOST_PROCESSES[loader]))
        can_fork = sys.platform == "linux"  # on macOS it is unsafe
        return cls(loader, interpolation, device, processes if can_fork else 0, cores, workers_on_node)


class Feed:
    """Its processes start at once, and last until it is closed. Make it in the main thread, with which they end.

    Going through it gives the steps in order. One that `repeats` gives them all again each time.
    """

    def __init__(
        self,
        split: Split,
        plan: Callable[[int], Sequence[MicroBatchPlan]],
        steps: Sequence[int],
        loading: Loading,
        repeats: bool = False,
    ) -> None:
        self._count, self._device, self._loader = len(steps), loading.device, _loader_for(split, loading)
        self._is_dali = loading.loader == "dali"
        dataset = StepDataset(split, plan, steps, repeats, self._loader.pack, loading.workers_on_node)
        self._processes = LoadingProcesses(dataset, min(loading.processes, len(steps)))
        on_gpu = self._device.type == "cuda"
        self._step_stream = torch.cuda.current_stream(self._device) if on_gpu else None
        self._stream = torch.cuda.Stream(self._device, priority=-1) if on_gpu else None

    def __iter__(self) -> Generator[StepInput, None, None]:
        ready, room, has_left = SimpleQueue[StepInput | Exception | None](), Semaphore(_STEPS_READY), Event()

        def load() -> None:
            try:
                self._become_loading_thread()
                ready.put(None)
                inputs = self._inputs()
                for _ in range(self._count):
                    room.acquire()
                    if has_left.is_set():
                        return
                    ready.put(next(inputs))
            except Exception as error:
                ready.put(error)

        def take() -> Any:
            item = ready.get()
            if isinstance(item, Exception):
                raise item
            return item

        step_threads = torch.get_num_threads()
        thread = Thread(target=load, name="feed", daemon=True)
        thread.start()
        try:
            take()
            torch.set_num_threads(step_threads)  # the thread's number also became the default for later ones
            for _ in range(self._count):
                step = take()
                room.release()
                yield step
        finally:
            has_left.set()
            room.release()
            thread.join(_LEAVING_S)  # it would wait for ever for the rest of what a killed process was sending

    def close(self) -> None:
        self._processes.close()

    def _become_loading_thread(self) -> None:
        make_current(self._device)
        if self._stream:
            torch.cuda.set_stream(self._stream)  # on the step's, each copy would wait for all that is queued there
        torch.get_num_threads()  # a thread takes the default at its first use of torch, so that comes first
        torch.set_num_threads(1)  # for this thread: a second team of them would fight the step's

    def _inputs(self) -> Iterator[StepInput]:
        started = deque[tuple[PackedStep, list[Callable[[], Tensor]], float]]()
        for left in reversed(range(self._count)):
            step, began = self._processes.take(), time.perf_counter()
            images = [self._loader.start(packed.images) for packed in step.micro_batches]
            started.append((step, images, time.perf_counter() - began))
            while len(started) >= (self._loader.depth if left else 1):
                yield self._finish(*started.popleft())

    def _finish(self, step: PackedStep, images: Sequence[Callable[[], Tensor]], spent_s: float) -> StepInput:
        began = time.perf_counter()
        batches = [self._micro_batch(packed, take()) for packed, take in zip(step.micro_batches, images, strict=True)]
        if self._stream:
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        rows = [number for packed in step.micro_batches for number in packed.labels.row_numbers]
        return StepInput(batches, rows, _slowest_stage(step, spent_s + time.perf_counter() - began, self._is_dali))

    def _micro_batch(self, packed: PackedBatch, images: Tensor) -> Batch:
        if packed.mixing is None or packed.partners is None:
            return self._batch(images, packed.labels)
        numbers = to_device(torch.tensor(packed.mixing.view_numbers), self._device)  # a list would wait for the device
        mixed, own_share = mix_images(images[numbers[0]], images[numbers[1]], packed.mixing.plan)
        return replace(self._batch(mixed, packed.labels), mix=Mix(self._batch(mixed, packed.partners), own_share))

    def _batch(self, images: Tensor, labels: PackedLabels) -> Batch:
        targets = {name: to_device(torch.as_tensor(values), self._device) for name, values in labels.targets.items()}
        if self._step_stream:
            for tensor in (images, *targets.values()):
                tensor.record_stream(self._step_stream)  # or its memory could be used again while the step reads it
        return Batch(images, targets, labels.samples, labels.plans)


def _loader_for(split: Split, loading: Loading) -> Loader:
    if loading.loader == "dali":
        from kfvision.data.loading.dali_loader import DaliLoader

        return DaliLoader(split.is_raw, loading.interpolation, loading.device, loading.cores)
    from kfvision.data.loading.torch_loader import TorchLoader

    return TorchLoader(split.is_raw, loading.interpolation, loading.device)


def _slowest_stage(step: PackedStep, in_worker_s: float, is_dali: bool) -> str:
    """It takes the blame for the step's wait. The text is the end of a sentence, with a remedy."""
    if step.reading_s > max(step.working_s, in_worker_s):
        if not step.is_remote:
            return "reading from this node's disk. Use a faster one, or lower data.stored_size."
        if step.is_cache_full:
            return (
                "reading from the workspace, since the cache has no room for all shards. Give it more local "
                "disk (KFVISION_CACHE and KFVISION_CACHE_GB; on a cluster, worker.cacheGb), or lower data.stored_size."
            )
        return "reading from the workspace, before the cache had filled."
    if step.lacks_shared_memory:
        return "sending batches through a pipe, since /dev/shm is full. Give it more room, as with --shm-size."
    if step.working_s > in_worker_s:
        work = "planning the samples" if is_dali else "planning and decoding the samples"
        return f"{work}. Give each worker more CPUs, or lower data.stored_size."
    if is_dali:
        return "decoding with DALI. Give each worker more CPUs, lower data.stored_size, or try data.loader=torch."
    return "copying and mixing batches on the device."
