"""What a review judges, which is each sample or each of its boxes, and the observer's features of those."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kfvision import progress
from kfvision.inference.batch import Outcome, PredictedFiles
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictions import Question, Seen, StoredPredictions
from kfvision.media.images import Pixels, read_image
from kfvision.review.labelled import Labelled, read_again
from kfvision.tasks.reviewer import Corners, Item, Reviewer

_MARGIN = 0.15  # of a box's sides, around it: a box that cuts its object looks otherwise than one that fits
_SIZES_VARIANCE = 0.25  # as a share of that of the features
_MEASURED, _LEAST_SPREAD = 10_000, 0.1


class Row(NamedTuple):
    sample: Labelled
    item: Item

    @property
    def question(self) -> Question:
        return Question.about(self.sample.key, self.item.box and _with_margin(self.item.box))


def rows_of(reviewer: Reviewer, samples: Sequence[Labelled], files: PredictedFiles, outcome: Outcome) -> list[Row]:
    if not reviewer.has_boxes:
        return [Row(sample, item) for sample in samples for item in reviewer.items(sample.label, None)]
    by_key = defaultdict(list)
    for sample in samples:
        by_key[sample.key].append(sample)
    rows = [
        Row(sample, item)
        for question, seen in files.answers(outcome)
        for sample in by_key[question.key]
        for item in reviewer.items(sample.label, json.loads(seen.prediction))
    ]
    return sorted(rows, key=lambda row: row.sample.key)


def sample_features(rows: Sequence[Row], files: PredictedFiles, outcome: Outcome) -> NDArray[np.float16]:
    features = _Features(rows)
    features.take(files.answers(outcome))
    return features.values


def box_features(rows: Sequence[Row], files: PredictedFiles, observer: Bundle) -> NDArray[np.float16]:
    """They are stored by file and place, so only a box that is new or has moved is looked at."""
    stored, features = StoredPredictions(files.workspace, observer), _Features(rows)
    features.take(stored.scan(list(features.lacking)))
    new = {question: rows[places[0]].sample for question, places in features.lacking.items()}
    crops = _crops(new, files, observer.task.recipe.data.size)
    if new:
        with progress.Bar("Looking at boxes", len(new), "boxes") as bar, closing(stored.predict(crops)) as answers:
            for question, seen in answers:
                assert isinstance(seen, Seen), "pixels are never unreadable"
                features.take([(question, seen)])
                bar.advance()
    return _with_sizes(features.values, rows) if rows else features.values


class _Features:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.values = np.empty((len(rows), 0), np.float16)
        self.lacking: dict[Question, list[int]] = {}
        for place, row in enumerate(rows):
            self.lacking.setdefault(row.question, []).append(place)

    def take(self, answers: Iterable[tuple[Question, Seen]]) -> None:
        for question, seen in answers:
            if places := self.lacking.pop(question, None):
                if not self.values.size:
                    self.values = np.empty((len(self.values), len(seen.features)), np.float16)
                self.values[places] = seen.features


def _with_sizes(features: NDArray[np.float16], rows: Sequence[Row]) -> NDArray[np.float16]:
    """All crops are made one size, so two more columns tell the boxes' own."""
    corners = np.array([row.item.box for row in rows], float)
    sizes = np.log1p(corners[:, 2:] - corners[:, :2])
    variance = features[:: 1 + len(features) // _MEASURED].astype(np.float32).var(0).sum()
    scale = np.sqrt(_SIZES_VARIANCE * variance / 2) / sizes.std(0).clip(_LEAST_SPREAD)
    return np.concatenate([features, ((sizes - sizes.mean(0)) * scale).astype(np.float16)], 1)


def _with_margin(box: Corners) -> list[int]:
    near, far = np.reshape(box, (2, 2))
    margin = _MARGIN * (far - near)
    return [*map(int, np.floor(near - margin).clip(0)), *map(int, np.ceil(far + margin))]


def _crops(wanted: Mapping[Question, Labelled], files: PredictedFiles, side: int) -> Iterator[tuple[Question, Pixels]]:
    """Those of one file follow each other."""
    key, image = None, Image.Image()
    for question, sample in wanted.items():
        if key != sample.key:
            key, image = sample.key, Image.fromarray(read_image(read_again(files, sample.entries[0])))
        width, height = image.size
        region = np.minimum(json.loads(question.extra), (width - 1, height - 1, width, height)).tolist()
        yield question, np.array(image.resize((side, side), Image.Resampling.BILINEAR, tuple(region)))
