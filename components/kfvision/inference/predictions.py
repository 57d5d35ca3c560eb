"""A model's predictions on source files, and what it saw in them, stored by sample key.

The device is no part of their name: all devices predict in fp32, and agree but for rounding.
"""

import json
from collections import deque
from collections.abc import Container, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.identity import FEATURES_REVISION, SCORES_REVISION, content_id
from kfvision.inference.bundle import Bundle
from kfvision.media.images import Content, UnreadableImage
from kfvision.storage import Store
from kfvision.storage.growing_table import GrowingTable
from kfvision.storage.records import read_sound_record, write_record
from kfvision.workspace import Workspace, mark_in_use

OWNER = "model.json"  # says whose they are, for gc

_KIND = "predictions"
_SCHEMA = pa.schema(
    {"key": pa.binary(32)}
    | dict.fromkeys(("extra", "prediction"), pa.large_string())
    | dict.fromkeys(("features", "traits"), pa.large_binary())
)
_FEATURE, _TRAIT = np.dtype("<f2"), np.dtype("<f4")


class Question(NamedTuple):
    """All that a model is told of a sample."""

    key: bytes
    extra: str  # the value of the task's extra input, as JSON

    @classmethod
    def about(cls, key: bytes, extra: Any = None) -> "Question":
        return cls(key, "null" if extra is None else json.dumps(extra))


class Seen(NamedTuple):
    prediction: str  # as JSON, before any decision
    features: NDArray[np.float16]  # both are empty if the extra input left nothing to look at
    traits: NDArray[np.float32]


Answer = Seen | UnreadableImage


class StoredPredictions:
    """Any number of runs may use one model's at once."""

    def __init__(self, workspace: Workspace, bundle: Bundle) -> None:
        self._bundle = bundle
        # The bundle's own id lacks the keys that are in a dataset's id, such as how a picture is resized.
        name = content_id(SCORES_REVISION, FEATURES_REVISION, bundle.id, bundle.recipe)
        self.store = workspace.predictions(name)
        self._table = GrowingTable(self.store, _KIND)
        mark_in_use(self.store)
        if read_sound_record(self.store, OWNER, _KIND) is None:
            write_record(self.store, OWNER, _KIND, {"id": name, "training_id": bundle.lineage.get("training_id")})

    def scan(self, wanted: Iterable[Question]) -> Iterator[tuple[Question, Seen]]:
        """Those that are stored, each once and in no set order. Only the files that hold any are read."""
        lacking = set(wanted)
        for table in self._table.parts(self._table.index().files_with(one.key for one in lacking)):
            for batch in table.select(_SCHEMA.names).to_batches(1024):
                for key, extra, prediction, features, traits in zip(*batch.to_pydict().values(), strict=True):
                    if (question := Question(key, extra)) in lacking:
                        lacking.remove(question)
                        yield (
                            question,
                            Seen(prediction, np.frombuffer(features, _FEATURE), np.frombuffer(traits, _TRAIT)),
                        )

    def read(self, wanted: Iterable[Question]) -> dict[Question, Seen]:
        return dict(self.scan(wanted))

    def answered(self, likely_keys: Iterable[bytes]) -> Container[Question]:
        """All that are stored now. `likely_keys` will be asked about, so their files are read side by side."""
        return _Answered(self._table, likely_keys)

    def predict(self, files: Iterable[tuple[Question, Content]]) -> Generator[tuple[Question, Answer], None, None]:
        """Loads the model unless there is no file. It saves as it goes, and when it is closed.

        An error is not stored, since it may pass.
        """
        files = iter(files)
        if not (first := list(islice(files, 1))):
            return
        from kfvision.inference.predictor import Predictor

        waiting: deque[Question] = deque()

        def contents() -> Iterator[tuple[Content, Any]]:
            for question, content in chain(first, files):
                waiting.append(question)
                yield content, json.loads(question.extra)

        with (
            Predictor(self._bundle) as predictor,
            closing(_Writer(self.store)) as writer,
            closing(predictor.examine(contents())) as results,
        ):
            for result in results:
                question = waiting.popleft()
                if isinstance(result, UnreadableImage):
                    yield question, result
                else:
                    writer.add(question, seen := Seen(json.dumps(result.prediction), result.features, result.traits))
                    yield question, seen


class _Answered:
    """A model's history can be far larger than today's data, so a file of it is read only once it is needed."""

    def __init__(self, table: GrowingTable, likely_keys: Iterable[bytes]) -> None:
        self._table, self._index = table, table.index()
        self._read_files: set[str] = set()
        self._questions: set[Question] = set()
        self._read(likely_keys)

    def __contains__(self, question: object) -> bool:
        if isinstance(question, Question) and question not in self._questions:
            self._read([question.key])
        return question in self._questions

    def _read(self, keys: Iterable[bytes]) -> None:
        if names := [name for name in self._index.files_with(keys) if name not in self._read_files]:
            self._read_files.update(names)
            for part in self._table.parts(names):
                self._questions.update(map(Question, part["key"].to_pylist(), part["extra"].to_pylist()))


class _Writer:
    def __init__(self, store: Store) -> None:
        self._table, self._bytes = GrowingTable(store, _KIND), 0
        self._rows: list[tuple[bytes, str, str, bytes, bytes]] = []

    def add(self, question: Question, seen: Seen) -> None:
        arrays = seen.features.astype(_FEATURE).tobytes(), seen.traits.astype(_TRAIT).tobytes()
        self._rows.append((*question, seen.prediction, *arrays))
        self._bytes += len(seen.prediction) + seen.features.nbytes
        if self._table.is_due(self._bytes):
            self._save()

    def close(self) -> None:
        self._save()

    def _save(self) -> None:
        rows, self._rows, self._bytes = self._rows, [], 0
        if rows:
            part = pa.table(list(zip(*rows, strict=True)), schema=_SCHEMA)
            self._table.add(part, content_id([(key.hex(), extra) for key, extra, *_ in rows]))
