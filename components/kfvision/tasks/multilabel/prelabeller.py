"""Which images a model with several labels is unsure of."""

from typing import Any

from kfvision.tasks.prelabeller import Mark, Prelabeller, doubt
from kfvision.tasks.protocol import Prediction


class TagPrelabeller(Prelabeller):
    kind = "tags"

    def uncertainty(self, prediction: Prediction, extra: Any) -> float:
        """That of its most doubtful class."""
        return max(map(doubt, prediction["scores"].values()))

    def marks(self, prediction: Prediction, extra: Any) -> list[Mark]:
        return [Mark(one["label"]) for one in prediction["labels"] if one.get("accepted", True)]
