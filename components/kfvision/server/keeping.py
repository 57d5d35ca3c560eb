"""Keeps a share of the files that were predicted, as data for `drift` and `suggest`."""

import hashlib
import logging
import os
import random
import threading
import time
from collections import deque
from datetime import UTC, datetime

from kfvision.errors import InputError, printable, without_secrets
from kfvision.media import IMAGES, Medium
from kfvision.media.images import open_header
from kfvision.server.metrics import Metrics
from kfvision.storage import open_store

log = logging.getLogger(__name__)

_MOST_BYTES, _MOST_FILES = 32 * 2**20, 256  # that wait to be written
_LAST_SECONDS, _WARNING_EVERY_S = 3, 300
_IMAGE_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg"}


class Keeper:
    """A thread of its own writes. When the storage is slow or gone, files are lost and requests are not."""

    def __init__(self, uri: str, share: float, metrics: Metrics) -> None:
        self._store, self._share, self._outcomes = open_store(uri), share, metrics.kept
        if self._store.is_local:
            self._make_folder()
        self._waiting, self._changed = deque[tuple[bytes, Medium]](), threading.Condition()
        self._random, self._is_open, self._next_warning_at = random.Random(), True, 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        log.info("Keeping %g%% of the files in %s.", 100 * share, printable(self._store.uri))

    def offer(self, content: bytes, medium: Medium) -> None:
        if self._random.random() >= self._share:
            return
        with self._changed:
            if len(self._waiting) >= _MOST_FILES or sum(len(one) for one, _ in self._waiting) >= _MOST_BYTES:
                self._outcomes.labels("dropped").inc()
            else:
                self._waiting.append((content, medium))
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join(_LAST_SECONDS)

    def _make_folder(self) -> None:
        try:
            self._store.local_path("").mkdir(parents=True, exist_ok=True)
            cause = None if os.access(self._store.uri, os.W_OK) else "Permission denied"
        except OSError as error:
            cause = error.strerror
        if cause:
            raise InputError(f"--keep {self._store.uri} cannot be written: {cause}. Name another folder, or a bucket.")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or not self._is_open)
                if not self._waiting:
                    return
            self._write(*self._waiting[0])
            with self._changed:
                self._waiting.popleft()

    def _write(self, content: bytes, medium: Medium) -> None:
        """Nothing that a caller says gets into the name, and several servers can share a folder."""
        try:
            name = f"{hashlib.sha256(content).hexdigest()[:32]}.{_suffix(content, medium)}"
            self._store.write(f"{datetime.now(UTC):%Y-%m-%d}/{name}", content)
            self._outcomes.labels("written").inc()
        except Exception as error:
            self._outcomes.labels("failed").inc()
            if time.monotonic() >= self._next_warning_at:
                self._next_warning_at = time.monotonic() + _WARNING_EVERY_S
                log.warning("Files cannot be kept, and requests go on. %s", without_secrets(str(error)))


def _suffix(content: bytes, medium: Medium) -> str:
    if medium is IMAGES:
        kind = str(open_header(content).format)
        return _IMAGE_SUFFIXES.get(kind, kind.lower())
    if content.startswith(b"\x1aE\xdf\xa3"):
        return "mkv"
    return "avi" if content[8:12] == b"AVI " else "mp4"  # a video is listed by its name, and read by its content
