"""Reviews the one class of each image or video."""

from collections.abc import Sequence
from typing import Any

from PIL.Image import Image

from kfvision.data.source.files import Label
from kfvision.tasks.classify.task import Classify, ClassifyRecipe
from kfvision.tasks.protocol import Method, Task
from kfvision.tasks.reviewer import Reviewer, Suspect

_PIXELS_SIDE = 16


class ImageReviewer(Reviewer):
    """For any task whose items are pictures, which tell something even without a network."""

    def without_weights(self) -> tuple[Task, str]:
        if self.task.timeline():
            return super().without_weights()
        unused = {"name": "test_resnet"}  # but for its input statistics
        return _Pixels(observing_recipe(unused, _PIXELS_SIDE)), "small copies of the pixels"


class ClassReviewer(ImageReviewer):
    def picture(self, content: bytes, label: Label, suspect: Suspect) -> Image:
        return self.task.picture(content, {"label": suspect["suggested"], "score": suspect["score"]}, label)


def observing_recipe(model: dict[str, Any], side: int) -> ClassifyRecipe:
    values = {"task": "classify", "name": "observer", "model": model, "data": {"size": side, "crop_share": 1}}
    return ClassifyRecipe.model_validate(values)


class _Pixels(Classify):
    def method(self, classes: Sequence[str]) -> Method:
        from torch import nn

        from kfvision.tasks.classify.method import ClassifyMethod

        class OneLayer(ClassifyMethod):
            def build_model(self) -> nn.Module:
                """Features are what the last layer is given."""
                return nn.Sequential(nn.Flatten(), nn.Linear(3 * _PIXELS_SIDE**2, len(classes)))

        return OneLayer(self.recipe, classes)
