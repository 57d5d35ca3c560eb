"""Ctrl-C and SIGTERM."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kfvision.errors import Stopped

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling_stop(handler: Callable[[int], None]) -> Iterator[None]:
    previous = [signal.signal(number, lambda received, _: handler(received)) for number in _STOP_SIGNALS]
    try:
        yield
    finally:
        for number, earlier in zip(_STOP_SIGNALS, previous, strict=True):
            signal.signal(number, earlier)


@contextmanager
def stop_as_exception() -> Iterator[None]:
    """The first signal raises Stopped. Later ones are dropped, so that they do not cut short the saving of work."""
    received: list[int] = []

    def handler(number: int) -> None:
        received.append(number)
        if len(received) == 1:
            raise Stopped(number)

    with handling_stop(handler):
        yield
