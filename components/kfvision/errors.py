"""The failures that are reported as one message, each with its exit status."""

import json
import re
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager


class KfvisionError(Exception):
    """A failure whose message says all that the reader needs."""

    exit_status = 1


class InputError(KfvisionError):
    """The user's input is at fault. The message names the file or key, the cause and the remedy."""

    exit_status = 2


class NotPromoted(KfvisionError):
    """The run was to end with its model as the champion, and the gate held or rejected it."""

    exit_status = 3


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


class Stopped(KeyboardInterrupt):
    """A signal or an interrupt asked us to stop.

    It promises nothing by itself. Code that knows what is kept says so as the stop passes.
    """

    def __init__(self, signal_number: int = signal.SIGTERM, kept: str = "") -> None:
        super().__init__("Stopped before the end.")
        self.exit_status, self.kept = 128 + signal_number, ""
        if kept:
            self.say(kept)

    def say(self, kept: str, how: str = "the same command") -> None:
        self.kept, self.args = kept, (f"Stopped. {kept}: {how} goes on from there.",)


def as_stopped(interrupt: KeyboardInterrupt) -> Stopped:
    """An interrupt is a plain one where no signal handler of ours is installed, as in a notebook."""
    return interrupt if isinstance(interrupt, Stopped) else Stopped(signal.SIGINT)


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """For a process of ours: the first Ctrl-C or SIGTERM raises Stopped. Later ones must not cut short the saving."""

    def stop(number: int, _: object) -> None:
        for one in previous:
            signal.signal(one, lambda *_: None)  # not SIG_IGN, which child processes would inherit
        raise Stopped(number)

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in previous:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def saying_how_to_resume(how: str) -> Iterator[None]:
    """Around a pipeline's steps, which each go on from what is in the workspace."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        stop = as_stopped(interrupt)
        stop.say(stop.kept or "What has reached the workspace is kept", how)
        raise stop from None


def option(key: str, value: str | int | Sequence[str] | Mapping[str, str]) -> str:
    """The override that sets a recipe key, to be pasted into a shell. Put it last in its line, with no full stop."""
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w/.][\w/. :*-]*(?<! )", value) and value != "null"
    return shlex.join(["-o", f"{key}={value if is_plain else json.dumps(value, ensure_ascii=False)}"])


def without_secrets(text: str) -> str:
    """Blank the user and password of every URI in the text."""
    return re.sub(r"(?<=://)[^/\s]*@", "***@", text)


def printable(text: str) -> str:
    """Spell out the bytes of a file name that is not UTF-8, so that it can be printed and stored as text."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
