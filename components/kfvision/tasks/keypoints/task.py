"""The recipe keys of keypoints, and its `Task`: the half of it that needs no torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, Label, Source
from kfvision.errors import printable
from kfvision.recipe.schema import (
    LossSection,
    ModelSection,
    Names,
    Section,
    Share,
    Side,
    UnmixedRecipe,
    as_list,
)
from kfvision.tasks.keypoints.boxes import Box, Boxes
from kfvision.tasks.keypoints.original import FASTPOSE
from kfvision.tasks.keypoints.skeleton import define_skeleton, model_sigmas, posed
from kfvision.tasks.objects.annotations import Object
from kfvision.tasks.objects.average_precision import AT_50, AT_75, CONFIDENT, Detections, Rules, Truths, match
from kfvision.tasks.objects.formats import find_annotations
from kfvision.tasks.objects.task import LABEL_COLOUR, Canvas, ObjectData, ObjectTask
from kfvision.tasks.prelabeller import Prelabeller
from kfvision.tasks.protocol import Method, Prediction

_CropSide = Annotated[int, Field(ge=32, le=8192, multiple_of=32)]
_Pairs = tuple[tuple[str, str], ...]

_RULES = Rules({"all": (0, 1e10), "medium": (32**2, 96**2), "large": (96**2, 1e10)}, 20)

_AREA_OF_BOX = 0.53  # where a label has no area, the share of its box that COCO's persons fill

_MOST_DRAWN_POSES = 100

_MIDDLE = 0.5, 0.5  # of a box, for a joint that the baseline has never seen


class KeypointsModel(ModelSection):
    name: str = Field(description="The backbone: a convolutional timm model.")
    squeeze_excite: bool = Field(False, description="Add a gate to the first block of each stage of a ResNet.")
    normalisation: Literal["backbone", "alphapose"] = Field(
        "backbone", description="Of the colours: timm's for the backbone, or that of AlphaPose's checkpoints."
    )
    flip_test: bool = Field(
        True, description="Average each prediction with the mirrored crop's, if the pairs are known."
    )


class KeypointsData(ObjectData):
    size: _CropSide = Field(256, description="The height of a crop.")
    width: _CropSide = Field(192, description="The width of a crop.")
    stored_size: Side | None = Field(None, description="The whole image's short side in shards. Empty: 4 times size.")
    joints: Names = Field((), description="The joints' names, in order. Empty: those of the annotations.")
    pixel_indices: bool = Field(
        False, description="In labels and predictions, a pixel's centre is at its index, and not half a pixel further."
    )
    flip_pairs: _Pairs | None = Field(
        None,
        description="The joints that swap in a mirror; `[]` if none do. Empty: by `flip_idx`, or by their names.",
    )
    sigmas: Annotated[tuple[PositiveFloat, ...], BeforeValidator(as_list)] = Field(
        (), description="OKS's tolerance for each joint, or one for all. Empty: COCO's for its joints, else 0.05."
    )
    limbs: _Pairs = Field((), description="The joints that are drawn joined. Empty: those of the annotations.")
    category_ids: dict[str, int] = Field({}, description="Set from the annotations: each class's id there.")


class Augment(Section):
    flip: bool = Field(True, description="Mirror half of the samples.")
    scale: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.3, description="The deviation of a crop's size, and its limit."
    )
    rotation: NonNegativeFloat = Field(
        40, description="The deviation of its angle, in degrees. The limit is twice that."
    )
    rotated: Share = Field(0.6, description="The share of the crops that are rotated.")


class KeypointsLoss(LossSection):
    sigma: PositiveFloat = Field(2, description="Of a target's Gaussian, in cells of the heat map.")
    exact_peaks: bool = Field(
        False, description="Centre it on the joint, and not on the nearest cell. Small crops gain."
    )


class KeypointsRecipe(UnmixedRecipe):
    model: KeypointsModel
    data: KeypointsData = KeypointsData()
    loss: KeypointsLoss = KeypointsLoss()
    augment: Augment = Augment()


class Keypoints(ObjectTask):
    recipe: KeypointsRecipe
    recipe_type = KeypointsRecipe
    original = FASTPOSE
    metric_names = ("ap", "ap50", "ap75", "ap_medium", "ap_large", "ar", "ar50", "ar75", "ar_medium", "ar_large")
    rules = _RULES
    recall_names = ("ar", None, slice(None)), ("ar50", None, AT_50), ("ar75", None, AT_75)
    extra_input = Boxes()

    def loss_names(self) -> Sequence[str]:
        return ("heatmaps",)

    def agree(self, ours: Prediction, theirs: Prediction) -> bool:
        """Rounding can move a flat map's peak far, or drop one of two like poses, but not change a peak's height."""
        others = {tuple(one["box"]): one["joints"] for one in theirs["persons"]}
        pairs = [
            (joint, others[tuple(one["box"])][name])
            for one in ours["persons"]
            if tuple(one["box"]) in others
            for name, joint in one["joints"].items()
        ]
        are_as_high = all(abs(one[2] - other[2]) < 0.01 for one, other in pairs)
        stayed = sum(math.dist(one[:2], other[:2]) < 0.1 for one, other in pairs)
        return are_as_high and 2 * stayed >= len(pairs) and bool(pairs) == bool(ours["persons"] or others)

    def find_files(self, source: Source) -> Found:
        data = self.recipe.data
        found = find_annotations(source, wants_joints=True, missing_labels=data.missing_labels)
        skeleton = define_skeleton(found, data, printable(source.store.uri))
        found.defined = skeleton | {"category_ids": found.used_category_ids()}
        return found

    def classes_in(self, label: Label) -> Sequence[str]:
        return [one["label"] for one in posed(label)]

    def stored_short_side(self) -> int:
        return self.recipe.data.stored_size or 4 * self.recipe.data.size

    def count_items(self, labels: Iterable[Label]) -> Sequence[int]:
        return [len(posed(label)) for label in labels]

    def score(self, prediction: Prediction, label: Label) -> dict[str, Any]:
        """Joints are matched by name, and a label's carry their own sigmas. The model's serve where it has none."""
        persons, objects = prediction["persons"], label["objects"]
        names = list(persons[0]["joints"]) if persons else []
        points = np.array([[one["joints"][name][:2] for name in names] for one in persons], float).reshape(
            len(persons), len(names), 2
        )
        spans = np.ptp(points, axis=1).prod(1) if persons else np.zeros(0)
        areas, is_crowd = np.array(list(map(_area, objects)), float), ["crowd" in one for one in objects]
        by_joint = model_sigmas(self.recipe.data)
        sigmas = [by_joint[name] for name in names]
        found = Detections([one["label"] for one in persons], np.array([one["score"] for one in persons], float), spans)
        is_ignored = ["crowd" in one or not one["joints"] for one in objects]
        truths = Truths([one["label"] for one in objects], areas, is_crowd, is_ignored)
        return match(found, truths, lambda chosen: _overlaps(points[chosen], names, objects, areas, sigmas), _RULES)

    def baseline(self, training: Sequence[Sample]) -> Callable[[Sample], Prediction]:
        """The mean pose, put into each box."""
        joints = list(model_sigmas(self.recipe.data))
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

    def describe(self, prediction: Prediction) -> str:
        return ", ".join(f"{one['label']} {one['score']:.2f}" for one in prediction["persons"]) or "nothing"

    def draw(self, image: Image, prediction: Prediction, label: Label) -> None:
        canvas, limbs = Canvas(image), self.recipe.data.limbs
        if label:
            for one in posed(label):
                canvas.skeleton(one["joints"], limbs, LABEL_COLOUR)
        for one in prediction["persons"]:
            if label or one["score"] >= CONFIDENT:
                canvas.skeleton({name: at for name, at in one["joints"].items() if at[2] > CONFIDENT / 2}, limbs, None)

    def label_picture(self, image: Image, label: Label, scale: float) -> Image:
        canvas = Canvas(super().label_picture(image, label, scale))
        for one in posed(label)[:_MOST_DRAWN_POSES]:
            joints = {name: (x * scale, y * scale) for name, (x, y, *_) in one["joints"].items()}
            canvas.skeleton(joints, self.recipe.data.limbs, None)
        return image

    def prelabeller(self) -> Prelabeller:
        from kfvision.tasks.keypoints.prelabeller import JointPrelabeller

        return JointPrelabeller(self)

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.keypoints.method import KeypointsMethod

        return KeypointsMethod(self.recipe, classes)


def similarities(squared_distances: NDArray[np.float64], areas: Any, sigmas: Any) -> NDArray[np.float64]:
    """Each joint's term of the object keypoint similarity (OKS)."""
    return np.asarray(np.exp(-squared_distances / (2 * np.asarray(sigmas)) ** 2 / (areas + np.spacing(1)) / 2))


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
