"""Which images or videos a classifier is unsure of."""

from typing import Any

from kfvision.tasks.prelabeller import Mark, Prelabeller
from kfvision.tasks.protocol import Prediction


class ClassPrelabeller(Prelabeller):
    kind = "class"

    def uncertainty(self, prediction: Prediction, extra: Any) -> float:
        """By the margin between the two best classes."""
        best, second, *_ = *(guess["score"] for guess in prediction["top5"]), 0
        return float(1 - (best - second))

    def marks(self, prediction: Prediction, extra: Any) -> list[Mark]:
        """Also if it is not accepted, as few of the chosen are: a wrong class costs no more to change than none."""
        return [Mark(prediction["label"])]
