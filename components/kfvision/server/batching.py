"""Puts the files of requests that wait together into one batch. Nothing waits for a batch to fill."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Lane(Generic[_T]):
    """Requests take turns, so that one with many files does not hold up the others. `work` must not raise."""

    def __init__(self, work: Callable[[list[_T]], None], most: int, threads: int = 1) -> None:
        self._work, self._most = work, most
        self._requests, self._changed, self._is_open = deque[deque[_T]](), threading.Condition(), True
        self._threads = [threading.Thread(target=self._run, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def add(self, items: Iterable[_T]) -> None:
        if request := deque(items):
            with self._changed:
                self._requests.append(request)
                self._changed.notify_all()

    def close(self) -> None:
        """What waits is worked off first."""
        with self._changed:
            self._is_open = False
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _run(self) -> None:
        while batch := self._next_batch():
            self._work(batch)
            del batch  # or its files would stay until the next request comes

    def _next_batch(self) -> list[_T]:
        batch = list[_T]()
        with self._changed:
            self._changed.wait_for(lambda: self._requests or not self._is_open)
            while self._requests and len(batch) < self._most:
                request = self._requests.popleft()
                batch.append(request.popleft())
                if request:
                    self._requests.append(request)
        return batch
