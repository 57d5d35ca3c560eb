"""For how long a bucket that fails is tried again.

All requests of a process to one bucket share one deadline. Otherwise each thread, and each step of cleaning up after
the first failure, would wait for the whole time anew. Within the deadline, each attempt has a read timeout.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from kfvision.errors import InputError

PATIENCE_VARIABLE = "KFVISION_S3_PATIENCE_S"

_DEFAULT_DEADLINE_S = 60
_LONGEST_TIMEOUT_S, _FIRST_TIMEOUT_S, _LAST_TIMEOUT_S = 60, 5, 1
_CLEANING_UP_S = 30  # for so long after the deadline has passed, a request gets one short try


_deadline_s: ContextVar[float | None] = ContextVar("deadline_s", default=None)
_is_known_to_work = False


@contextmanager
def retry_deadline(seconds: float) -> Iterator[None]:
    """Within the block, a failing bucket is tried again for this long, whatever the environment says."""
    token = _deadline_s.set(seconds)
    try:
        yield
    finally:
        _deadline_s.reset(token)


def trust_settings() -> None:
    """For a worker's own process. Its launcher has used the same settings, so even a first failure is an outage."""
    global _is_known_to_work
    _is_known_to_work = True


def deadline_s() -> float:
    chosen = _deadline_s.get()
    return configured_deadline_s() if chosen is None else chosen


def configured_deadline_s(default: float = _DEFAULT_DEADLINE_S) -> float:
    text = os.environ.get(PATIENCE_VARIABLE) or default
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{PATIENCE_VARIABLE} is '{text}'. Set it to a number of seconds.") from None


def first_timeout_s() -> float:
    """One dead connection must leave time for another."""
    return min(_LONGEST_TIMEOUT_S, max(deadline_s() / 3, _FIRST_TIMEOUT_S))


class BucketHealth:
    """Whether a bucket has ever answered, and since when it has been failing."""

    def __init__(self) -> None:
        self.has_worked_here = False
        self._answered_at: float | None = None
        self._failing_since: float | None = None
        self._changing = threading.Lock()

    @property
    def has_worked(self) -> bool:
        return _is_known_to_work or self.has_worked_here

    @property
    def failing_since(self) -> float | None:
        since = self._failing_since
        return None if since is None or time.monotonic() - since > deadline_s() + _CLEANING_UP_S else since

    def note_answer(self, has_worked: bool = True) -> None:
        with self._changing:
            self.has_worked_here |= has_worked
            self._answered_at, self._failing_since = time.monotonic(), None

    def note_failure(self, since: float) -> None:
        with self._changing:
            if self.failing_since is None:
                self._failing_since = max(since, self._answered_at or since)


class Attempts:
    """The attempts at one request. They also run out of time by themselves, while other requests succeed."""

    def __init__(self, health: BucketHealth) -> None:
        self._health = health
        self._failing_since: float | None = None
        self._began_at = self._timeout_s = 0.0
        self.count = 0
        self.is_last = False  # it begins at the deadline, so any shorter outage is survived

    def begin(self) -> float:
        """Gives the read timeout of this attempt."""
        timeout_s = self.left_s()
        self.count += 1
        self.is_last = timeout_s == 0
        if self._failing_since is None:
            timeout_s = first_timeout_s() if self._health.failing_since is None else min(timeout_s, deadline_s() / 3)
        self._began_at = time.monotonic()
        self._timeout_s = min(_LONGEST_TIMEOUT_S, max(timeout_s, _LAST_TIMEOUT_S))
        return self._timeout_s

    def fail(self) -> None:
        """The wait for an answer that never came counts towards the deadline too."""
        self.fail_since(max(self._began_at, time.monotonic() - self._timeout_s))

    def fail_since(self, since: float) -> None:
        self._failing_since = self._failing_since or since
        self._health.note_failure(since)

    def left_s(self) -> float:
        now = time.monotonic()
        since = min(self._failing_since or now, self._health.failing_since or now)
        return max(0, since + deadline_s() - now)
