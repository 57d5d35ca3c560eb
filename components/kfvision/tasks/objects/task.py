"""The members of `Task` that are the same for boxes and for keypoints."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kfvision.datasets.source import Label
from kfvision.errors import InputError
from kfvision.tasks.figures import mean_of_known
from kfvision.tasks.objects import precision, settling
from kfvision.tasks.objects.matching import AT_50, AT_75, THRESHOLDS, Rules
from kfvision.tasks.protocol import Task

_AP_THRESHOLDS = {"ap": list(range(len(THRESHOLDS))), "ap50": [AT_50], "ap75": [AT_75]}


class ObjectTask(Task):
    rules: ClassVar[Rules]
    recall_names: ClassVar[tuple[tuple[str, int | None, int | slice], ...]]  # with its own cap, and its thresholds
    class_metric = "ap50"

    settle_label = staticmethod(settling.settle)

    def check_classes(self, classes: Sequence[str], where: str) -> None:
        if not classes:
            raise InputError(f"{where} has no object to train on. Check that the annotations belong to these images.")

    def merge_labels(self, labels: Sequence[Label]) -> Label:
        return max(labels, key=lambda label: len(label["objects"]))

    def metrics(self, scores: pa.Table) -> dict[str, float]:
        classes, once = precision.by_class(scores), np.ones((1, len(scores)), np.uint8)
        figures = {}
        for band, name in enumerate(self.rules.bands):
            curves = [one.precisions(band, once) for one in classes]
            if band:
                figures[f"ap_{name}"] = mean_of_known(curves)
                figures[f"ar_{name}"] = mean_of_known(one.recalls(band) for one in classes)
            else:
                for metric, thresholds in _AP_THRESHOLDS.items():
                    figures[metric] = mean_of_known(curve[thresholds] for curve in curves)
        for name, most, at in self.recall_names:
            figures[name] = mean_of_known(one.recalls(0, most)[at] for one in classes)
        return {name: figures[name] for name in self.metric_names}

    def resampled(self, scores: pa.Table, weights: NDArray[Any], metric: str) -> NDArray[np.float64] | None:
        return precision.resampled_ap(scores, weights, _AP_THRESHOLDS[metric]) if metric in _AP_THRESHOLDS else None

    def merits(self, scores: pa.Table) -> Sequence[float]:
        return list(scores["merit"].to_pylist())

    def class_metrics(self, scores: pa.Table) -> dict[str, dict[str, float]]:
        figures, once = {}, np.ones((1, len(scores)), np.uint8)
        for one in precision.by_class(scores):
            curve, rows = one.precisions(0, once)[:, 0], one.rows_of_truths(0)
            counts = {"samples": len(np.unique(rows)), "objects": len(rows)}
            figures[one.name] = {**counts, "ap": float(curve.mean()), "ap50": float(curve[AT_50])}
        return figures
