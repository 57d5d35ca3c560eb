"""Classification's recipe keys, and its `Task`: the half of it that needs no torch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, NonNegativeInt

from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError
from kfvision.recipe.schema import LabelledData, LossSection, ModelSection, NotInId, Recipe, Section, Share, Side
from kfvision.tasks.classify import formats
from kfvision.tasks.prelabeller import Prelabeller
from kfvision.tasks.protocol import Method, Prediction, Task, mean_of_known
from kfvision.tasks.reviewer import Reviewer

_Spread = Annotated[float, Field(gt=0, le=1)]


def as_delimiter(text: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}.get(text.lower(), text)
    if len(character) != 1 or character.isalnum() or character in '"\r\n\0{':
        raise ValueError("it must be one character that is no letter, digit or quote, or tab, or space")
    return character


class ClassifyModel(ModelSection):
    name: str = Field(description="A timm model, `resnet50-vd` for timm's `resnet50d`, or `module:function`.")
    trained_stages: NonNegativeInt | None = Field(
        None, description="Of a pretrained model, train only the head and this many last stages. Empty: all."
    )
    zero_head: bool = Field(False, description="Of a pretrained model, start a new last layer at zero, not at random.")
    mean_of_patches: bool = Field(
        False, description="Of a ViT with a class token, give the head the mean of the patch tokens too."
    )
    mean: tuple[Share, Share, Share] | None = Field(None, description="RGB mean, from 0 to 1. Empty: timm's.")
    std: tuple[_Spread, _Spread, _Spread] | None = Field(
        None, description="RGB standard deviation, on that scale. Empty: timm's."
    )


class ClassifyData(LabelledData):
    crop_share: Annotated[float, Field(ge=0.25, le=1)] = Field(
        0.875, description="The share of the short side that the centre crop of evaluation and prediction covers."
    )
    label_column: NotInId[str | int | None] = Field(
        None, description="The name or number of a label file's column of classes. Empty: found by its usual names."
    )
    path_column: NotInId[str | int | None] = Field(
        None, description="That of its column of files. Empty: the column whose cells name them."
    )
    split_column: NotInId[str | int | None] = Field(
        None, description="That of its column of splits, or `none`. Empty: found by its usual names, or its values."
    )
    group_column: NotInId[str | int | None] = Field(
        None, description="That of its column of groups, or `none`. Empty: the column `group`, if there is one."
    )
    delimiter: NotInId[Annotated[str, AfterValidator(as_delimiter)] | None] = Field(
        None, description="Between a label file's cells: one character, `tab` or `space`. Empty: it is found."
    )
    stored_size: Side | None = Field(None, description="The short side in shards. Empty: size / crop_share.")

    @property
    def size_before_crop(self) -> int:
        return math.floor(self.size / self.crop_share)


class Augment(Section):
    min_area: Annotated[float, Field(gt=0, le=1)] = Field(0.08, description="The least share of the area in a crop.")
    max_aspect: Annotated[float, Field(ge=1)] = Field(4 / 3, description="The most that a crop is wider or taller.")
    flip: bool = Field(True, description="Mirror half of the crops.")
    size_share: Annotated[float, Field(ge=0.25, le=1)] = Field(
        1, description="The side of training crops, as a share of `data.size`, for timm models that take any size."
    )
    drop_patches: Annotated[float, Field(ge=0, lt=1)] = Field(
        0, description="The share of a crop's patches that a ViT leaves out in training, which saves as much time."
    )


class ClassifyLoss(LossSection):
    name: Literal["cross_entropy", "binary_cross_entropy"] = Field("cross_entropy", description="The loss.")
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = Field(
        0, description="The share of each target that is spread over all classes."
    )


class WholeImageRecipe(Recipe):
    model: ClassifyModel
    data: ClassifyData = ClassifyData()
    augment: Augment = Augment()


class ClassifyRecipe(WholeImageRecipe):
    loss: ClassifyLoss = ClassifyLoss()


class SingleLabelTask(Task):
    """The members of `Task` for any task that gives one class to a sample."""

    mean_metrics = ("top1", "top5")
    metric_names = (*mean_metrics, "macro_recall", "macro_f1")
    class_metric, balanced_metric = "recall", "macro_recall"
    makes_claims = True
    reading_keys = ("data.label_column", "data.path_column", "data.split_column", "data.group_column", "data.delimiter")

    def loss_names(self) -> Sequence[str]:
        return (self.recipe.loss.name,) if isinstance(self.recipe.loss, ClassifyLoss) else ()

    def score(self, prediction: Prediction, label: str) -> dict[str, Any]:
        """Classes are matched by name, so a class that the model does not know counts as a miss."""
        return {
            "label": label,
            "predicted": prediction["label"],
            "score": prediction["score"],
            "top1": prediction["label"] == label,
            "top5": any(guess["label"] == label for guess in prediction["top5"]),
        }

    def claims(self, prediction: Prediction) -> Sequence[dict[str, Any]]:
        return (prediction,)

    def metrics(self, scores: pa.Table) -> dict[str, float]:
        """The macro figures are means over the classes that have a sample."""
        classes = self.class_metrics(scores).values()
        return {name: float(scores[name].to_numpy().mean()) for name in ("top1", "top5")} | {
            f"macro_{name}": mean_of_known(one[name] for one in classes) for name in ("recall", "f1")
        }

    def resampled(self, scores: pa.Table, weights: NDArray[Any], metric: str) -> NDArray[np.float64] | None:
        if metric not in ("macro_recall", "macro_f1"):
            return None
        names, numbers = np.unique(scores["label"].to_pylist() + scores["predicted"].to_pylist(), return_inverse=True)
        labels, guesses = numbers.reshape(2, -1)
        figures = []
        for counts in weights:
            present, guessed = np.bincount(labels, counts, len(names)), np.bincount(guesses, counts, len(names))
            hits = np.bincount(labels, counts * (labels == guesses), len(names))
            out_of = present if metric == "macro_recall" else (present + guessed) / 2
            figures.append(np.mean(hits[present > 0] / out_of[present > 0]))
        return np.array(figures)

    def baseline(self, samples: Sequence[Sample]) -> Callable[[Sample], Prediction]:
        """The commonest class."""
        counts = Counter(sample.label for sample in samples)
        top5 = [{"label": name, "score": count / len(samples)} for name, count in counts.most_common(5)]
        return lambda _: {**top5[0], "top5": top5}

    def sample_quality(self, scores: pa.Table) -> list[float]:
        """The surer a mistake, the worse."""
        rows = zip(scores["top1"].to_pylist(), scores["score"].to_pylist(), strict=True)
        return [1 if is_right else -score for is_right, score in rows]

    def class_metrics(self, scores: pa.Table) -> dict[str, dict[str, float]]:
        labels, guesses = scores["label"].to_pylist(), scores["predicted"].to_pylist()
        present, guessed = Counter(labels), Counter(guesses)
        hits = Counter(label for label, guess in zip(labels, guesses, strict=True) if label == guess)
        return {
            name: {
                "samples": present[name],
                "precision": hits[name] / guessed[name] if guessed[name] else 0.0,
                "recall": hits[name] / present[name],
                "f1": 2 * hits[name] / (present[name] + guessed[name]),
            }
            for name in sorted(present)
        }

    def confusions(self, scores: pa.Table) -> list[tuple[str, str]]:
        return list(zip(scores["label"].to_pylist(), scores["predicted"].to_pylist(), strict=True))

    def classes_in(self, label: str) -> Sequence[str]:
        return (label,)

    def check_classes(self, classes: Sequence[str], where: str) -> None:
        if len(classes) >= 2:
            return
        keys, message = self.recipe.data, f"{where} has only one class, '{classes[0]}', and a classifier needs two."
        if keys.drop_classes or keys.merge_classes:
            raise InputError(f"{message} Name fewer classes in data.drop_classes and data.merge_classes.")
        raise InputError(
            f"{message} Add files of another class. If the class folders lie in '{classes[0]}', give that folder."
        )

    def reviewer(self) -> Reviewer:
        from kfvision.tasks.classify.reviewer import ClassReviewer

        return ClassReviewer(self)

    def prelabeller(self) -> Prelabeller:
        from kfvision.tasks.classify.prelabeller import ClassPrelabeller

        return ClassPrelabeller(self)

    def describe(self, prediction: Prediction) -> str:
        doubt = "" if prediction.get("accepted", True) else "\tnot accepted"
        return f"{prediction['label']}\t{prediction['score']:.4f}{doubt}"


class Classify(SingleLabelTask):
    recipe: ClassifyRecipe
    recipe_type = ClassifyRecipe
    nominal_classes = 1000

    def find_files(self, source: Source) -> Found:
        return formats.find_files(source, self.recipe.data)

    def stored_short_side(self) -> int:
        return self.recipe.data.stored_size or self.recipe.data.size_before_crop

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.classify.method import ClassifyMethod

        return ClassifyMethod(self.recipe, classes)
