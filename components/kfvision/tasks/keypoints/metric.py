"""Object keypoint similarity, and one image's persons against its labels. Joints are matched by name."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfvision.datasets.source import Label
from kfvision.tasks.objects.annotations import Object
from kfvision.tasks.objects.matching import Detections, Rules, Truths, match
from kfvision.tasks.protocol import Prediction

RULES = Rules({"all": (0, 1e10), "medium": (32**2, 96**2), "large": (96**2, 1e10)}, 20)

_AREA_OF_BOX = 0.53  # where a label has no area, the share of its box that COCO's persons fill


def similarities(squared_distances: NDArray[np.float64], areas: Any, sigmas: Any) -> NDArray[np.float64]:
    return np.asarray(np.exp(-squared_distances / (2 * np.asarray(sigmas)) ** 2 / (areas + np.spacing(1)) / 2))


def score(prediction: Prediction, label: Label, model_sigmas: dict[str, float]) -> dict[str, Any]:
    """A label's joints carry their own sigmas. `model_sigmas` serve only for a person who has no labelled joint."""
    persons, objects = prediction["persons"], label["objects"]
    names = list(persons[0]["joints"]) if persons else []
    points = np.array([[one["joints"][name][:2] for name in names] for one in persons], float).reshape(
        len(persons), len(names), 2
    )
    spans = np.ptp(points, axis=1).prod(1) if persons else np.zeros(0)
    areas, is_crowd = np.array(list(map(_area, objects)), float), ["crowd" in one for one in objects]
    sigmas = [model_sigmas[name] for name in names]
    found = Detections([one["label"] for one in persons], np.array([one["score"] for one in persons], float), spans)
    is_ignored = ["crowd" in one or not one["joints"] for one in objects]
    truths = Truths([one["label"] for one in objects], areas, is_crowd, is_ignored)
    return match(found, truths, lambda chosen: _overlaps(points[chosen], names, objects, areas, sigmas), RULES)


def agree(ours: Prediction, theirs: Prediction) -> bool:
    """Rounding can move a flat map's peak far, or drop one of two like poses. It cannot change how high a peak is."""
    others = {tuple(one["box"]): one["joints"] for one in theirs["persons"]}
    pairs = [
        (joint, others[box][name])
        for one in ours["persons"]
        if (box := tuple(one["box"])) in others
        for name, joint in one["joints"].items()
    ]
    are_as_high = all(abs(one[2] - other[2]) < 0.01 for one, other in pairs)
    stayed = sum(math.dist(one[:2], other[:2]) < 0.1 for one, other in pairs)
    return are_as_high and 2 * stayed >= len(pairs) and bool(pairs) == bool(ours["persons"] or others)


def _area(one: Object) -> float:
    left, top, right, bottom = one["box"]
    return float(one.get("area", _AREA_OF_BOX * (right - left) * (bottom - top)))


def _overlaps(
    points: NDArray[np.float64],
    names: list[str],
    objects: Sequence[Object],
    areas: NDArray[np.float64],
    sigmas: list[float],
) -> NDArray[np.float64]:
    overlaps, places = np.zeros((len(points), len(objects))), {name: at for at, name in enumerate(names)}
    for at, one in enumerate(objects):
        if known := [name for name in one["joints"] if name in places]:  # a joint that the model lacks is a miss
            truth = np.array([one["joints"][name] for name in known])
            distances = ((points[:, [places[name] for name in known]] - truth[:, :2]) ** 2).sum(2)
            overlaps[:, at] = similarities(distances, areas[at], truth[:, 3]).sum(1) / len(one["joints"])
        elif not one["joints"]:  # as pycocotools: the distance from a box of three times its sides
            low, high = np.reshape(one["box"], (2, 2))
            outside = np.maximum(0, 2 * low - high - points) + np.maximum(0, points - (2 * high - low))
            overlaps[:, at] = similarities((outside**2).sum(2), areas[at], sigmas).mean(1)
    return overlaps
