"""Keypoints' half of the protocol that needs no torch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from PIL.Image import Image

from kfvision.datasets.samples import Box, Sample
from kfvision.datasets.source import Found, Label, Source
from kfvision.errors import printable
from kfvision.tasks.keypoints import metric
from kfvision.tasks.keypoints.baseline import mean_pose
from kfvision.tasks.keypoints.config import KeypointsRecipe
from kfvision.tasks.keypoints.skeleton import define_skeleton, model_sigmas, posed
from kfvision.tasks.objects.drawing import LABEL_COLOUR, Canvas
from kfvision.tasks.objects.formats import find_annotations
from kfvision.tasks.objects.matching import AT_50, AT_75, CONFIDENT
from kfvision.tasks.objects.task import ObjectTask
from kfvision.tasks.protocol import Method, Prediction


class Keypoints(ObjectTask):
    recipe: KeypointsRecipe
    recipe_type = KeypointsRecipe
    metric_names = ("ap", "ap50", "ap75", "ap_medium", "ap_large", "ar", "ar50", "ar75", "ar_medium", "ar_large")
    rules = metric.RULES
    recall_names = ("ar", None, slice(None)), ("ar50", None, AT_50), ("ar75", None, AT_75)
    takes_boxes = True

    agree = staticmethod(metric.agree)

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

    def boxes_of(self, label: Label) -> list[Box]:
        return [{"label": one["label"], "box": one["box"]} for one in posed(label)]

    def score(self, prediction: Prediction, label: Label) -> dict[str, Any]:
        return metric.score(prediction, label, model_sigmas(self.recipe.data))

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
