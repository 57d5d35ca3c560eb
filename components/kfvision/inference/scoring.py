"""A model's per-sample scores on source files, and their stored form."""

import json
import logging
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import tee
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kfvision import progress
from kfvision.data.prepared.manifest import Dataset
from kfvision.data.source.files import Label
from kfvision.errors import InputError
from kfvision.identity import SCORES_REVISION, content_id
from kfvision.inference.bundle import Bundle
from kfvision.inference.leakage import Leaked, leaked_in
from kfvision.inference.model import ExtraSource
from kfvision.inference.predictions import Answer, Question, Seen, StoredPredictions
from kfvision.media.images import UnreadableImage
from kfvision.storage import Store
from kfvision.storage.records import Damaged, read_record, read_table, write_record, write_table
from kfvision.tasks.protocol import Task, finite_figures
from kfvision.workspace import mark_in_use

log = logging.getLogger(__name__)

ToScore = tuple[bytes | None, Label, str, bytes | UnreadableImage]  # key, label, path, content


@dataclass(frozen=True)
class Scores:
    table: pa.Table  # `key`, `path`, `prediction` as JSON, and the task's columns; if stored, those for users too
    unreadable: list[dict[str, str]]
    seconds: float  # without the time that reused predictions once took
    leaked: Leaked = Leaked(frozenset(), frozenset())  # noqa: RUF009 (immutable)

    @cached_property
    def unseen(self) -> pa.Table:
        """The rows of the samples that the model has not met in training."""
        met = self.leaked.trained_on | self.leaked.unconfirmed
        return self.table.filter(pa.array([key not in met for key in self.table["key"].to_pylist()], pa.bool_()))

    def summary(self, bundle: Bundle, extra_origin: str = "the labels") -> dict[str, Any]:
        """Its figures are those of the unseen samples."""
        keys = self.table["key"].to_pylist()
        leaked = {name: sum(key in some for key in keys) for name, some in self.leaked._asdict().items()}
        evaluation = {"samples": len(self.unseen), **leaked, "unreadable": self.unreadable}
        if bundle.task.extra_input:
            evaluation[f"{bundle.task.extra_input.name}_from"] = extra_origin
        return figures_of(bundle.task, self.unseen) | {"evaluation": evaluation}


def figures_of(task: Task, scores: pa.Table) -> dict[str, Any]:
    if not len(scores):
        return {"metrics": {}, "per_class": {}}
    per_class = {name: finite_figures(one) for name, one in task.class_metrics(scores).items()}
    return {"metrics": finite_figures(task.metrics(scores)), "per_class": per_class}


def score_files(
    bundle: Bundle, files: Iterable[ToScore], total: int, title: str, extra_source: ExtraSource | None = None
) -> Scores:
    """A task's extra input comes from the labels, unless there is an `extra_source`."""
    from kfvision.inference.predictor import Predictor

    rows = _Rows(bundle.task)
    for_labels, for_model, for_extras = tee(files, 3)
    extras = (
        extra_source.find(path, content) if extra_source else bundle.task.extra_of(label)
        for _, label, path, content in for_extras
    )
    with Predictor(bundle) as predictor, progress.Bar(title, total, bundle.task.medium.plural) as bar:
        predictions = predictor.predict((content for *_, content in for_model), extras)
        for (key, label, path, _), prediction in zip(for_labels, predictions, strict=True):
            rows.add(
                key, label, path, prediction if isinstance(prediction, UnreadableImage) else json.dumps(prediction)
            )
            bar.advance()
    return rows.scores()


def score_test_split(bundle: Bundle, dataset: Dataset, title: str) -> Store:
    """Where the scores are. They are computed only if this model has not met this dataset before."""
    if bundle.task.recipe.task != dataset.task:
        raise InputError(
            f"The model's task is '{bundle.task.recipe.task}', the data's '{dataset.task}'. Choose another --name."
        )
    store = _store_of(bundle, dataset)
    mark_in_use(store)
    if _holds_sound_scores(store):
        return store
    scores = _score_from_stored(bundle, dataset, title)
    if not len(scores.table):
        first = scores.unreadable[0]
        raise InputError(f"No test sample can be read, such as {first['path']}: {first['reason']}. Repair them.")
    met = leaked_in(bundle, dataset, "test")
    leaked = {name: sorted(map(bytes.hex, keys)) for name, keys in met._asdict().items()}
    write_table(store, "scores.parquet", "scores", _for_users(scores.table, dataset, met))
    write_record(store, "scores.json", "scores", {"unreadable": scores.unreadable, "seconds": scores.seconds, **leaked})
    return store


