"""A model's per-sample scores on source files, and their stored form."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import tee
from typing import Any

import pyarrow as pa

from kfvision import progress
from kfvision.datasets.manifest import Dataset
from kfvision.datasets.source import Label
from kfvision.errors import InputError
from kfvision.identity import SCORES_REVISION, content_id
from kfvision.images import UnreadableImage
from kfvision.release.bundle import Bundle
from kfvision.release.given_boxes import FindBoxes
from kfvision.storage import Store
from kfvision.storage.formats import read_record, read_table, write_record, write_table
from kfvision.tasks.figures import finite_figures
from kfvision.workspace import show_life

ToScore = tuple[bytes | None, Label, str, bytes | UnreadableImage]  # key, label, path, content


@dataclass(frozen=True)
class Scores:
    table: pa.Table  # `key`, `path`, `prediction` as JSON, and the task's columns
    unreadable: list[dict[str, str]]
    seconds: float

    def summary(self, bundle: Bundle, box_source: str = "the labels") -> dict[str, Any]:
        boxes = {"boxes_from": box_source} if bundle.task.takes_boxes else {}
        return {
            "metrics": finite_figures(bundle.task.metrics(self.table)),
            "per_class": {name: finite_figures(one) for name, one in bundle.task.class_metrics(self.table).items()},
            "evaluation": {"samples": len(self.table), "unreadable": self.unreadable, **boxes},
        }


def score_files(
    bundle: Bundle, files: Iterable[ToScore], total: int, title: str, find_boxes: FindBoxes | None = None
) -> Scores:
    """A task that takes boxes gets the labelled ones, unless `find_boxes` gives others."""
    from kfvision.release.predictor import Predictor

    started, predictor, rows, unreadable = time.monotonic(), Predictor(bundle), [], []
    for_labels, for_model, for_boxes = tee(files, 3)
    boxes = (
        find_boxes(path, content) if find_boxes else bundle.task.boxes_of(label)
        for _, label, path, content in for_boxes
    )
    predictions = predictor.predict((content for *_, content in for_model), boxes)
    with progress.Bar(title, total, bundle.task.medium.plural) as bar:
        for (key, label, path, _), prediction in zip(for_labels, predictions, strict=True):
            if isinstance(prediction, UnreadableImage):
                unreadable.append({"path": path, "reason": str(prediction)})
            else:
                ours = {"key": key, "path": path, "prediction": json.dumps(prediction)}
                rows.append(bundle.task.score(prediction, label) | ours)
            bar.advance()
    return Scores(pa.Table.from_pylist(rows), unreadable, time.monotonic() - started)


def score_test_split(bundle: Bundle, dataset: Dataset, title: str) -> Store:
    """Where the scores are. They are computed only if this model has not met this dataset before."""
    if bundle.task.recipe.task != dataset.task:
        raise InputError(
            f"The model's task is '{bundle.task.recipe.task}', the data's '{dataset.task}'. Choose another --name."
        )
    store = dataset.workspace.evaluation(content_id(SCORES_REVISION, bundle.id, dataset.id))
    show_life(store)
    if not store.exists("scores.json"):
        scores = score_files(bundle, dataset.test_originals(), dataset.split_sizes["test"], title)
        if not len(scores.table):
            first = scores.unreadable[0]
            raise InputError(f"No test sample can be read, such as {first['path']}: {first['reason']}. Repair them.")
        write_table(store, "scores.parquet", "scores", scores.table)
        write_record(store, "scores.json", "scores", {"unreadable": scores.unreadable, "seconds": scores.seconds})
    return store


def read_scores(store: Store) -> Scores:
    record = read_record(store, "scores.json", "scores")
    return Scores(read_table(store, "scores.parquet", "scores"), record["unreadable"], record["seconds"])
