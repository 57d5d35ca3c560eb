"""The stored curves of a training's metrics. A file holds a thousand steps, so no write grows with the run."""

import logging
import re
import threading
from collections.abc import Iterator, Mapping

from kfvision.storage import Store
from kfvision.storage.records import read_sound_record, write_record

log = logging.getLogger(__name__)

Point = dict[str, float]  # `step` and some metrics

NOTEWORTHY_WAIT_SHARE = 0.1
WAIT_AT_START = "the start of the loaders, which a longer training would not notice."

_STEPS_IN_FILE = 1000


def describe_wait(share: float, cause: str) -> str:
    return f"{share:.0%} of the steps' time went to waiting for data" + (f", mostly for {cause}" if cause else "")


def read_curves(store: Store, from_step: int = 0, warns: bool = True) -> Iterator[Point]:
    """No result depends on them, so a damaged file only leaves a gap."""
    for key in _keys(store):
        if key >= _key_of(from_step):
            record = read_sound_record(store, key, "training")
            if record:
                yield from record["points"]
            elif warns:
                log.warning("%s cannot be read, so the curves lack its steps.", store.uri_of(key))


class CurveWriter:
    """`add` only touches memory. Any thread may flush."""

    def __init__(self, store: Store, step: int) -> None:
        """Points after `step` are from an attempt whose steps were lost, and are dropped."""
        self._store = store
        self._adding, self._flushing = threading.Lock(), threading.Lock()
        for key in _keys(store):
            if key > _key_of(step):
                store.delete(key)
        self._points = {int(point["step"]): point for point in read_curves(store, step) if point["step"] <= step}
        self._changed = {_key_of(step)}

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._adding:
            self._points[step] = {"step": step, **self._points.get(step, {}), **metrics}
            self._changed.add(_key_of(step))

    def flush(self) -> None:
        with self._flushing:
            with self._adding:
                points, changed, self._changed = dict(self._points), self._changed, set()
            try:
                for key in sorted(changed):
                    in_file = [point for step, point in points.items() if _key_of(step) == key]
                    write_record(self._store, key, "training", {"points": in_file})
            except BaseException:
                with self._adding:
                    self._changed |= changed
                raise
            with self._adding:
                open_key = _key_of(max(points, default=0))
                self._points = {step: point for step, point in self._points.items() if _key_of(step) >= open_key}


def _key_of(step: int) -> str:
    return f"{step // _STEPS_IN_FILE * _STEPS_IN_FILE:012}.json"


def _keys(store: Store) -> list[str]:
    return sorted(entry.key for entry in store.walk() if re.fullmatch(r"\d{12}\.json", entry.key))
