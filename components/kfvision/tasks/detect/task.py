"""Detection's `Task`: the half of it that needs no torch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, Label, Source
from kfvision.models.hub_checkpoint import check_is_installed, find_checkpoint, is_hub_detector
from kfvision.storage import Store
from kfvision.tasks.detect.boxes import areas_of, corners_of, overlaps, trained_objects
from kfvision.tasks.detect.keys import DetectRecipe
from kfvision.tasks.detect.limits import check_objects_fit, note_small_boxes
from kfvision.tasks.detect.original import SALIENCE_DETR
from kfvision.tasks.objects.average_precision import AT_50, CONFIDENT, DETECTION, Detections, Rules, Truths, match
from kfvision.tasks.objects.formats import find_annotations
from kfvision.tasks.objects.task import LABEL_COLOUR, Canvas, ObjectTask, colour_of
from kfvision.tasks.prelabeller import Prelabeller
from kfvision.tasks.protocol import Method, Prediction
from kfvision.tasks.reviewer import Reviewer

_RULES = Rules({"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}, 100)

_COMPARED = 10  # boxes, where two predictions must agree

_LARGEST_JPEG = 65_500  # pixels on a side

_MOST_CLASSES, _MOST_GUESSES = 100, 300
_MOST_COMPARED = 600  # boxes of a class, each with each

_ASPECT_EDGES = 2 ** (np.arange(-3, 4) / 3)


class Detect(ObjectTask):
    recipe: DetectRecipe
    recipe_type = DetectRecipe
    original = SALIENCE_DETR
    metric_names = (
        *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
        *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
    )
    rules = _RULES
    recall_names = tuple((f"ar{most}", most, slice(None)) for most in (1, 10, 100))
    makes_claims = has_default_threshold = True
    nominal_classes = 91  # COCO's ids, with their gaps
    not_deterministic_on_cuda = "the backward pass of grid_sample"

    def __init__(self, recipe: DetectRecipe) -> None:
        super().__init__(recipe)
        if is_hub_detector(recipe.model.name):
            self.requirements = ("transformers",)
        if recipe.data.tile:
            self.files_at_once = 1

    @property
    def is_pinned(self) -> bool:
        model = self.recipe.model
        found = model.checkpoint and (model.checkpoint.name, model.checkpoint.revision)
        return not is_hub_detector(model.name) or found == (model.name, model.revision)

    def pinned(self, weights: Store) -> Self:
        if self.is_pinned:
            return self
        model = self.recipe.model
        checkpoint = find_checkpoint(model.name, model.revision, weights)
        model = model.model_copy(update={"revision": checkpoint.revision, "checkpoint": checkpoint})
        return type(self)(self.recipe.model_copy(update={"model": model}))

    def loss_names(self) -> Sequence[str]:
        model = self.recipe.model
        if is_hub_detector(model.name):
            return ("class", "boxes") if model.checkpoint and model.checkpoint.has_background else ("detection",)
        kinds = ("", "denoising_") if self.recipe.loss.denoising else ("",)
        return (*(kind + name for kind in kinds for name in ("class", "l1", "giou")), "salience")

    def score(self, prediction: Prediction, label: Label) -> dict[str, Any]:
        found, objects = prediction["boxes"], label["objects"]
        boxes, true_boxes, is_crowd = corners_of(found), corners_of(objects), ["crowd" in one for one in objects]
        areas = np.array([one.get("area", own) for one, own in zip(objects, areas_of(true_boxes), strict=True)], float)
        detections = Detections(
            [one["label"] for one in found], np.array([one["score"] for one in found], float), areas_of(boxes)
        )
        is_ignored = ["crowd" in one or "difficult" in one for one in objects]
        truths = Truths([one["label"] for one in objects], areas, is_crowd, is_ignored)
        return match(detections, truths, lambda chosen: overlaps(boxes[chosen], true_boxes, is_crowd), _RULES)

    def claims(self, prediction: Prediction) -> Sequence[dict[str, Any]]:
        return list(prediction["boxes"])

    def judge(self, prediction: Prediction, label: Label) -> Sequence[tuple[float, bool]]:
        """As AP50 does."""
        found = np.frombuffer(self.score(prediction, label)["detections"], DETECTION)
        counted = found[found["ignored"] >> AT_50 & 1 == 0]
        return list(zip(counted["score"].tolist(), (counted["hits"] >> AT_50 & 1 == 1).tolist(), strict=True))

    def agree(self, ours: Prediction, theirs: Prediction) -> bool:
        """Rounding can reorder the queries, so most of the best boxes must only be found again."""
        best, others = ours["boxes"][:_COMPARED], theirs["boxes"]
        is_near = overlaps(corners_of(best), corners_of(others)) > 0.9
        found_again = [
            any(
                (near or one["box"] == other["box"])
                and one["label"] == other["label"]
                and abs(one["score"] - other["score"]) < 0.02
                for other, near in zip(others, row, strict=True)
            )
            for one, row in zip(best, is_near, strict=True)
        ]
        return len(ours["boxes"]) == len(others) and 2 * sum(found_again) >= len(best)

    def find_files(self, source: Source) -> Found:
        found = find_annotations(source, wants_joints=False, missing_labels=self.recipe.data.missing_labels)
        found.defined = {"category_ids": found.used_category_ids()}
        return found

    def classes_in(self, label: Label) -> Sequence[str]:
        return [one["label"] for one in trained_objects(label)]

    def check_samples(self, samples: Iterable[tuple[str, Sample]]) -> None:
        check_objects_fit(self.recipe, samples)

    def advise(self, samples: Iterable[tuple[Label, tuple[int, int]]]) -> Sequence[str]:
        return note_small_boxes(self.recipe.data, samples)

    def stored_short_side(self) -> int:
        data = self.recipe.data
        return data.stored_size or (_LARGEST_JPEG if data.tile else data.size * 3 // 2)

    def stored_sides(self) -> tuple[int, int]:
        return (self.stored_short_side(), _LARGEST_JPEG) if self.recipe.data.tile else super().stored_sides()

    def count_items(self, labels: Iterable[Label]) -> Sequence[int] | None:
        return None if self.recipe.data.train_on_empty else [int(bool(self.classes_in(label))) for label in labels]

    def training_items(self, dataset: Dataset) -> Sequence[int] | None:
        """With tiles, an epoch has each tile once."""
        tiling = self.recipe.data.tiling
        if not tiling:
            return super().training_items(dataset)
        sizes = dataset.split("train").source_sizes().tolist()
        if self.recipe.data.train_on_empty:
            return [tiling.count(size) for size in sizes]
        boxes = (corners_of(trained_objects(label)) for label in dataset.labels_of("train"))
        return [int(np.count_nonzero(tiling.centres_in_each(*one))) for one in zip(boxes, sizes, strict=True)]

    def batch_groups(self, source_sizes: Callable[[], NDArray[Any]]) -> NDArray[np.int64] | None:
        data = self.recipe.data
        if not data.group_by_aspect:
            return None
        heights, widths = (np.minimum(source_sizes(), data.tile) if data.tile else source_sizes()).T
        return np.asarray(np.searchsorted(_ASPECT_EDGES, widths / heights, "right"))

    def baseline(self, training: Sequence[Sample]) -> Callable[[Sample], Prediction]:
        """Boxes where each common class usually is."""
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
            return {
                "boxes": [{"label": name, "score": score, "box": (box * sides).tolist()} for score, name, box in best]
            }

        return predict

    def describe(self, prediction: Prediction) -> str:
        counts = Counter(one["label"] for one in prediction["boxes"] if _is_shown(one))
        return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"

    def draw(self, image: Image, prediction: Prediction, label: Label) -> None:
        canvas = Canvas(image)
        if label:
            for one in label["objects"]:
                canvas.box(one["box"], LABEL_COLOUR)
        for one in reversed(prediction["boxes"]):
            if _is_shown(one):
                canvas.box(one["box"], colour_of(one["label"]), f"{one['label']} {one['score']:.2f}")

    def reviewer(self) -> Reviewer:
        from kfvision.tasks.detect.reviewer import BoxReviewer

        return BoxReviewer(self)

    def prelabeller(self) -> Prelabeller:
        from kfvision.tasks.detect.prelabeller import BoxPrelabeller

        return BoxPrelabeller(self)

    def method(self, classes: Sequence[str]) -> Method:
        if is_hub_detector(self.recipe.model.name):
            check_is_installed(self.recipe.model.name)
            from kfvision.tasks.detect.hub_method import HubMethod

            return HubMethod(self.recipe, classes)
        from kfvision.tasks.detect.method import DetectMethod

        return DetectMethod(self.recipe, classes)


def _is_shown(box: dict[str, Any]) -> bool:
    return bool(box.get("accepted", box["score"] >= CONFIDENT))


def _clusters(boxes: NDArray[np.float64]) -> Iterator[tuple[float, NDArray[np.float64]]]:
    """The share of the boxes in each cluster and its median box, from the largest cluster."""
    boxes = np.random.default_rng(0).permutation(boxes)[:_MOST_COMPARED]
    is_near = overlaps(boxes, boxes) >= 0.5
    is_left, neighbours = np.ones(len(boxes), bool), is_near.sum(1)
    while neighbours.any():
        members = is_near[neighbours.argmax()] & is_left
        yield float(members.mean()), np.median(boxes[members], 0)
        is_left &= ~members
        neighbours -= is_near[:, members].sum(1)
