"""A task's half of `kfvision suggest`: how unsure a prediction is, and what of it a labelling tool is given."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from kfvision.tasks.protocol import Prediction, Task

Kind = Literal["class", "tags", "boxes", "poses"]


class Mark(NamedTuple):
    """One thing that is filled in. Places are in the upright file's pixels."""

    label: str
    box: Sequence[float] = ()  # left, top, right and bottom
    joints: Mapping[str, Sequence[float]] = {}  # x and y of those that were found


class Prelabeller:
    """This one fills in nothing. A prediction has its decision applied, and `extra` is the extra input's value."""

    kind: ClassVar[Kind | None] = None  # what the tool asks of a person

    def __init__(self, task: Task) -> None:
        self.task = task
        self.joints: Sequence[str] = ()
        self.limbs: Sequence[tuple[str, str]] = ()

    def uncertainty(self, prediction: Prediction, extra: Any) -> float:
        """From 0 to 1. If it is the same for all files, they are chosen for their variety alone."""
        return max((1 - claim["score"] for claim in self.task.claims(prediction)), default=1.0)

    def marks(self, prediction: Prediction, extra: Any) -> list[Mark]:
        return []


def doubt(chance: float) -> float:
    """Of a yes or no: 1 at even odds, and 0 at either end."""
    return 1 - abs(2 * chance - 1)
