"""Tells whoever listens how the work is going. With no listener, it prints plain lines, as a pod's log needs."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_EVENT_INTERVAL_S = 0.2
_LINE_INTERVAL_S = 10.0


@dataclass(frozen=True)
class Note:
    text: str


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


Listener = Callable[[Note | Progress], None]


class PlainLines:
    """A line for every note, and for a bar at its start, its end and every ten seconds."""

    def __init__(self) -> None:
        self._last_line_at: dict[str, float] = {}

    def __call__(self, event: Note | Progress) -> None:
        if isinstance(event, Note):
            sys.stderr.write(event.text + "\n")
            return
        now = time.monotonic()
        if event.finished or now - self._last_line_at.get(event.title, -_LINE_INTERVAL_S) >= _LINE_INTERVAL_S:
            self._last_line_at[event.title] = now
            parts = (f"{event.title}: {event.done}/{event.total}", event.detail, event.time_left())
            sys.stderr.write(", ".join(part for part in parts if part) + "\n")


_listeners: list[Listener] = [PlainLines()]
_thread = threading.local()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def silence_this_thread() -> None:
    _thread.is_silent = True


def publish(event: Note | Progress) -> None:
    if not getattr(_thread, "is_silent", False):
        _listeners[-1](event)


def note(text: str) -> None:
    publish(Note(text))


class Bar:
    """One long piece of work. Speed and time left count from `done`, so resumed work does not inflate them."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = self._done_at_start = done
        self._remark = ""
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
        publish(Progress(self._title, self._done, self._total, detail, seconds_left, finished))
