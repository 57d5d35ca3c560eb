"""Reports how far a long piece of work has come: as lines of the log, unless something else listens."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

log = logging.getLogger(__name__)

_EVENT_INTERVAL_S = 0.2
_LINE_INTERVAL_S = 10.0


@dataclass(frozen=True)
class Progress:
    title: str
    done: int
    total: int
    detail: str  # speed first
    seconds_left: float | None
    finished: bool = False

    def time_left(self) -> str:
        if self.finished or self.seconds_left is None:
            return ""
        minutes, seconds = divmod(round(self.seconds_left), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"


Listener = Callable[[Progress], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Give the progress of this thread's work to `listener`, and not to the log."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class LogLines:
    """Logs one piece of work at its start, at its end, and every ten seconds between."""

    def __init__(self) -> None:
        self._next_line_at = 0.0

    def __call__(self, event: Progress) -> None:
        if event.finished or time.monotonic() >= self._next_line_at:
            self._next_line_at = time.monotonic() + _LINE_INTERVAL_S
            parts = (f"{event.title}: {event.done}/{event.total}", event.detail, event.time_left())
            log.info(", ".join(part for part in parts if part))


class Bar:
    """One long piece of work. Speed and time left count from `done`, so resumed work does not inflate them."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = self._done_at_start = done
        self._remark = ""
        self._listener = _listener.get() or LogLines()
        self._started_at = self._published_at = time.monotonic()

    def __enter__(self) -> "Bar":
        self._publish(finished=False)
        return self

    def __exit__(self, *_: object) -> None:
        self._publish(finished=True)

    def advance(self, count: int = 1) -> None:
        self.move_to(self._done + count)

    def move_to(self, done: int, remark: str = "") -> None:
        self._done, self._remark = done, remark
        if time.monotonic() - self._published_at >= _EVENT_INTERVAL_S:
            self._publish(finished=False)

    def _publish(self, finished: bool) -> None:
        self._published_at = time.monotonic()
        speed = (self._done - self._done_at_start) / max(self._published_at - self._started_at, 1e-9)
        detail = ", ".join(filter(None, (f"{speed:.1f} {self._unit}/s" if speed > 0 else "", self._remark)))
        seconds_left = (self._total - self._done) / speed if speed > 0 else None
        self._listener(Progress(self._title, self._done, self._total, detail, seconds_left, finished))
