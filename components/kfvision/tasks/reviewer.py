"""A task's half of `kfvision review`: what a label claims, which network looks at it, and how a doubt is shown."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from PIL.Image import Image, fromarray

from kfvision.data.source.files import Label
from kfvision.media.images import read_image
from kfvision.recipe.schema import Recipe
from kfvision.tasks.protocol import Prediction, Task

Suspect = dict[str, Any]  # JSON, with `label` and `suggested`
Corners = tuple[float, float, float, float]  # left, top, right and bottom, in the source's pixels

NOTHING = ""  # the class of a box that holds no object

_READING_KEYS = {"exclude", "drop_classes", "merge_classes", "max_bad", "test_share", "val_share", "text_encoding"}


class Item(NamedTuple):
    """A sample or a part of one, with the classes that its label gives it."""

    classes: Sequence[str]
    box: Corners | None = None
    overlapped: Sequence[str] = ()  # of an unlabelled place: the classes of the boxes that it shares much with


class Reviewer:
    """This one suits a task whose samples each have one class."""

    has_one_class: ClassVar[bool] = True  # of each item
    has_boxes: ClassVar[bool] = False  # each item is a box, and `items` is given the model's prediction
    head_penalty: ClassVar[float] = 0.2  # the higher, the less a prediction follows single labels

    def __init__(self, task: Task) -> None:
        self.task = task

    @property
    def pretrained(self) -> bool | str:
        """The first value to try for `observer`."""
        return self.task.recipe.model.pretrained

    def observer(self, pretrained: bool | str) -> Task:
        """The task whose model, before any training, gives the features. `pretrained` is a value of model.pretrained.

        The keys of training are left out, so that a model's versions share their features.
        """
        recipe = self.task.recipe
        unwanted: dict[str, Any] = dict.fromkeys(Recipe.model_fields.keys() - {"task", "model"}, True)
        values = recipe.model_dump(mode="json", exclude=unwanted | {"data": _READING_KEYS})
        values["model"] |= {"pretrained": pretrained, "reset": []}
        return type(self.task)(type(recipe).model_validate(values | {"name": "observer"}))

    def without_weights(self) -> tuple[Task, str]:
        """The observer where there are no published weights, and the words for what it sees."""
        return self.observer(False), "the features of an untrained network"

    def items(self, label: Label, prediction: Prediction | None) -> Sequence[Item]:
        return [Item(self.task.classes_in(label))]

    def odds_of(self, item: Item, suggested: Sequence[str]) -> float:
        """The factor on the odds of a doubt that suggests these classes."""
        return 1

    def suspect(self, item: Item, suggested: Sequence[str]) -> Suspect:
        return {"label": item.classes[0], "suggested": suggested[0]}

    def describe(self, suspect: Suspect) -> str:
        """One line for a person."""
        return f"labelled {suspect['label']}, looks like {suspect['suggested']}"

    def picture(self, content: bytes, label: Label, suspect: Suspect) -> Image:
        return fromarray(read_image(content))
