"""The members of `Task` that are the same for boxes and for keypoints, and the drawing of both."""

import colorsys
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from pydantic import Field

from kfvision.data.source.files import Found, Label
from kfvision.errors import InputError
from kfvision.recipe.schema import LabelledData, NotInId
from kfvision.tasks.objects import annotations, average_precision
from kfvision.tasks.objects.average_precision import AT_50, AT_75, THRESHOLDS, Rules
from kfvision.tasks.objects.negatives import MissingLabels
from kfvision.tasks.protocol import Task, mean_of_known

Colour = str | tuple[int, ...]

LABEL_COLOUR = "white"

_MOST_ASPECT = 4
_ALL_NAMED_UP_TO, _MOST_NAMED = 12, 40  # boxes in a picture of a label
_LONGEST_NAME = 30

_AP_THRESHOLDS = {"ap": list(range(len(THRESHOLDS))), "ap50": [AT_50], "ap75": [AT_75]}


class ObjectData(LabelledData):
    missing_labels: NotInId[MissingLabels] = Field(
        "auto",
        description="What [images with no label file](detection.md#images-with-no-label-file), or blank in CVAT, are.",
    )


class ObjectTask(Task):
    reading_keys = ("data.missing_labels",)
    rules: ClassVar[Rules]
    recall_names: ClassVar[tuple[tuple[str, int | None, int | slice], ...]]  # with its own cap, and its thresholds
    class_metric = "ap50"

    settle_label = staticmethod(annotations.validate_label)

    def check_classes(self, classes: Sequence[str], where: str) -> None:
        if not classes:
            raise InputError(f"{where} has no object to train on. Check that the annotations belong to these images.")

    def rename_classes(self, found: Found, new_names: Mapping[str, str | None]) -> None:
        """An image whose objects are all dropped stays, as one that shows none."""
        for file in found.files:
            objects = (one | {"label": new_names.get(one["label"], one["label"])} for one in file.label["objects"])
            file.label["objects"] = [one for one in objects if one["label"] is not None]
        ids: dict[str, int] = {}
        for name, number in sorted(found.defined["category_ids"].items(), key=lambda item: item[0] in new_names):
            if new_name := new_names.get(name, name):
                ids.setdefault(new_name, number)
        found.defined["category_ids"] = dict(sorted(ids.items()))

    def merge_labels(self, labels: Sequence[Label]) -> Label:
        return max(labels, key=lambda label: len(label["objects"]))

    def metrics(self, scores: pa.Table) -> dict[str, float]:
        classes, once = average_precision.by_class(scores), np.ones((1, len(scores)), np.uint8)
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
        if metric not in _AP_THRESHOLDS:
            return None
        return average_precision.resampled_ap(scores, weights, _AP_THRESHOLDS[metric])

    def sample_quality(self, scores: pa.Table) -> Sequence[float]:
        return list(scores["merit"].to_pylist())

    def class_metrics(self, scores: pa.Table) -> dict[str, dict[str, float]]:
        figures, once = {}, np.ones((1, len(scores)), np.uint8)
        for one in average_precision.by_class(scores):
            curve, rows = one.precisions(0, once)[:, 0], one.rows_of_truths(0)
            counts = {"samples": len(np.unique(rows)), "objects": len(rows)}
            figures[one.name] = {**counts, "ap": float(curve.mean()), "ap50": float(curve[AT_50])}
        return figures

    def describe_label(self, label: Label) -> str:
        tags, counts = _tags(label), Counter(self.classes_in(label))
        named = {name: name if tag == name else f"{name} ({tag})" for name, tag in tags.items()}
        return ", ".join(f"{count} {named[name]}" for name, count in counts.most_common()) or "nothing"

    def label_picture(self, image: Image.Image, label: Label, scale: float) -> Image.Image:
        """What is not trained on, such as a crowd, is white. Of many boxes, only the first of each class is named."""
        canvas, tags = Canvas(image), _tags(label)
        named: dict[int | str, tuple[annotations.Object, list[float]]] = {}
        for at, one in enumerate(label["objects"]):
            corners, is_trained_on = [value * scale for value in one["box"]], self.classes_in({"objects": [one]})
            canvas.box(corners, colour_of(one["label"]) if is_trained_on else LABEL_COLOUR)
            if is_trained_on:
                named.setdefault(at if len(label["objects"]) <= _ALL_NAMED_UP_TO else one["label"], (one, corners))
        for one, corners in list(named.values())[:_MOST_NAMED]:  # last, so that no box crosses a name
            canvas.name_above(corners, tags[one["label"]])
        return image


class Canvas:
    """Draws boxes and skeletons. Labels are thin and white, and predictions have their class's colour.

    The marks grow with the image, so that they still show in a thumbnail.
    """

    def __init__(self, image: Image.Image) -> None:
        side = min(max(image.size), _MOST_ASPECT * min(image.size))  # else a caption would dwarf a thin strip
        self._draw, self._unit = ImageDraw.Draw(image), max(1, round(side / 400))
        self._image_width = image.width
        self._font = ImageFont.load_default(max(9, round(side / 40)))

    def box(self, corners: Sequence[float], colour: Colour, caption: str = "") -> None:
        self._draw.rectangle(tuple(corners), outline=colour, width=self._width(colour))
        if caption:
            self._draw.rectangle(self._draw.textbbox((corners[0], corners[1]), caption, self._font), fill=colour)
            self._draw.text((corners[0], corners[1]), caption, "black", self._font)

    def name_above(self, corners: Sequence[float], name: str) -> None:
        """Outside the box where there is room, so that it hides no small object."""
        _, _, width, height = self._draw.textbbox((0, 0), name, self._font)
        left, top = max(0, min(corners[0], self._image_width - width)), max(0, corners[1] - height - 1)
        self._draw.rectangle((left, top, left + width, top + height), fill="black")
        self._draw.text((left, top), name, "white", self._font)

    def skeleton(
        self, joints: Mapping[str, Sequence[float]], limbs: Iterable[Sequence[str]], colour: Colour | None
    ) -> None:
        """With no colour, each joint has its own."""
        for first, second in limbs:
            if first in joints and second in joints:
                ends = [*joints[first][:2], *joints[second][:2]]
                self._draw.line(ends, colour or colour_of(second), self._width(colour))
        for name, (x, y, *_) in joints.items():
            self._draw.circle((x, y), self._width(colour), colour or colour_of(name))

    def _width(self, colour: Colour | None) -> int:
        return self._unit if colour == LABEL_COLOUR else self._unit + max(1, self._unit // 2)


def _tags(label: Label) -> dict[str, str]:
    """What each class is called on a box: a number, if its name is too long or Pillow's font lacks its letters."""
    names = sorted({one["label"] for one in label["objects"]})
    return {
        name: name if name.isascii() and name.isprintable() and len(name) <= _LONGEST_NAME else f"#{number}"
        for number, name in enumerate(names, 1)
    }


def colour_of(name: str) -> Colour:
    hue = zlib.crc32(name.encode(errors="replace")) * 0.618034 % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.9, 1))
