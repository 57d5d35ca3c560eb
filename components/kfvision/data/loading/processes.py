"""The loading processes: torch's DataLoader over step numbers. Each one plans, reads and packs whole steps."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from multiprocessing import active_children
from multiprocessing.util import get_temp_dir
from typing import Any, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from kfvision.data.loading.plan import MicroBatchPlan, Mixing, PlannedSample, SamplePlan, View, join_targets
from kfvision.data.prepared.samples import Sample, Split
from kfvision.data.prepared.shard_reader import PendingRead, ShardReader
from kfvision.data.prepared.stored_form import read_stored_frames
from kfvision.errors import KfvisionError
from kfvision.system.machine import exit_with_parent

_SAMPLES_AHEAD, _BYTES_AHEAD = 1024, 256 * 2**20  # for each worker: at 5,000 samples a second, 200 ms of them
_NEW_AT_ONCE = 3  # steps. The lead grows bit by bit, so that no step waits for the planning of all

T = TypeVar("T")
Carried = Tensor | NDArray[Any]  # a tensor travels in shared memory, and an array through a pipe

_SHARED_FROM_BYTES = 2**19  # for less, the pipe is quicker

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT


class StoredImage(NamedTuple):
    """A file from a shard, and the views to cut from it. Each view of a video has its own frame's file."""

    file: bytearray
    size: tuple[int, int]
    views: Sequence[View]


class StepReads:
    """The reads of one step's samples, which start at once."""

    def __init__(
        self, split: Split, reader: ShardReader, micro_batches: Sequence[MicroBatchPlan], fills_cache: bool = True
    ) -> None:
        def start(planned: PlannedSample) -> PendingRead[Any]:
            row, plan = planned
            if not split.is_video:
                return reader.start(row.position, fills_cache)
            read_part, frames = partial(reader.read_part, row.position), [view.frame for view in plan.views]
            read_frames = partial(read_stored_frames, read_part, row.sample.frames, frames)
            return reader.start_parts(row.position, read_frames, fills_cache)

        self.micro_batches, self._is_video = micro_batches, split.is_video
        self._reads = [list(map(start, one.planned)) for one in micro_batches]
        self.is_remote = any(read.is_remote for reads in self._reads for read in reads)
        every = [planned for one in micro_batches for planned in one.planned]
        self.samples = len(every)
        self.bytes = sum(row.position.length * len(plan.views) // row.sample.frames for row, plan in every)

    def wait(self) -> list[list[StoredImage]]:
        """The images of each micro-batch."""
        return list(map(self._images_of, self.micro_batches, self._reads))

    def _images_of(self, micro_batch: MicroBatchPlan, reads: list[PendingRead[Any]]) -> list[StoredImage]:
        images = []
        for (row, plan), read in zip(micro_batch.planned, reads, strict=True):
            if self._is_video:
                frames = zip(read.result(), plan.views, strict=True)
                images += [StoredImage(file, row.sample.size, (view,)) for file, view in frames]
            else:
                images.append(StoredImage(read.result(), row.sample.size, plan.views))
        return images


def read_ahead(
    split: Split, reader: ShardReader, steps: Iterable[Sequence[MicroBatchPlan]], share: float = 1
) -> Iterator[StepReads]:
    """Each step's reads start as soon as it is planned. `share` is this process's part of its worker's loading."""
    steps = iter(steps)
    # The first step has the network to itself.
    started = deque(StepReads(split, reader, first, fills_cache=False) for first in islice(steps, 1))

    def has_room() -> bool:
        samples, size = sum(one.samples for one in started), sum(one.bytes for one in started)
        return len(started) < 2 or (samples < share * _SAMPLES_AHEAD and size < share * _BYTES_AHEAD)

    while started:
        yield started.popleft()
        for _ in range(_NEW_AT_ONCE):
            micro_batches = next(steps, None) if has_room() else None
            if micro_batches is not None:
                started.append(StepReads(split, reader, micro_batches))


@dataclass
class Carrier:
    """Chooses how a tensor travels from a loading process to its worker."""

    shares_memory: bool
    was_refused: bool = False

    def carry(self, tensor: Tensor) -> Carried:
        if self.shares_memory and tensor.nbytes >= _SHARED_FROM_BYTES:
            try:
                tensor.share_memory_()
                return tensor
            except RuntimeError:  # /dev/shm is full: Docker gives it 64 MB
                self.was_refused = True
        return tensor.numpy()


class _LazyList(Sequence[T]):
    """A list that is unpacked only if it is looked into. Most steps ask for no more than its length."""

    def __init__(self, items: list[T]) -> None:
        self._length, self._content = len(items), pickle.dumps(items, pickle.HIGHEST_PROTOCOL)

    @cached_property
    def _items(self) -> list[T]:
        return pickle.loads(self._content)  # type: ignore[no-any-return]  # from our own process, never from a file

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, place: Any) -> Any:
        return self._items[place]

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)


