"""Classification's half of the protocol that needs no torch."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError
from kfvision.tasks.classify import formats
from kfvision.tasks.classify.config import ClassifyRecipe
from kfvision.tasks.protocol import Method, Prediction, Task, mean_of_known

# MERGED: Top-1, top-5, macro and per-class figures, from one row of scores for each sample.


def score(prediction: Prediction, label: str) -> dict[str, Any]:
    """Classes are matched by name, so a class that the model does not know counts as a miss."""
    return {
        "label": label,
        "predicted": prediction["label"],
        "score": prediction["score"],
        "top1": prediction["label"] == label,
        "top5": any(guess["label"] == label for guess in prediction["top5"]),
    }


def metrics(scores: pa.Table) -> dict[str, float]:
    """The macro figures are means over the classes that have a sample."""
    classes = class_metrics(scores).values()
    return {name: float(scores[name].to_numpy().mean()) for name in ("top1", "top5")} | {
        f"macro_{name}": mean_of_known(one[name] for one in classes) for name in ("recall", "f1")
    }


def resampled(scores: pa.Table, weights: NDArray[Any], metric: str) -> NDArray[np.float64] | None:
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


def commonest_class(samples: Sequence[Sample]) -> Callable[[Sample], Prediction]:
    counts = Counter(sample.label for sample in samples)
    ranking = [{"label": name, "score": count / len(samples)} for name, count in counts.most_common(5)]
    return lambda _: {**ranking[0], "top5": ranking}


def merits(scores: pa.Table) -> list[float]:
    """The surer a mistake, the worse."""
    rows = zip(scores["top1"].to_pylist(), scores["score"].to_pylist(), strict=True)
    return [1 if is_right else -score for is_right, score in rows]


def confusions(scores: pa.Table) -> list[tuple[str, str]]:
    return list(zip(scores["label"].to_pylist(), scores["predicted"].to_pylist(), strict=True))


def class_metrics(scores: pa.Table) -> dict[str, dict[str, float]]:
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


# MERGED: (the main part)


class RankingTask(Task):
    """Any task that gives one class to a sample."""

    mean_metrics = ("top1", "top5")
    metric_names = (*mean_metrics, "macro_recall", "macro_f1")
    class_metric = "recall"

    score = staticmethod(score)
    metrics = staticmethod(metrics)
    resampled = staticmethod(resampled)
    baseline = staticmethod(commonest_class)
    merits = staticmethod(merits)
    class_metrics = staticmethod(class_metrics)
    confusions = staticmethod(confusions)

    def classes_in(self, label: str) -> Sequence[str]:
        return (label,)

    def check_classes(self, classes: Sequence[str], where: str) -> None:
        if len(classes) < 2:
            raise InputError(
                f"{where} has only one class, '{classes[0]}', and a classifier needs at least two. "
                f"Add a folder for each other class. If the class folders lie in '{classes[0]}', give that folder."
            )

    def describe(self, prediction: Prediction) -> str:
        return f"{prediction['label']}\t{prediction['score']:.4f}"


class Classify(RankingTask):
    recipe: ClassifyRecipe
    recipe_type = ClassifyRecipe
    nominal_classes = 1000

    def find_files(self, source: Source) -> Found:
        return formats.find_files(source, self.recipe.data.label_column)

    def stored_short_side(self) -> int:
        return self.recipe.data.stored_size or self.recipe.data.size_before_crop

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.classify.method import ClassifyMethod

        return ClassifyMethod(self.recipe, classes)
