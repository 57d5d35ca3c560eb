"""Room layout's recipe keys, and its `Task`: the half of it that needs no torch."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import shapely
from PIL import Image, ImageDraw
from pydantic import Field, PositiveInt

from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Label
from kfvision.media.images import read_image
from kfvision.recipe.schema import LabelledData, ModelSection, Section, UnmixedRecipe
from kfvision.tasks.layout import formats, validation
from kfvision.tasks.layout.geometry import (
    Floats,
    Walls,
    corners_of,
    depths_of,
    fit_walls,
    floor_of,
    left_to_right,
    rows_of,
)
from kfvision.tasks.layout.original import LGT_NET
from kfvision.tasks.objects.task import LABEL_COLOUR
from kfvision.tasks.protocol import Method, Prediction, Task, mean_of_known

Room = dict[str, Any]  # `floor` and `ratio`

_CAMERA_HEIGHT_M = 1.6
_DEPTH_ROWS, _PIXEL_ROWS = 128, 512
_DELTA = 1.25

_PREDICTION_COLOUR = "lime"
_COLUMNS = 1024
_MOST_DRAWN_CORNERS = 40

_BASELINE_COLUMNS = 256


class LayoutModel(ModelSection):
    name: str = Field(description="The backbone: a convolutional timm model.")
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = Field(
        0, description="If pretrained, these first stages are not trained. The stem is one."
    )
    blocks: PositiveInt = Field(8, description="Of the transformer.")
    heads: PositiveInt = Field(8, description="Of each attention.")
    hidden: PositiveInt = Field(2048, description="The width of the feed-forward networks.")
    window: PositiveInt = Field(16, description="The tokens in a window.")
    walls: Walls = Field("raw", description="What is fitted to the predicted depths. `raw`: a corner for each.")


class LayoutData(LabelledData):
    size: Annotated[int, Field(ge=32, le=4096, multiple_of=32)] = Field(512, description="The panorama's height.")


class Augment(Section):
    flip: bool = Field(True, description="Mirror half of the samples.")
    roll: bool = Field(True, description="Turn the camera by a random number of columns.")
    max_stretch: Annotated[float, Field(ge=1)] = Field(
        2, description="The most that each side of a room is made longer or shorter."
    )
    max_gamma: Annotated[float, Field(ge=1)] = Field(2, description="The largest gamma, and the inverse of the least.")


class LayoutRecipe(UnmixedRecipe):
    model: LayoutModel
    data: LayoutData = LayoutData()
    augment: Augment = Augment()


class Layout(Task):
    recipe: LayoutRecipe
    recipe_type = LayoutRecipe
    original = LGT_NET
    mean_metrics = ("iou3d", "iou2d", "visible_iou3d", "visible_iou2d", "rmse", "delta1", "pixel_error", "same_corners")
    metric_names = (*mean_metrics, "corner_error")
    lower_is_better = ("rmse", "pixel_error", "corner_error")
    requirements = ("shapely",)

    find_files = staticmethod(formats.find_layouts)
    settle_label = staticmethod(validation.validate_label)

    def loss_names(self) -> tuple[str, ...]:
        return ("depth", "ratio", "normal", "gradient")

    def score(self, prediction: Room, label: Room) -> dict[str, float]:
        seen = label | {"floor": floor_of(depths_of(label["floor"], 2 * _DEPTH_ROWS))}
        (iou2d, iou3d), (visible_iou2d, visible_iou3d) = overlaps(prediction, label), overlaps(prediction, seen)
        ours, theirs = _ray_lengths(prediction), _ray_lengths(label)
        has_count = len(prediction["floor"]) == len(label["floor"])
        return {
            "iou3d": iou3d,
            "iou2d": iou2d,
            "visible_iou3d": visible_iou3d,
            "visible_iou2d": visible_iou2d,
            "rmse": _CAMERA_HEIGHT_M * math.sqrt(((ours - theirs) ** 2).mean()),
            "delta1": float((np.maximum(ours, theirs) < _DELTA * np.minimum(ours, theirs)).mean()),
            "pixel_error": float(abs(_boundary_rows(prediction) - _boundary_rows(label)).sum(1).mean() / _PIXEL_ROWS),
            "same_corners": float(has_count),
            "corner_error": _corner_error(prediction, label) if has_count else math.nan,
        }

    def merge_labels(self, labels: Sequence[Label]) -> Label:
        return max(labels, key=lambda label: len(label["floor"]))

    def metrics(self, scores: pa.Table) -> dict[str, float]:
        return {name: mean_of_known(scores[name].to_numpy()) for name in self.metric_names}

    def baseline(self, training: Sequence[Sample]) -> Callable[[Sample], Prediction]:
        """The typical room: in each direction, the median distance of the wall."""
        depths = np.median([depths_of(one.label["floor"], _BASELINE_COLUMNS) for one in training], 0)
        floor = fit_walls(floor_of(depths), self.recipe.model.walls)
        room = {"floor": floor.tolist(), "ratio": float(np.median([one.label["ratio"] for one in training]))}
        return lambda _: room

    def sample_quality(self, scores: pa.Table) -> Sequence[float]:
        return list(scores["iou3d"].to_pylist())

    def agree(self, ours: Prediction, theirs: Prediction) -> bool:
        """Rounding can add a wall to the fitted room, so it is the depths that must agree."""
        return all(np.allclose(ours[key], theirs[key], rtol=5e-3, atol=5e-3) for key in ("depths", "ratio"))

    def describe(self, prediction: Prediction) -> str:
        area, height = shapely.Polygon(prediction["floor"]).area, 1 + prediction["ratio"]
        return f"{len(prediction['floor'])} corners; area {area:.1f} and height {height:.2f}, in camera heights"

    def picture(self, content: bytes, prediction: Prediction, label: Label) -> Image.Image:
        return _layout_picture(Image.fromarray(read_image(content)), prediction, label)

    def describe_label(self, label: Room) -> str:
        return f"{len(label['floor'])} corners"

    def label_picture(self, image: Image.Image, label: Room, scale: float) -> Image.Image:
        return _layout_picture(image, label, None)  # in colour, since white would be lost on most walls

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.layout.method import LayoutMethod

        return LayoutMethod(self.recipe, classes)


def overlaps(first: Room, second: Room) -> tuple[float, float]:
    """The IoU of the floors, and of the rooms."""
    floors = [shapely.make_valid(shapely.Polygon(room["floor"])) for room in (first, second)]
    areas, heights = shapely.area(floors), np.array([1 + first["ratio"], 1 + second["ratio"]])
    shared = shapely.intersection(*floors).area
    volume = shared * heights.min()
    return float(shared / (areas.sum() - shared)), float(volume / (areas @ heights - volume))


def _ray_lengths(room: Room) -> Floats:
    """From the camera to what each pixel shows."""
    down = np.pi * ((np.arange(_DEPTH_ROWS)[:, None] + 0.5) / _DEPTH_ROWS - 0.5)
    to_walls = depths_of(room["floor"], 2 * _DEPTH_ROWS) / np.cos(down)
    return np.asarray(np.minimum(to_walls, np.where(down > 0, 1, -room["ratio"]) / np.sin(down)))


def _boundary_rows(room: Room) -> Floats:
    return np.round(rows_of(depths_of(room["floor"], 2 * _PIXEL_ROWS), room["ratio"]) * _PIXEL_ROWS)


def _corner_error(first: Room, second: Room) -> float:
    """The mean distance as a share of the panorama's diagonal, with the corners paired in their best rotation."""
    ours, theirs = (
        corners_of(left_to_right(np.array(room["floor"], float)), room["ratio"]) for room in (first, second)
    )
    apart = np.stack([np.roll(ours, turn, 0) for turn in range(len(ours))]) - theirs
    across = 2 * ((apart[..., :1] + 0.5) % 1 - 0.5)
    return float(np.hypot(across, apart[..., 1:]).mean((1, 2)).min() / math.hypot(2, 1))


