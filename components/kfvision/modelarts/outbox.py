"""Keeps a copy of a training's folder among the job's output, from which a later start goes on."""

import logging
import threading
import time

from kfvision import progress
from kfvision.errors import KfvisionError, Stopped
from kfvision.storage import Store
from kfvision.storage.sync import sync
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.training_folder import TrainingFolder

log = logging.getLogger(__name__)

_POLL_S, _EVERY_S = 1, 30
_LOCAL_ONLY = ("/lock", "/ranks")
_RESULT = "/result.json"  # it goes last, since it says that the bundle is whole


class Outbox:
    def __init__(self, folder: TrainingFolder, copy: Store) -> None:
        self._folder, self._copy = folder, copy
        self._closing, self._thread = threading.Event(), threading.Thread(target=self._keep_sending, daemon=True)

    def __enter__(self) -> None:
        if next(self._copy.walk(), None):
            log.info("Fetching the earlier state of this training from %s.", self._copy.uri)
            _copy_whole(self._copy, self._folder.store, delete=False)
        self._thread.start()

    def __exit__(self, kind: type | None, reason: BaseException | None, *_: object) -> None:
        self._closing.set()
        self._thread.join()
        try:
            if self._folder.store.exists("job.json"):
                _copy_whole(self._folder.store, self._copy, delete=True)
        except KfvisionError as error:
            if isinstance(reason, Stopped):
                raise KfvisionError(f"Stopped, but {self._copy.uri} may lack the last steps. {error}") from None
            raise

    def _keep_sending(self) -> None:
        with progress.listening(lambda _: None):  # these copies would drown the training's own progress
            self._send_changes()

    def _send_changes(self) -> None:
        """At each new checkpoint, and now and then for the log and the curves."""
        sent, sent_at = saved_steps(self._folder.checkpoints), time.monotonic()
        while not self._closing.wait(_POLL_S):
            saved = saved_steps(self._folder.checkpoints)
            if saved != sent or time.monotonic() - sent_at > _EVERY_S:
                sent, sent_at = saved, time.monotonic()
                try:
                    # In two rounds: a checkpoint that is rotated away in mid-copy must not take the last one with it.
                    _copy_without_result(self._folder.store, self._copy, delete=False)
                    if set(saved[-1:]) <= set(saved_steps(TrainingFolder(self._copy).checkpoints)):
                        _copy_without_result(self._folder.store, self._copy, delete=True)
                except KfvisionError as error:
                    log.warning("%s\nThe results are sent again later.", error)


def _copy_without_result(source: Store, target: Store, delete: bool) -> None:
    sync(source.uri, target.uri, delete=delete, exclude=(*_LOCAL_ONLY, _RESULT))


def _copy_whole(source: Store, target: Store, delete: bool) -> None:
    _copy_without_result(source, target, delete)
    if source.exists("result.json"):
        target.write("result.json", source.read("result.json"))
