"""Joints that can be given without looking: the mean pose, put into each box."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from kfvision.datasets.samples import Box, Sample
from kfvision.tasks.keypoints.skeleton import posed
from kfvision.tasks.protocol import Prediction

_MIDDLE = 0.5, 0.5


def mean_pose(training: Sequence[Sample], joints: Sequence[str]) -> Callable[[Sample], Prediction]:
    places = defaultdict(list)  # by class and joint, as shares of the box
    for sample in training:
        for one in posed(sample.label):
            left, top, right, bottom = one["box"]
            for name, (x, y, *_) in one["joints"].items():
                places[one["label"], name].append(((x - left) / (right - left), (y - top) / (bottom - top)))
    means = {key: np.mean(seen, 0).tolist() for key, seen in places.items()}

    def person(box: Box) -> Prediction:
        label, (left, top, right, bottom) = box.get("label", ""), box["box"]
        shares = {name: means.get((label, name), _MIDDLE) for name in joints}
        pose = {name: [left + x * (right - left), top + y * (bottom - top), 1.0] for name, (x, y) in shares.items()}
        return {"label": label, "score": box.get("score", 1.0), "box": box["box"], "joints": pose}

    return lambda sample: {"persons": [person(box) for box in sample.boxes or ()]}
