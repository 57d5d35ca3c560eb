"""Whether a model still answers as it was evaluated, and the few test samples on which a server checks that."""

import json
import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import pyarrow as pa

from kfvision.data.prepared.manifest import Dataset
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictions import Question, Seen, StoredPredictions
from kfvision.storage import Store
from kfvision.storage.records import read_table, write_table
from kfvision.tasks.protocol import Prediction, Task

CHECK_SAMPLES = "check-samples.parquet"
SAMPLE_COUNT = 8

_KIND = "check-samples"
_MOST_BYTES = 64 * 2**20  # of the files, unless the smallest is larger: each new pod downloads them
_TOLERANCE = 2e-3  # evaluation may have run on another kind of device


class CheckSample(NamedTuple):
    content: bytes
    extra: str  # JSON: the value of the task's extra input
    prediction: str  # JSON, before any decision


def choose_check_samples(bundle: Bundle, dataset: Dataset) -> list[CheckSample]:
    """With the predictions that evaluation stored. Any that are lacking are made now, if by the same code."""
    files, held = dict[Question, bytes](), 0
    for one in sorted(dataset.first_test_originals(SAMPLE_COUNT), key=lambda one: len(one.content)):
        held += len(one.content)
        if held <= _MOST_BYTES or not files:
            files[Question.about(one.key, bundle.task.extra_of(one.label))] = one.content
    stored = StoredPredictions(dataset.workspace, bundle.as_trained())
    answers = stored.read(files)
    if (lacking := [item for item in files.items() if item[0] not in answers]) and not bundle.has_new_code:
        with closing(stored.predict(lacking)) as fresh:
            answers |= {question: answer for question, answer in fresh if isinstance(answer, Seen)}
    return [CheckSample(files[one], one.extra, answers[one].prediction) for one in files if one in answers]


def write_check_samples(store: Store, samples: Sequence[CheckSample]) -> None:
    write_table(store, CHECK_SAMPLES, _KIND, pa.Table.from_pylist([one._asdict() for one in samples]))


def read_check_samples(store: Store) -> list[CheckSample]:
    rows = read_table(store, CHECK_SAMPLES, _KIND).to_pylist() if store.exists(CHECK_SAMPLES) else []
    return [CheckSample(**row) for row in rows]


def answers_as_evaluated(task: Task, answers: Sequence[Prediction], evaluated: Sequence[str]) -> bool:
    """`evaluated` has each sample's prediction as JSON. Neither side has a decision."""
    pairs = list(zip(answers, map(json.loads, evaluated), strict=True))
    verdicts = [task.agree(*pair) for pair in pairs]
    by_numbers = [pair for pair, verdict in zip(pairs, verdicts, strict=True) if verdict is None]
    changed = verdicts.count(False) + sum(_names(ours) != _names(theirs) for ours, theirs in by_numbers)
    near_ties = 1 if len(pairs) > 1 else 0  # one sample may change its answer on another device
    return all(_are_close(*pair) for pair in by_numbers) and changed <= near_ties


def _are_close(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_are_close(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_are_close, ours, theirs))
    return not isinstance(theirs, float) or math.isclose(ours, theirs, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _names(prediction: Prediction) -> list[str]:
    return [value for value in prediction.values() if isinstance(value, str)]
