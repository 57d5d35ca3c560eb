"""Layout's half of the protocol that needs no torch."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import shapely
from PIL import Image

from kfvision.datasets.samples import Sample
from kfvision.datasets.source import Label
from kfvision.images import read_image
from kfvision.tasks.figures import mean_of_known
from kfvision.tasks.layout import formats, geometry, metric, settling
from kfvision.tasks.layout.config import LayoutRecipe
from kfvision.tasks.layout.drawing import layout_picture
from kfvision.tasks.layout.walls import fit_walls
from kfvision.tasks.protocol import Method, Prediction, Task

_BASELINE_COLUMNS = 256


class Layout(Task):
    recipe: LayoutRecipe
    recipe_type = LayoutRecipe
    mean_metrics = ("iou3d", "iou2d", "visible_iou3d", "visible_iou2d", "rmse", "delta1", "pixel_error", "same_corners")
    metric_names = (*mean_metrics, "corner_error")
    lower_is_better = ("rmse", "pixel_error", "corner_error")
    requirements = ("shapely",)

    find_files = staticmethod(formats.find_layouts)
    settle_label = staticmethod(settling.settle)
    score = staticmethod(metric.score)

    def merge_labels(self, labels: Sequence[Label]) -> Label:
        return max(labels, key=lambda label: len(label["floor"]))

    def metrics(self, scores: pa.Table) -> dict[str, float]:
        return {name: mean_of_known(scores[name].to_numpy()) for name in self.metric_names}

    def baseline(self, training: Sequence[Sample]) -> Callable[[Sample], Prediction]:
        """The typical room: in each direction, the median distance of the wall."""
        depths = np.median([geometry.depths_of(one.label["floor"], _BASELINE_COLUMNS) for one in training], 0)
        floor = fit_walls(geometry.floor_of(depths), self.recipe.model.walls)
        room = {"floor": floor.tolist(), "ratio": float(np.median([one.label["ratio"] for one in training]))}
        return lambda _: room

    def merits(self, scores: pa.Table) -> Sequence[float]:
        return list(scores["iou3d"].to_pylist())

    def agree(self, ours: Prediction, theirs: Prediction) -> bool:
        """Rounding can add a wall to the fitted room, so it is the depths that must agree."""
        return all(np.allclose(ours[key], theirs[key], rtol=5e-3, atol=5e-3) for key in ("depths", "ratio"))

    def describe(self, prediction: Prediction) -> str:
        area, height = shapely.Polygon(prediction["floor"]).area, 1 + prediction["ratio"]
        return f"{len(prediction['floor'])} corners; area {area:.1f} and height {height:.2f}, in camera heights"

    def picture(self, content: bytes, prediction: Prediction, label: Label) -> Image.Image:
        return layout_picture(Image.fromarray(read_image(content)), prediction, label)

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.layout.method import LayoutMethod

        return LayoutMethod(self.recipe, classes)
