"""The failures that are reported as one message, each with its exit status."""

import signal


class KfvisionError(Exception):
    """A failure whose message says all that the reader needs."""

    exit_status = 1


class InputError(KfvisionError):
    """The user's input is at fault. The message names the file or key, the cause and the remedy."""

    exit_status = 2


class Stopped(BaseException):
    """A signal asked us to stop. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int = signal.SIGTERM, how: str = "the same command") -> None:
        super().__init__(f"Stopped. Finished work is saved: {how} goes on from there.")
        self.exit_status = 128 + signal_number


def printable(text: str) -> str:
    """Spell out the bytes of a file name that is not UTF-8, so that it can be printed and stored as text."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