class PackedLabels(NamedTuple):
    """A batch but for its images."""

    targets: dict[str, Carried]
    samples: _LazyList[Sample]
    plans: _LazyList[SamplePlan]
    row_numbers: list[int]

    @classmethod
    def of(cls, planned: Sequence[PlannedSample], carrier: Carrier) -> "PackedLabels":
        plans = [SamplePlan(tuple(plan.views), dict(plan.targets)) for _, plan in planned]
        targets = {name: carrier.carry(torch.from_numpy(values)) for name, values in join_targets(plans).items()}
        rows = [row for row, _ in planned]
        return cls(targets, _LazyList([row.sample for row in rows]), _LazyList(plans), [row.number for row in rows])


class PackedBatch(NamedTuple):
    images: Any  # as the loader packed them
    labels: PackedLabels
    mixing: Mixing | None = None
    partners: PackedLabels | None = None


class PackedStep(NamedTuple):
    """One step, with where its time went. The processes work side by side, so the times are divided among them."""

    micro_batches: list[PackedBatch]
    reading_s: float
    working_s: float
    is_remote: bool  # some samples were not on this node's disk
    is_cache_full: bool
    lacks_shared_memory: bool


@dataclass(frozen=True)
class StepDataset(IterableDataset[PackedStep | Exception]):
    split: Split
    plan: Callable[[int], Sequence[MicroBatchPlan]]
    steps: Sequence[int]
    repeats: bool
    pack: Callable[[Sequence[StoredImage], Carrier], Any]
    workers_on_node: int

    def __iter__(self) -> Iterator[PackedStep | Exception]:
        """An error is sent as it is. Raised, it would reach the user with a traceback in its message."""
        try:
            yield from self._packed_steps()
        except Exception as error:
            if not get_worker_info():
                raise
            if not isinstance(error, KfvisionError):
                traceback.print_exc()
            yield pickle.loads(pickle.dumps(error))  # one that cannot travel must fail here, or it would be lost

    def _packed_steps(self) -> Iterator[PackedStep]:
        process = get_worker_info()
        number, count = (process.id, process.num_workers) if process else (0, 1)
        mine = islice(cycle(self.steps) if self.repeats else self.steps, number, None, count)
        with closing(ShardReader(self.split.pool, readers=self.workers_on_node * count)) as reader:
            began = time.perf_counter()
            for reads in read_ahead(self.split, reader, map(self.plan, mine), 1 / count):
                planned_at = time.perf_counter()
                images = reads.wait()
                reading_s = time.perf_counter() - planned_at
                carrier = Carrier(shares_memory=process is not None)
                micro_batches = list(map(partial(self._pack, carrier), reads.micro_batches, images))
                yield PackedStep(
                    micro_batches,
                    reading_s=reading_s / count,
                    working_s=(time.perf_counter() - began - reading_s) / count,
                    is_remote=reads.is_remote,
                    is_cache_full=reader.cache is not None and (reader.cache.is_full or not reader.cache.is_near),
                    lacks_shared_memory=carrier.was_refused,
                )
                began = time.perf_counter()

    def _pack(self, carrier: Carrier, plan: MicroBatchPlan, stored: Sequence[StoredImage]) -> PackedBatch:
        images = self.pack(stored, carrier)
        if plan.mixing is None:
            return PackedBatch(images, PackedLabels.of(plan.planned, carrier))
        own, partners = (
            PackedLabels.of([plan.planned[place] for place in side], carrier) for side in plan.mixing.places
        )
        return PackedBatch(images, own, plan.mixing, partners)


class LoadingProcesses:
    """With a count of 0, the work is done by the thread that asks for a step."""

    def __init__(self, dataset: StepDataset, count: int) -> None:
        loader = DataLoader(
            dataset,
            batch_size=None,
            num_workers=count,
            collate_fn=lambda step: step,
            worker_init_fn=partial(_become_loader, os.getpid()),
            multiprocessing_context="fork" if count else None,  # they share the dataset's table, and import nothing
            generator=torch.Generator(),  # or it would draw on the model's
        )
        if count:
            get_temp_dir()  # now they share this process's, which it removes. Each would leave one behind
        others = set(active_children())
        gc.disable()  # the worker's garbage may hold a GPU's tensors or DALI's threads, which a fork must never free
        try:
            self._packed_steps: Iterator[PackedStep | Exception] = iter(loader)
        finally:
            gc.enable()
        self._own = set(active_children()) - others

    def take(self) -> PackedStep:
        step = next(self._packed_steps)
        if isinstance(step, Exception):
            raise step
        return step

    def close(self) -> None:
        """DataLoader alone would give each process five seconds to finish a step."""
        for process in self._own:
            process.terminate()
        self._packed_steps, self._own = iter(()), set()


def is_lost_process(error: Exception) -> bool:
    """DataLoader has no class for it."""
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


def _become_loader(worker: int, _: int) -> None:
    """Only its worker may stop it, so that a step can be finished and saved after a signal to the whole group."""

    def end_when_told() -> None:
        while signal.sigwaitinfo(_STOP_SIGNALS).si_pid != worker:
            pass
        os._exit(0)

    gc.freeze()
    gc.enable()
    sys.setswitchinterval(0.1)  # or each of the reading threads would wake every 5 ms to ask for the GIL
    os.environ.setdefault("TOKIO_WORKER_THREADS", "2")  # obstore would start one for each of the node's cores
    exit_with_parent(worker)
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    threading.Thread(target=end_when_told, daemon=True).start()
