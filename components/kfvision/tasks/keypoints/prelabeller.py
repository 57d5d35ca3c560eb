"""Which images a keypoints model is unsure of."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

from kfvision.tasks.keypoints.skeleton import model_sigmas
from kfvision.tasks.objects.average_precision import CONFIDENT
from kfvision.tasks.prelabeller import Mark, Prelabeller
from kfvision.tasks.protocol import Prediction

if TYPE_CHECKING:
    from kfvision.tasks.keypoints.task import Keypoints


class JointPrelabeller(Prelabeller):
    kind = "poses"

    def __init__(self, task: "Keypoints") -> None:
        super().__init__(task)
        self.joints, self.limbs = list(model_sigmas(task.recipe.data)), task.recipe.data.limbs

    def uncertainty(self, prediction: Prediction, extra: Any) -> float:
        """That of the pose whose joints have the lowest scores."""
        means = (fmean(score for *_, score in one["joints"].values()) for one in _in_likely_boxes(prediction, extra))
        return 1 - max(0, min([1, *means]))

    def marks(self, prediction: Prediction, extra: Any) -> list[Mark]:
        """With the joints that a drawing shows. If there is none, moving them all is less work than adding them."""
        marks = []
        for one in _in_likely_boxes(prediction, extra):
            seen = {name: at for name, at in one["joints"].items() if at[2] > CONFIDENT / 2} or one["joints"]
            marks.append(Mark(one["label"], one["box"], {name: at[:2] for name, at in seen.items()}))
        return marks


def _in_likely_boxes(prediction: Prediction, boxes: Any) -> list[Prediction]:
    """A pose's own score cannot tell a hard pose from a detector's wrong box."""
    likely = [box["box"] for box in boxes or () if box.get("score", 1) >= CONFIDENT]
    return [one for one in prediction["persons"] if boxes is None or one["box"] in likely]
