"""Many requests at once, where each one mostly waits for a server."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")
Part = bytes | memoryview

CONNECTIONS = 32
PART_BYTES = 8 * 2**20
PARTS_AT_ONCE = 6


class _Readable(Protocol):
    """A store or an archive."""

    is_local: bool


def read_each(store: _Readable, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """One after another on a disk, and many at once in a bucket."""
    return list(map(read, items) if store.is_local else requests_in_order(read, items))


def requests_in_order(request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """One slow answer does not hold up the requests behind it."""
    return in_order(request, items, CONNECTIONS, ahead=32 * CONNECTIONS)


def in_order(work: Callable[[T], R], items: Iterable[T], threads: int, ahead: int = 0) -> Generator[R, None, None]:
    """Like Executor.map, but it takes no more than `ahead` items, or one for each thread, beyond those given back.

    The work runs in the caller's context, so that the caller's retry deadline holds for it too.
    """
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            if len(pending) >= max(threads, ahead):
                yield pending.popleft().result()
            pending.append(pool.submit(copy_context().run, work, item))
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
