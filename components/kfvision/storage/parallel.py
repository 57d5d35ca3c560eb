"""Many requests at once, where each one mostly waits for a server."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from statistics import median
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONNECTIONS = 32
PART_BYTES = 8 * 2**20
PARTS_AT_ONCE = 6

_TIMED_FIRST, _FEWEST_THREADS = 5, 4


class _Placed(Protocol):
    is_local: bool


def read_each(store: _Placed, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
    return list(map(read, items) if store.is_local else requests_in_order(read, items))


def requests_in_order(request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """With as many threads as fill the waiting for the server. More would only take the GIL from each other."""

    def timed(item: T) -> tuple[R, float, float]:
        started, used = time.perf_counter(), time.thread_time()
        return request(item), time.perf_counter() - started, time.thread_time() - used

    items, ratios = iter(items), []
    for result, wall_s, cpu_s in map(timed, islice(items, _TIMED_FIRST)):
        ratios.append(wall_s / max(cpu_s, 1e-4))
        yield result
    threads = min(CONNECTIONS, max(_FEWEST_THREADS, round(2 * median(ratios or [0]))))
    yield from in_order(request, items, threads, ahead=32 * CONNECTIONS)


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int = 0) -> Iterator[R]:
    """Like Executor.map, but it takes no more than `ahead` items, or one for each thread, beyond those given back."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            if len(pending) >= max(threads, ahead):
                yield pending.popleft().result()
            pending.append(pool.submit(work, item))
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
