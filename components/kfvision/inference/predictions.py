"""A model's predictions on source files, stored by sample key.

The device is no part of their name: all devices predict in fp32, and agree but for rounding.
"""

import json
from collections.abc import Generator, Iterable, Set
from contextlib import closing
from itertools import tee
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.identity import SCORES_REVISION, content_id
from kfvision.inference.bundle import Bundle
from kfvision.media.images import Content, UnreadableImage
from kfvision.storage.growing_table import GrowingTable
from kfvision.storage.records import read_sound_record, write_record
from kfvision.workspace import Workspace, mark_in_use

OWNER = "model.json"  # says whose they are, for gc
Answer = str | UnreadableImage

_KIND = "predictions"
_SCHEMA = pa.schema([("key", pa.binary(32)), ("extra", pa.large_string()), ("prediction", pa.large_string())])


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
        store = workspace.predictions(name)
        mark_in_use(store)
        if read_sound_record(store, OWNER, _KIND) is None:
            write_record(store, OWNER, _KIND, {"id": name, "training_id": bundle.lineage.get("training_id")})
        self._table = GrowingTable(store, _KIND)

    def read(self, wanted: Set[Question]) -> dict[Question, str]:
        """Those that are stored."""
        found: dict[Question, str] = {}
        for table in self._table.parts():
            for key, extra, prediction in zip(*(table[name].to_pylist() for name in _SCHEMA.names), strict=True):
                if (question := Question(key, extra)) in wanted:
                    found.setdefault(question, prediction)
        return found

    def predict(self, files: Iterable[tuple[Question, Content]]) -> Generator[tuple[Question, Answer], None, None]:
        """Loads the model, and saves as it goes and when it is closed. An error is not stored, since it may pass."""
        from kfvision.inference.predictor import Predictor

        for_questions, for_model, for_extras = tee(files, 3)
        extras = (json.loads(question.extra) for question, _ in for_extras)
        with Predictor(self._bundle) as predictor, closing(_Writer(self._table)) as writer:
            predictions = predictor.predict((content for _, content in for_model), extras)
            for (question, _), prediction in zip(for_questions, predictions, strict=True):
                if isinstance(prediction, UnreadableImage):
                    yield question, prediction
                else:
                    writer.add(question, text := json.dumps(prediction))
                    yield question, text


class _Writer:
    def __init__(self, table: GrowingTable) -> None:
        self._table, self._characters = table, 0
        self._rows: list[tuple[bytes, str, str]] = []

    def add(self, question: Question, prediction: str) -> None:
        self._rows.append((*question, prediction))
        self._characters += len(prediction)
        if self._table.is_due(self._characters):
            self._save()

    def close(self) -> None:
        self._save()

    def _save(self) -> None:
        rows, self._rows, self._characters = self._rows, [], 0
        if rows:
            part = pa.table(list(zip(*rows, strict=True)), schema=_SCHEMA)
            self._table.add(part, content_id([(key.hex(), extra) for key, extra, _ in rows]))
