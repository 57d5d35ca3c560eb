"""Classification's half of the protocol that needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from kfvision.errors import InputError
from kfvision.recipe.schema import Recipe
from kfvision.tasks.classify import formats, metric
from kfvision.tasks.classify.config import ClassifyRecipe

if TYPE_CHECKING:
    from kfvision.tasks.protocol import Method, Prediction

_MAX_STORED_ASPECT = 8  # a longer strip is shrunk further


class Classify:
    recipe_type: ClassVar[type[Recipe]] = ClassifyRecipe
    main_metric: ClassVar[str] = "top1"
    nominal_classes: ClassVar[int] = 1000

    find_files = staticmethod(formats.find_class_folders)
    score = staticmethod(metric.score)
    metrics = staticmethod(metric.metrics)
    class_metrics = staticmethod(metric.class_metrics)

    def __init__(self, recipe: ClassifyRecipe) -> None:
        self.recipe = recipe

    def classes_in(self, label: str) -> Sequence[str]:
        return (label,)

    def check_classes(self, classes: Sequence[str], where: str) -> None:
        if len(classes) < 2:
            raise InputError(
                f"{where} has only one class, '{classes[0]}', and a classifier needs at least two. "
                f"Add a folder for each other class. If the class folders lie in '{classes[0]}', give that folder."
            )

    def merge_labels(self, labels: Sequence[str]) -> str | None:
        return labels[0] if len(set(labels)) == 1 else None

    def stored_sides(self) -> tuple[int, int]:
        short_side = self.recipe.data.stored_size or self.recipe.data.size_before_crop
        return short_side, short_side * _MAX_STORED_ASPECT

    def describe(self, prediction: Prediction) -> str:
        return f"{prediction['label']}\t{prediction['score']:.4f}"

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.classify.method import ClassifyMethod

        return ClassifyMethod(self.recipe, classes)


if TYPE_CHECKING:
    from kfvision.tasks.protocol import Task

    _conforms: type[Task] = Classify
