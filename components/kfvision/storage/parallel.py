"""Many reads at once, where each one mostly waits for a server."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kfvision.storage.store import Store

T = TypeVar("T")
R = TypeVar("R")

CONNECTIONS = 32


def read_each(store: Store, read: Callable[[T], R], items: Iterable[T]) -> list[R]:
    if store.is_local:
        return list(map(read, items))
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        return list(threads.map(read, items))
