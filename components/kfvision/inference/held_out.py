"""Adds to a trained bundle what its held-out data shows: a calibration from val, and a reference for drift.

Both come from the source files through the predictor, so they hold for what serving will see.
"""

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import closing
from typing import NamedTuple

import pyarrow.compute as pc

from kfvision import progress
from kfvision.data.prepared.manifest import Dataset
from kfvision.data.source.files import Label
from kfvision.inference.bundle import Bundle
from kfvision.inference.decision import Calibration
from kfvision.inference.leakage import home_of, leaked_in
from kfvision.inference.predictions import Question, Seen, StoredPredictions
from kfvision.inference.reference import MOST_SAMPLES, Sightings
from kfvision.storage.records import Damaged
from kfvision.tasks.protocol import Task

_MOST_CALIBRATED_ON = 5000


class _HeldOut(NamedTuple):
    key: bytes
    label: Label
    split: str
    group: Hashable


def describe_held_out(bundle: Bundle, dataset: Dataset) -> None:
    """Only for a bundle that lies in the dataset's workspace, and only if it lacks them."""
    home = home_of(bundle, None)
    if home is None or home.store.uri != dataset.workspace.store.uri or _is_described(bundle, dataset):
        return
    own = dataset.sibling(bundle.lineage["dataset_id"]) or dataset
    task, samples = bundle.task, _held_out(bundle, own)
    val = [one for one in samples if one.split == "val" and task.makes_claims][:_MOST_CALIBRATED_ON]
    to_judge = [Question.about(one.key, task.extra_of(one.label)) for one in val]
    # New data has no labels to take an extra input from, so the reference has none either.
    one_of_each_group = {one.group: Question.about(one.key) for one in samples}
    to_compare = list(one_of_each_group.values())[:MOST_SAMPLES]
    if task.extra_input and not task.extra_input.is_optional:
        to_compare = []
    seen = _seen([*to_judge, *to_compare], bundle, own)

    answered = [(one, seen[question]) for one, question in zip(val, to_judge, strict=True) if question in seen]
    if calibration := _calibrated(task, answered):
        calibration.write(bundle.store)
    if reference := {question.key: seen[question] for question in to_compare if question in seen}:
        Sightings.of(bundle, reference).write(bundle.store)


def _calibrated(task: Task, answered: Sequence[tuple[_HeldOut, Seen]]) -> Calibration | None:
    """A group is one sample's worth of evidence, so its samples share a weight of 1."""
    sizes, judged, weights = Counter(one.group for one, _ in answered), list[tuple[float, bool]](), list[float]()
    for one, seen in answered:
        claims = task.judge(json.loads(seen.prediction), one.label)
        judged += claims
        weights += [1 / sizes[one.group]] * len(claims)
    truths = sum(len(task.classes_in(one.label)) / sizes[one.group] for one, _ in answered)
    return Calibration.fit(judged, truths, len(sizes), weights) if judged else None


def _is_described(bundle: Bundle, dataset: Dataset) -> bool:
    try:
        Sightings.read(bundle.store)
        return bool(Calibration.read(bundle.store)) or not (bundle.task.makes_claims and dataset.split_sizes["val"])
    except Damaged:  # or not there yet
        return False


def _held_out(bundle: Bundle, dataset: Dataset) -> list[_HeldOut]:
    """By their keys, which is a random order. Those that an ancestor of the model trained on are left out."""
    met = {key for split in ("val", "test") for keys in leaked_in(bundle, dataset, split) for key in keys}
    rows = dataset.labels().filter(pc.field("split") != "train").sort_by("key").to_pylist()
    return [
        _HeldOut(row["key"], json.loads(row["label"]), row["split"], row["group"] or row["key"])
        for row in rows
        if row["key"] not in met
    ]


def _seen(questions: Sequence[Question], bundle: Bundle, dataset: Dataset) -> dict[Question, Seen]:
    stored = StoredPredictions(dataset.workspace, bundle)
    seen, missing = stored.read(set(questions)), dict[bytes, set[Question]]()
    for question in questions:
        if question not in seen:
            missing.setdefault(question.key, set()).add(question)
    if missing:
        originals = (one for split in ("val", "test") for one in dataset.originals(split, missing))
        files = ((question, one.content) for one in originals for question in missing[one.key])
        bar = progress.Bar("Calibrating", sum(map(len, missing.values())), bundle.task.medium.plural)
        with bar, closing(stored.predict(files)) as answers:
            for question, answer in answers:
                if isinstance(answer, Seen):
                    seen[question] = answer
                bar.advance()
    return seen