def _layout_picture(panorama: Image.Image, prediction: Room | None, label: Room | None) -> Image.Image:
    """The walls' edges on the panorama, and the floor plan beside it. The label is white."""
    rooms = {colour: room for colour, room in ((LABEL_COLOUR, label), (_PREDICTION_COLOUR, prediction)) if room}
    width, height = panorama.size
    picture = Image.new("RGB", (width + height, height), "#222")
    picture.paste(panorama)
    draw = ImageDraw.Draw(picture)
    line, centre = max(1, round(height / 170)), np.array([width + height / 2, height / 2])
    scale = 0.45 * height / max(abs(np.array(room["floor"])).max() for room in rooms.values())
    for colour, room in rooms.items():
        depths, corners = depths_of(room["floor"], _COLUMNS), corners_of(room["floor"], room["ratio"])
        for rows in rows_of(depths, room["ratio"]).T:
            points = np.column_stack([(np.arange(_COLUMNS) + 0.5) / _COLUMNS * width, rows * height])
            draw.line(points.ravel().tolist(), colour, line)
        for (x, top, bottom), place in zip(corners, room["floor"], strict=True):
            around = depths.take(int(x * _COLUMNS) + np.arange(-1, 2), mode="wrap")
            if len(corners) <= _MOST_DRAWN_CORNERS and np.hypot(*place) < 1.03 * around.max():  # not a hidden one
                draw.line([x * width, top * height, x * width, bottom * height], colour, max(1, line // 2))
        plan = centre + np.array([*room["floor"], room["floor"][0]]) * (scale, -scale)
        draw.line(plan.ravel().tolist(), colour, line, "curve")
    draw.circle(centre.tolist(), 2 * line, "orange")
    return picture
