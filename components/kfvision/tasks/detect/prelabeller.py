"""Which images a detector is unsure of."""

import heapq
from typing import Any

from kfvision.tasks.objects.average_precision import CONFIDENT
from kfvision.tasks.prelabeller import Mark, Prelabeller, doubt
from kfvision.tasks.protocol import Prediction

_COUNTED = 3  # with one, all crowded images would tie, and with all, only the most crowded would be chosen


class BoxPrelabeller(Prelabeller):
    kind = "boxes"

    def uncertainty(self, prediction: Prediction, extra: Any) -> float:
        """That of its most doubtful boxes. A detector's raw scores are no chances, so the calibrated ones count."""
        doubts = (doubt(one.get("confidence", one["score"])) for one in prediction["boxes"])
        return sum(heapq.nlargest(_COUNTED, doubts)) / _COUNTED

    def marks(self, prediction: Prediction, extra: Any) -> list[Mark]:
        accepted = (one for one in prediction["boxes"] if one.get("accepted", one["score"] >= CONFIDENT))
        return [Mark(one["label"], one["box"]) for one in accepted]
