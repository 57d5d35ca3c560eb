"""Classification's half of the protocol that needs no torch."""

from collections.abc import Sequence

from kfvision.datasets.source import Found, Source
from kfvision.errors import InputError
from kfvision.tasks.classify import formats, metric
from kfvision.tasks.classify.config import ClassifyRecipe
from kfvision.tasks.protocol import Method, Prediction, Task


class RankingTask(Task):
    """Any task that gives one class to a sample."""

    mean_metrics = ("top1", "top5")
    metric_names = (*mean_metrics, "macro_recall", "macro_f1")
    class_metric = "recall"

    score = staticmethod(metric.score)
    metrics = staticmethod(metric.metrics)
    resampled = staticmethod(metric.resampled)
    baseline = staticmethod(metric.commonest_class)
    merits = staticmethod(metric.merits)
    class_metrics = staticmethod(metric.class_metrics)
    confusions = staticmethod(metric.confusions)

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
