"""The stored image files that plans cut from, read several steps ahead."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from kfvision.data.loading.plan import Piece, Planned, View
from kfvision.data.prepared.samples import Split
from kfvision.data.prepared.shard_reader import Reading, ShardReader
from kfvision.data.prepared.stored_form import read_stored_frames

_SAMPLES_AHEAD, _BYTES_AHEAD = 1024, 256 * 2**20  # for each worker: at 5,000 samples a second, 200 ms of them
_NEW_AT_ONCE = 3  # steps. The lead grows bit by bit, so that no step waits for the planning of all


class Picture(NamedTuple):
    file: bytearray
    size: tuple[int, int]
    is_raw: bool
    views: Sequence[View]


class Read(NamedTuple):
    """One step's."""

    pieces: Sequence[Piece]
    pictures: list[list[Picture]]  # of each piece: one for each image, or for each view of a video
    waited_s: float
    from_afar: bool  # some were not on this node's disk


class _Started(NamedTuple):
    pieces: Sequence[Piece]
    readings: list[list[Reading[Any]]]
    samples: int
    size: int


def read_ahead(
    split: Split, reader: ShardReader, steps: Iterable[Sequence[Piece]], share: float = 1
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


def _start(split: Split, reader: ShardReader, pieces: Sequence[Piece]) -> _Started:
    def start(planned: Planned) -> Reading[Any]:
        row, plan = planned
        if not split.is_video:
            return reader.start(row.position)
        read_part, frames = partial(reader.read_part, row.position), [view.frame for view in plan.views]
        return reader.start_parts(row.position, partial(read_stored_frames, read_part, row.sample.frames, frames))

    every = [one for piece in pieces for one in piece.planned]
    size = sum(row.position.length * len(plan.views) // row.sample.frames for row, plan in every)
    return _Started(pieces, [list(map(start, piece.planned)) for piece in pieces], len(every), size)


def _finish(split: Split, started: _Started) -> Read:
    began, pictures = time.perf_counter(), list[list[Picture]]()
    for piece, readings in zip(started.pieces, started.readings, strict=True):
        pictures.append(own := [])
        for (row, plan), reading in zip(piece.planned, readings, strict=True):
            if split.is_video:
                frames = zip(reading.result(), plan.views, strict=True)
                own += [Picture(file, row.sample.size, split.is_raw, (view,)) for file, view in frames]
            else:
                own.append(Picture(reading.result(), row.sample.size, split.is_raw, plan.views))
    from_afar = any(reading.request for piece in started.readings for reading in piece)
    return Read(started.pieces, pictures, time.perf_counter() - began, from_afar)
