"""Boxes that can be given without looking: where each common class usually is."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kfvision.datasets.samples import Sample
from kfvision.tasks.detect.metric import overlaps
from kfvision.tasks.protocol import Prediction

_MOST_CLASSES, _MOST_GUESSES = 100, 300
_MOST_COMPARED = 600  # boxes of a class, each with each


def typical_boxes(training: Sequence[Sample]) -> Callable[[Sample], Prediction]:
    by_class = defaultdict(list)
    for sample in training:
        height, width = sample.source_size
        for one in sample.label["objects"]:
            if "crowd" not in one:
                left, top, right, bottom = one["box"]
                by_class[one["label"]].append((left / width, top / height, right / width, bottom / height))
    commonest = sorted(by_class, key=lambda name: (-len(by_class[name]), name))[:_MOST_CLASSES]
    guesses = [
        (min(1.0, share * len(by_class[name]) / len(training)), name, box)
        for name in commonest
        for share, box in _clusters(np.array(by_class[name]))
    ]
    best = sorted(guesses, key=lambda guess: -guess[0])[:_MOST_GUESSES]

    def predict(sample: Sample) -> Prediction:
        sides = sample.source_size[::-1] * 2
        return {"boxes": [{"label": name, "score": score, "box": (box * sides).tolist()} for score, name, box in best]}

    return predict


def _clusters(boxes: NDArray[np.float64]) -> Iterator[tuple[float, NDArray[np.float64]]]:
    """The share of the boxes in each cluster and its median box, from the largest cluster."""
    boxes = np.random.default_rng(0).permutation(boxes)[:_MOST_COMPARED]
    is_near = overlaps(boxes, boxes, [False] * len(boxes)) >= 0.5
    is_left, neighbours = np.ones(len(boxes), bool), is_near.sum(1)
    while neighbours.any():
        members = is_near[neighbours.argmax()] & is_left
        yield float(members.mean()), np.median(boxes[members], 0)
        is_left &= ~members
        neighbours -= is_near[:, members].sum(1)
