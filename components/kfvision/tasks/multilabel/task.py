"""The recipe keys of multi-label classification, and its `Task`: the half of it that needs no torch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError
from kfvision.recipe.schema import LossSection, NotInId, as_list
from kfvision.tasks.classify.task import Augment, ClassifyData, SingleLabelTask, WholeImageRecipe, as_delimiter
from kfvision.tasks.multilabel import formats
from kfvision.tasks.multilabel.metrics import by_class, resampled_mean
from kfvision.tasks.objects.task import ObjectData, ObjectTask
from kfvision.tasks.prelabeller import Prelabeller
from kfvision.tasks.protocol import Method, Prediction, Task, mean_of_known
from kfvision.tasks.reviewer import Reviewer

LOSS = "binary_cross_entropy"

_CLASS_FIGURES = {"map": "ap", "macro_f1": "f1"}
_ROUNDING = 0.02  # of a score, between two devices


def _as_separator(text: str) -> str:
    return "none" if text.lower() == "none" else as_delimiter(text)


class MultilabelData(ClassifyData, ObjectData):
    crop_share: Annotated[float, Field(ge=0.25, le=1)] = Field(
        1, description="The central share of each side that evaluation and prediction see, resized to a square."
    )
    label_columns: NotInId[Annotated[tuple[str | int, ...], BeforeValidator(as_list)]] = Field(
        (), description="The names or numbers of several columns of classes, or of 0 and 1. Empty: they are found."
    )
    label_separator: NotInId[Annotated[str, AfterValidator(_as_separator)] | None] = Field(
        None, description="Between the classes in one cell: one character, `space`, or `none`. Empty: it is found."
    )


class MultilabelAugment(Augment):
    min_area: Annotated[float, Field(gt=0, le=1)] = Field(0.8, description="The least share of the area in a crop.")
    max_aspect: Annotated[float, Field(ge=1)] = Field(
        4 / 3, description="The most that a crop is wider or taller than the image's own shape."
    )


class MultilabelLoss(LossSection):
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = Field(
        0, description="The share of the way by which each target moves to one half."
    )


class MultilabelRecipe(WholeImageRecipe):
    data: MultilabelData = MultilabelData()
    loss: MultilabelLoss = MultilabelLoss()
    augment: MultilabelAugment = MultilabelAugment()


class Multilabel(Task):
    recipe: MultilabelRecipe
    recipe_type = MultilabelRecipe
    reading_keys = (
        *SingleLabelTask.reading_keys,
        *ObjectTask.reading_keys,
        "data.label_columns",
        "data.label_separator",
    )
    metric_names = tuple(_CLASS_FIGURES)
    class_metric, balanced_metric = "ap", "map"
    makes_claims = True
    nominal_classes = 80

    def loss_names(self) -> Sequence[str]:
        return (LOSS,)

    def find_files(self, source: Source) -> Found:
        return formats.find_files(source, self.recipe.data)

    def classes_in(self, label: list[str]) -> Sequence[str]:
        return label

    def rename_classes(self, found: Found, new_names: Mapping[str, str | None]) -> None:
        """An image whose classes are all dropped stays, as one that shows none."""
        found.files = [
            file._replace(label=sorted(set(filter(None, (new_names.get(name, name) for name in file.label)))))
            for file in found.files
        ]

    def check_classes(self, classes: Sequence[str], where: str) -> None:
        if not classes:
            raise InputError(f"{where} has no class to train on. Check that the labels belong to these images.")

    def merge_labels(self, labels: Sequence[list[str]]) -> list[str]:
        """A file that lies in two class folders has both classes."""
        return sorted({name for label in labels for name in label})

    def stored_short_side(self) -> int:
        return self.recipe.data.stored_size or self.recipe.data.size_before_crop

    def score(self, prediction: Prediction, label: list[str]) -> dict[str, Any]:
        return {"labels": label, "predicted": _names(prediction), "scores": prediction["scores"]}

    def claims(self, prediction: Prediction) -> Sequence[dict[str, Any]]:
        return list(prediction["labels"])

    def metrics(self, scores: pa.Table) -> dict[str, float]:
        """Means over the classes that have a sample."""
        classes = self.class_metrics(scores).values()
        return {metric: mean_of_known(one[figure] for one in classes) for metric, figure in _CLASS_FIGURES.items()}

    def resampled(self, scores: pa.Table, weights: NDArray[Any], metric: str) -> NDArray[np.float64]:
        return resampled_mean(scores, weights, _CLASS_FIGURES[metric])

    def class_metrics(self, scores: pa.Table) -> dict[str, dict[str, float]]:
        return {one.name: one.figures() for one in by_class(scores)}

    def baseline(self, samples: Sequence[Sample]) -> Callable[[Sample], Prediction]:
        """The classes that most images have, and the images in a random order.

        Equal scores would be too easy to beat: any random order has a higher AP than they have, on average.
        """
        counts, random = Counter(name for sample in samples for name in sample.label), Random(0)
        usual = [name for name, count in counts.most_common() if 2 * count > len(samples)]
        labels = [{"label": name, "score": counts[name] / len(samples)} for name in usual]
        return lambda _: {"labels": labels, "scores": {name: random.random() for name in sorted(counts)}}

    def sample_quality(self, scores: pa.Table) -> list[float]:
        """The more wrong and missed classes, the worse."""
        rows = zip(scores["labels"].to_pylist(), scores["predicted"].to_pylist(), strict=True)
        return [1 - len(set(labels) ^ set(predicted)) for labels, predicted in rows]

    def agree(self, ours: Prediction, theirs: Prediction) -> bool:
        """Rounding may carry a score over its threshold, but only the higher of the two."""
        own, other = ours["scores"], theirs["scores"]
        return (
            own.keys() == other.keys()
            and all(abs(own[name] - other[name]) < _ROUNDING for name in own)
            and all(own[name] > other[name] for name in set(_names(ours)) - set(_names(theirs)))
            and all(other[name] > own[name] for name in set(_names(theirs)) - set(_names(ours)))
        )

    def describe(self, prediction: Prediction) -> str:
        accepted = (one for one in prediction["labels"] if one.get("accepted", True))
        return ", ".join(f"{one['label']} {one['score']:.2f}" for one in accepted) or "nothing"

    def describe_label(self, label: list[str]) -> str:
        return ", ".join(label) or "nothing"

    def reviewer(self) -> Reviewer:
        from kfvision.tasks.multilabel.reviewer import TagReviewer

        return TagReviewer(self)

    def prelabeller(self) -> Prelabeller:
        from kfvision.tasks.multilabel.prelabeller import TagPrelabeller

        return TagPrelabeller(self)

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.multilabel.method import MultilabelMethod

        return MultilabelMethod(self.recipe, classes)


def _names(prediction: Prediction) -> list[str]:
    return [one["label"] for one in prediction["labels"]]
