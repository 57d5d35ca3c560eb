"""The failures that are reported as one message, each with its exit status."""

import re
import signal


class KfvisionError(Exception):
    """A failure whose message says all that the reader needs."""

    exit_status = 1


class InputError(KfvisionError):
    """The user's input is at fault. The message names the file or key, the cause and the remedy."""

    exit_status = 2


class Unavailable(KfvisionError):
    """A service did not answer. Another try may do better."""


class SourceChanged(KfvisionError):
    def __init__(self, uri: str) -> None:
        super().__init__(
            f"{printable(uri)} changed while the data was being read, so the dataset would mix two states of it. "
            "Run again: what was decoded is kept."
        )


def error_of(exit_status: int, message: str) -> KfvisionError:
    """The error that another process ended with."""
    return (InputError if exit_status == InputError.exit_status else KfvisionError)(message)


class Stopped(BaseException):
    """A signal asked us to stop. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int = signal.SIGTERM, how: str = "the same command") -> None:
        super().__init__(f"Stopped. Finished work is saved: {how} goes on from there.")
        self.exit_status = 128 + signal_number


def without_secrets(text: str) -> str:
    """Blank the user and password of every URI in the text."""
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


def printable(text: str) -> str:
    """Spell out the bytes of a file name that is not UTF-8, so that it can be printed and stored as text."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
