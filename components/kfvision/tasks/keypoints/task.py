"""Keypoints' half of the protocol that needs no torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, Label, Source
from kfvision.errors import printable
from kfvision.tasks.keypoints.boxes import Box, Boxes
from kfvision.tasks.keypoints.config import KeypointsRecipe
from kfvision.tasks.keypoints.skeleton import define_skeleton, model_sigmas, posed
from kfvision.tasks.objects.annotations import Object
from kfvision.tasks.objects.average_precision import AT_50, AT_75, CONFIDENT, Detections, Rules, Truths, match
from kfvision.tasks.objects.task import LABEL_COLOUR, Canvas, ObjectTask, find_annotations
from kfvision.tasks.protocol import Method, Prediction

# MERGED: Object keypoint similarity, and one image's persons against its labels. Joints are matched by name.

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


# MERGED: Joints that can be given without looking: the mean pose, put into each box.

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

    return lambda sample: {"persons": [person(box) for box in sample.extra or ()]}


# MERGED: (the main part)


class Keypoints(ObjectTask):
    recipe: KeypointsRecipe
    recipe_type = KeypointsRecipe
    metric_names = ("ap", "ap50", "ap75", "ap_medium", "ap_large", "ar", "ar50", "ar75", "ar_medium", "ar_large")
    rules = RULES
    recall_names = ("ar", None, slice(None)), ("ar50", None, AT_50), ("ar75", None, AT_75)
    extra_input = Boxes()

    agree = staticmethod(agree)

    def find_files(self, source: Source) -> Found:
        found = find_annotations(source, wants_joints=True)
        skeleton = define_skeleton(found, self.recipe.data, printable(source.store.uri))
        found.defined = skeleton | {"category_ids": found.used_category_ids()}
        return found

    def classes_in(self, label: Label) -> Sequence[str]:
        return [one["label"] for one in posed(label)]

    def stored_short_side(self) -> int:
        return self.recipe.data.stored_size or 4 * self.recipe.data.size

    def count_items(self, labels: Iterable[Label]) -> Sequence[int]:
        return [len(posed(label)) for label in labels]

    def score(self, prediction: Prediction, label: Label) -> dict[str, Any]:
        return score(prediction, label, model_sigmas(self.recipe.data))

    def baseline(self, training: Sequence[Sample]) -> Callable[[Sample], Prediction]:
        return mean_pose(training, list(model_sigmas(self.recipe.data)))

    def describe(self, prediction: Prediction) -> str:
        return ", ".join(f"{one['label']} {one['score']:.2f}" for one in prediction["persons"]) or "nothing"

    def draw(self, image: Image, prediction: Prediction, label: Label) -> None:
        canvas, limbs = Canvas(image), self.recipe.data.limbs
        for one in posed(label) if label else ():
            canvas.skeleton(one["joints"], limbs, LABEL_COLOUR)
        for one in prediction["persons"]:
            if label or one["score"] >= CONFIDENT:
                canvas.skeleton({name: at for name, at in one["joints"].items() if at[2] > CONFIDENT / 2}, limbs, None)

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.keypoints.method import KeypointsMethod

        return KeypointsMethod(self.recipe, classes)
