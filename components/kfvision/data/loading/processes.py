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
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle, islice
from multiprocessing import active_children
from multiprocessing.util import get_temp_dir
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from kfvision.data.loading.plan import MicroBatchPlan, Mixing, PlannedSample, SamplePlan, View
from kfvision.data.prepared.samples import Sample, Split
from kfvision.data.prepared.shard_reader import Reading, ShardReader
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
    file: bytearray
    size: tuple[int, int]
    is_raw: bool
    views: Sequence[View]


class Read(NamedTuple):
    """One step's."""

    pieces: Sequence[MicroBatchPlan]
    pictures: list[list[StoredImage]]  # of each piece: one for each image, or for each view of a video
    waited_s: float
    from_afar: bool  # some were not on this node's disk


@dataclass
class Carrier:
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


class Sealed(Sequence[T]):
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


class Labels(NamedTuple):
    """A batch but for its images."""

    targets: dict[str, Carried]
    samples: Sealed[Sample]
    plans: Sealed[SamplePlan]
    row_numbers: list[int]

    @classmethod
    def of(cls, planned: Sequence[PlannedSample], carrier: Carrier) -> "Labels":
        plans = [SamplePlan(tuple(plan.views), dict(plan.targets)) for _, plan in planned]
        joined = {name: np.concatenate([plan.targets[name] for plan in plans]) for name in plans[0].targets}
        targets = {name: carrier.carry(torch.from_numpy(values)) for name, values in joined.items()}
        rows = [row for row, _ in planned]
        return cls(targets, Sealed([row.sample for row in rows]), Sealed(plans), [row.number for row in rows])


class Packed(NamedTuple):
    """One piece."""

    images: Any  # as the loader packed them
    labels: Labels
    mixing: Mixing | None = None
    partners: Labels | None = None


class PackedStep(NamedTuple):
    """One step, with where its time went. The processes work side by side, so the times are divided among them."""

    pieces: list[Packed]
    reading_s: float
    working_s: float
    from_afar: bool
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
            yield from self._parcels()
        except Exception as error:
            if not get_worker_info():
                raise
            if not isinstance(error, KfvisionError):
                traceback.print_exc()
            yield pickle.loads(pickle.dumps(error))  # one that cannot travel must fail here, or it would be lost

    def _parcels(self) -> Iterator[PackedStep]:
        process = get_worker_info()
        number, count = (process.id, process.num_workers) if process else (0, 1)
        mine = islice(cycle(self.steps) if self.repeats else self.steps, number, None, count)
        reader = ShardReader(self.split.pool, readers=self.workers_on_node * count)
        with closing(read_ahead(self.split, reader, map(self.plan, mine), 1 / count)) as reads:
            began = time.perf_counter()
            for read in reads:
                carrier = Carrier(shares_memory=process is not None)
                pieces = list(map(partial(self._pack, carrier), read.pieces, read.pictures))
                yield PackedStep(
                    pieces,
                    reading_s=read.waited_s / count,
                    working_s=(time.perf_counter() - began - read.waited_s) / count,
                    from_afar=read.from_afar,
                    is_cache_full=reader.cache is not None and (reader.cache.is_full or not reader.cache.is_near),
                    lacks_shared_memory=carrier.was_refused,
                )
                began = time.perf_counter()

    def _pack(self, carrier: Carrier, piece: MicroBatchPlan, pictures: Sequence[StoredImage]) -> Packed:
        images = self.pack(pictures, carrier)
        if piece.mixing is None:
            return Packed(images, Labels.of(piece.planned, carrier))
        own, partners = (Labels.of([piece.planned[place] for place in side], carrier) for side in piece.mixing.places)
        return Packed(images, own, piece.mixing, partners)


class LoadingProcesses:
    """With a count of 0, the work is done by the thread that asks for a step."""

    def __init__(self, work: StepDataset, count: int) -> None:
        loader = DataLoader(
            work,
            batch_size=None,
            num_workers=count,
            collate_fn=lambda parcel: parcel,
            worker_init_fn=partial(_become_loader, os.getpid()),
            multiprocessing_context="fork" if count else None,  # they share the dataset's table, and import nothing
            generator=torch.Generator(),  # or it would draw on the model's
        )
        if count:
            get_temp_dir()  # now they share this process's, which it removes. Each would leave one behind
        others = set(active_children())
        gc.disable()  # the worker's garbage may hold a GPU's tensors or DALI's threads, which a fork must never free
        try:
            self._parcels: Iterator[PackedStep | Exception] = iter(loader)
        finally:
            gc.enable()
        self._own = set(active_children()) - others

    def take(self) -> PackedStep:
        if isinstance(parcel := next(self._parcels), Exception):
            raise parcel
        return parcel

    def close(self) -> None:
        """DataLoader alone would give each process five seconds to finish a step."""
        for process in self._own:
            process.terminate()
        self._parcels, self._own = iter(()), set()


def read_ahead(
    split: Split, reader: ShardReader, steps: Iterable[Sequence[MicroBatchPlan]], share: float = 1
) -> Generator[Read, None, None]:
    """Each step's reads start as soon as it is planned. `share` is this process's part of its worker's loading."""
    steps, started = iter(steps), deque[_Started]()

    def has_room() -> bool:
        samples, size = sum(one.samples for one in started), sum(one.size for one in started)
        return len(started) < 2 or (samples < share * _SAMPLES_AHEAD and size < share * _BYTES_AHEAD)

    try:
        reader.let_cache_fill(False)  # the first step has the network to itself
        started.extend(_start(split, reader, pieces) for pieces in islice(steps, 1))
        while started:
            yield _finish(split, started[0])
            started.popleft()
            reader.let_cache_fill(True)
            for _ in range(_NEW_AT_ONCE):
                started.extend(_start(split, reader, pieces) for pieces in islice(steps, has_room()))
    finally:
        for reading in (reading for one in started for piece in one.readings for reading in piece):
            if reading.request:
                reading.request.cancel()


def is_lost_process(error: Exception) -> bool:
    """DataLoader has no class for it."""
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


class _Started(NamedTuple):
    pieces: Sequence[MicroBatchPlan]
    readings: list[list[Reading[Any]]]
    samples: int
    size: int


def _start(split: Split, reader: ShardReader, pieces: Sequence[MicroBatchPlan]) -> _Started:
    def start(planned: PlannedSample) -> Reading[Any]:
        row, plan = planned
        if not split.is_video:
            return reader.start(row.position)
        read_part, frames = partial(reader.read_part, row.position), [view.frame for view in plan.views]
        return reader.start_parts(row.position, partial(read_stored_frames, read_part, row.sample.frames, frames))

    every = [one for piece in pieces for one in piece.planned]
    size = sum(row.position.length * len(plan.views) // row.sample.frames for row, plan in every)
    return _Started(pieces, [list(map(start, piece.planned)) for piece in pieces], len(every), size)


def _finish(split: Split, started: _Started) -> Read:
    began, pictures = time.perf_counter(), list[list[StoredImage]]()
    for piece, readings in zip(started.pieces, started.readings, strict=True):
        pictures.append(own := [])
        for (row, plan), reading in zip(piece.planned, readings, strict=True):
            if split.is_video:
                frames = zip(reading.result(), plan.views, strict=True)
                own += [StoredImage(file, row.sample.size, split.is_raw, (view,)) for file, view in frames]
            else:
                own.append(StoredImage(reading.result(), row.sample.size, split.is_raw, plan.views))
    from_afar = any(reading.request for piece in started.readings for reading in piece)
    return Read(started.pieces, pictures, time.perf_counter() - began, from_afar)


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