def is_scored(bundle: Bundle, dataset: Dataset) -> bool:
    return _store_of(bundle, dataset).exists("scores.json")


def read_scores(store: Store) -> Scores:
    record = read_record(store, "scores.json", "scores")
    leaked = Leaked(*(frozenset(map(bytes.fromhex, record.get(name, ()))) for name in Leaked._fields))
    return Scores(read_table(store, "scores.parquet", "scores"), record["unreadable"], record["seconds"], leaked)


class _Rows:
    def __init__(self, task: Task) -> None:
        self._task, self._started_at = task, time.monotonic()
        self._rows: list[dict[str, Any]] = []
        self._unreadable: list[dict[str, str]] = []

    def add(self, key: bytes | None, label: Label, path: str, answer: str | UnreadableImage) -> None:
        if isinstance(answer, UnreadableImage):
            self._unreadable.append({"path": path, "reason": str(answer)})
        else:
            ours = {"key": key, "path": path, "prediction": answer}
            self._rows.append(self._task.score(json.loads(answer), label) | ours)

    def scores(self) -> Scores:
        return Scores(pa.Table.from_pylist(self._rows), self._unreadable, time.monotonic() - self._started_at)


def _score_from_stored(bundle: Bundle, dataset: Dataset, title: str) -> Scores:
    rows, tests = _Rows(bundle.task), dataset.labels().filter(pc.field("split") == "test")
    keys, labels = tests["key"].to_pylist(), list(map(json.loads, tests["label"].to_pylist()))
    questions = [Question.about(key, bundle.task.extra_of(label)) for key, label in zip(keys, labels, strict=True)]
    answers = _answers_to(questions, bundle, dataset, title)
    for question, label, path in zip(questions, labels, dataset.paths("test", range(len(keys))), strict=True):
        answer = answers[question]
        rows.add(question.key, label, path, answer.prediction if isinstance(answer, Seen) else answer)
    return rows.scores()


def _answers_to(questions: Sequence[Question], bundle: Bundle, dataset: Dataset, title: str) -> dict[Question, Answer]:
    """Only the test files without a stored prediction are read. If there are none, no model is loaded."""
    stored, unit = StoredPredictions(dataset.workspace, bundle), bundle.task.medium.plural
    answers = dict[Question, Answer](stored.read(set(questions)))
    missing, reused = {one.key: one for one in questions if one not in answers}, len(answers)
    if missing:
        files = ((missing[one.key], one.content) for one in dataset.test_originals(missing if reused else None))
        with progress.Bar(title, len(questions), unit, reused) as bar, closing(stored.predict(files)) as fresh:
            for question, answer in fresh:
                answers[question] = answer
                bar.advance()
    log.info(f"{title}: predicted {len(missing):,} test {unit}, and reused {reused:,} stored predictions.")
    return answers


def _for_users(scores: pa.Table, dataset: Dataset, met: Leaked) -> pa.Table:
    """With what a user's own step cannot look up. Older tables lack these columns, so no step relies on them."""
    tests = dataset.labels().filter(pc.field("split") == "test")
    tests = tests.take(pc.index_in(scores["key"].cast(tests["key"].type), tests["key"].combine_chunks()))
    seen = met.trained_on | met.unconfirmed
    is_unseen = pa.array([key not in seen for key in scores["key"].to_pylist()], pa.bool_())
    for name, column in (("label_json", tests["label"]), ("sample_group", tests["group"]), ("is_unseen", is_unseen)):
        scores = scores if name in scores.column_names else scores.append_column(name, column)
    return scores


def _store_of(bundle: Bundle, dataset: Dataset) -> Store:
    return dataset.workspace.evaluation(content_id(SCORES_REVISION, bundle.id, dataset.id))


def _holds_sound_scores(store: Store) -> bool:
    try:
        read_scores(store)
    except Damaged:  # or not there yet
        return False
    return True
