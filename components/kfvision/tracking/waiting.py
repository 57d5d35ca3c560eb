"""How long MLflow is waited for, and the note that says so."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from kfvision import progress

TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# A server is silent while it passes a file to or from its own bucket. This is the lowest speed that is waited for.
_BYTES_PER_S = 1_000_000

T = TypeVar("T")


def timeout_s() -> int:
    """For one try of one request."""
    return int(os.environ[TIMEOUT])


@contextmanager
def allowing_for(largest_file_bytes: int) -> Iterator[None]:
    usual_s = timeout_s()
    os.environ[TIMEOUT] = str(usual_s + largest_file_bytes // _BYTES_PER_S)
    try:
        yield
    finally:
        os.environ[TIMEOUT] = str(usual_s)


def within(seconds: float, call: Callable[[], T]) -> T:
    """For clients whose patience cannot be set through MLflow. A call that is late is left to end by itself."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)  # an executor's thread would hold up the process's end
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:.0f} s")
    return outcome.result()


@contextmanager
def noting_retries(address: str) -> Iterator[None]:
    """MLflow's requests are retried inside urllib3, which tells only its log."""
    logger, handler = logging.getLogger("urllib3.connectionpool"), _RetryNote(address)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _RetryNote(logging.Handler):
    def __init__(self, address: str) -> None:
        super().__init__(logging.WARNING)
        self._address, self._has_noted = address, False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if not self._has_noted and message.startswith("Retrying") and "/mlflow" in message:
            self._has_noted = True
            progress.note(f"MLflow at {self._address} does not answer. Trying again.")
