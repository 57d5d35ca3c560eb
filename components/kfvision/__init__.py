"""Labelled images in, a registered and servable model out."""

import logging
import sys

__version__ = "0.2.0"

DEFAULT_WORKSPACE = "./kfvision-workspace"


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is at that moment, since notebooks and progress bars replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(self.format(record) + "\n")


# A run takes long, so it says what it is doing without being asked. A program may set this logger up otherwise.
_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)
_log.addHandler(_StandardError())
_log.propagate = False
