"""The failures that are reported as one message, each with its exit status."""

import re
import signal
from collections.abc import Sequence


class KfvisionError(Exception):
    """A failure whose message says all that the reader needs."""

    exit_status = 1


class InputError(KfvisionError):
    """The user's input is at fault. The message names the file or key, the cause and the remedy."""

    exit_status = 2


class Unavailable(KfvisionError):
    """A service did not answer. Another try may do better."""


class BucketGone(Unavailable):
    """It has failed for as long as the patience lasts, so nothing more can be saved in it."""


class SourceChanged(KfvisionError):
    def __init__(self, uri: str) -> None:
        super().__init__(
            f"{printable(uri)} changed while the data was being read, so the dataset would mix two states of it. "
            "Run again: what was decoded is kept."
        )


class ShortListing(SourceChanged):
    """A listing lacks files that exist. They may have come just after it."""

    def __init__(self, uri: str, keys: Sequence[str]) -> None:
        more = f" and {len(keys) - 1:,} more" if len(keys) > 1 else ""
        message = (
            f"The listing of {uri} is incomplete: it lacks {keys[0]}{more}, which the storage still holds. "
            "Run again when nothing writes there. If this stays, the server lists wrongly: upgrade it."
        )
        KfvisionError.__init__(self, printable(message))


class BrokenLink(InputError):
    """What lay behind it may be on a disk that is not mounted, and so does not count as gone."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"{printable(path)} is a link to nothing. Mount the disk that it leads to, or remove the link."
        )


def error_of(exit_status: int, message: str) -> KfvisionError:
    """The error that another process ended with."""
    return (InputError if exit_status == InputError.exit_status else KfvisionError)(message)


class Stopped(BaseException):
    """A signal asked us to stop. Like KeyboardInterrupt, it passes through `except Exception`.

    It promises nothing by itself. Code that knows what is kept says so as the stop passes.
    """

    def __init__(self, signal_number: int = signal.SIGTERM, kept: str = "") -> None:
        super().__init__("Stopped before the end.")
        self.exit_status, self.kept = 128 + signal_number, ""
        if kept:
            self.say(kept)

    def say(self, kept: str, how: str = "the same command") -> None:
        self.kept, self.args = kept, (f"Stopped. {kept}: {how} goes on from there.",)


def without_secrets(text: str) -> str:
    """Blank the user and password of every URI in the text."""
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


def printable(text: str) -> str:
    """Spell out the bytes of a file name that is not UTF-8, so that it can be printed and stored as text."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
