"""A model's predictions on source files, stored by sample key. Their files are only ever added to.

The device is no part of their name: all devices predict in fp32, and agree but for rounding.
"""

import json
import re
import time
from collections.abc import Generator, Iterable, Set
from contextlib import closing
from itertools import tee
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.identity import SCORES_REVISION, content_id
from kfvision.inference.bundle import Bundle
from kfvision.media.images import Content, UnreadableImage
from kfvision.storage import Store
from kfvision.storage.parallel import in_order
from kfvision.storage.records import Damaged, read_sound_record, read_table, write_record, write_table
from kfvision.workspace import Workspace, mark_in_use

OWNER = "model.json"  # says whose they are, for gc
Answer = str | UnreadableImage

_KIND = "predictions"
_FILE = re.compile(r"[0-9a-f]{20}\.parquet")
_SCHEMA = pa.schema([("key", pa.binary(32)), ("extra", pa.large_string()), ("prediction", pa.large_string())])
_SAVE_EVERY_S, _SAVE_FROM_CHARACTERS = 15, 32 * 2**20
_FILES_AT_ONCE = 8


class Question(NamedTuple):
    """All that a model is told of a sample."""

    key: bytes
    extra: str  # the value of the task's extra input, as JSON

    @classmethod
    def about(cls, key: bytes, extra: Any = None) -> "Question":
        return cls(key, json.dumps(extra))


class StoredPredictions:
    """Each is given as JSON. Any number of runs may use one model's at once."""

    def __init__(self, workspace: Workspace, bundle: Bundle) -> None:
        self._bundle = bundle
        # The bundle's own id lacks the keys that are in a dataset's id, such as how a picture is resized.
        name = content_id(SCORES_REVISION, bundle.id, bundle.recipe)
        self._store = workspace.predictions(name)
        mark_in_use(self._store)
        if read_sound_record(self._store, OWNER, _KIND) is None:
            write_record(self._store, OWNER, _KIND, {"id": name, "training_id": bundle.lineage.get("training_id")})

    def read(self, wanted: Set[Question]) -> dict[Question, str]:
        """Those that are stored. A damaged file counts as missing."""
        names = sorted(entry.key for entry in self._store.walk() if _FILE.fullmatch(entry.key))
        found: dict[Question, str] = {}
        for table in filter(None, in_order(self._read_file, names, _FILES_AT_ONCE)):
            for key, extra, prediction in zip(*(table[name].to_pylist() for name in _SCHEMA.names), strict=True):
                if (question := Question(key, extra)) in wanted:
                    found.setdefault(question, prediction)
        return found

    def predict(self, files: Iterable[tuple[Question, Content]]) -> Generator[tuple[Question, Answer], None, None]:
        """Loads the model, and saves as it goes and when it is closed. An error is not stored, since it may pass."""
        from kfvision.inference.predictor import Predictor

        for_questions, for_model, for_extras = tee(files, 3)
        extras = (json.loads(question.extra) for question, _ in for_extras)
        with Predictor(self._bundle) as predictor, closing(_Writer(self._store)) as writer:
            predictions = predictor.predict((content for _, content in for_model), extras)
            for (question, _), prediction in zip(for_questions, predictions, strict=True):
                if isinstance(prediction, UnreadableImage):
                    yield question, prediction
                else:
                    writer.add(question, text := json.dumps(prediction))
                    yield question, text

    def _read_file(self, name: str) -> pa.Table | None:
        try:
            return read_table(self._store, name, _KIND)
        except Damaged:
            return None


class _Writer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._rows: list[tuple[bytes, str, str]] = []
        self._characters, self._saved_at = 0, time.monotonic()

    def add(self, question: Question, prediction: str) -> None:
        self._rows.append((*question, prediction))
        self._characters += len(prediction)
        if self._characters >= _SAVE_FROM_CHARACTERS or time.monotonic() - self._saved_at >= _SAVE_EVERY_S:
            self._save()

    def close(self) -> None:
        self._save()

    def _save(self) -> None:
        """A file is named by its questions, so two runs that write the same name have the same to say."""
        rows, self._rows = self._rows, []
        if rows:
            name = content_id([(key.hex(), extra) for key, extra, _ in rows])
            write_table(self._store, f"{name}.parquet", _KIND, pa.table(list(zip(*rows, strict=True)), schema=_SCHEMA))
        self._characters, self._saved_at = 0, time.monotonic()
