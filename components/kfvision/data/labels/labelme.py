"""LabelMe's JSON, which its descendants such as X-AnyLabeling write too: one file for each image."""

import math
from collections.abc import Sequence
from typing import Any

from kfvision.data.labels.exports import Answer, Export, Item, Region, Tool, read_json
from kfvision.data.labels.names import NearestNames
from kfvision.data.labels.pairs import by_stated_name
from kfvision.data.labels.paths import split_of_folder
from kfvision.data.labels.reading import Malformed, files_that_start, number
from kfvision.data.labels.shapes import around, around_ellipse
from kfvision.data.labels.stems import ImagesByStem
from kfvision.data.source.files import Source
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each

_IF_ABSENT = "Put the image beside its JSON file, under the same name"
_NO_CLASSES = ("__ignore__", "_background_")  # LabelMe's own examples mark what is not an object so


def _starts_right(head: str) -> bool:
    return '"shapes"' in head and ('"imagePath"' in head or '"shape_type"' in head or '"points"' in head)


def _parse(source: Source, entries: Sequence[Entry]) -> list[Export]:
    by_stem, names = ImagesByStem(source.media), NearestNames(source)
    items = list(filter(None, read_each(source.store, lambda entry: _read_item(source, entry), entries)))
    for item in items:
        assert item.origin
        item.files = by_stem.nearest(item.origin.key)
        if len(item.files) != 1:
            item.files = by_stated_name(item.files, item.name, item.origin, names)
    return [Export(items[0].origin, items, _IF_ABSENT)] if items and items[0].origin else []


LABELME = Tool("labelme", "LabelMe JSON", lambda source: files_that_start(source, _starts_right, ".json"), _parse)


def _read_item(source: Source, entry: Entry) -> Item | None:
    answer = Answer()
    item = Item(entry.key, [answer], split_of_folder(entry), origin=entry)
    try:
        content = read_json(source, entry)
        if not isinstance(content, dict) or "imagePath" not in content or not isinstance(content.get("shapes"), list):
            return None
        item.name = str(content["imagePath"]).replace("\\", "/")
        if isinstance(flags := content.get("flags"), dict):
            answer.choices["flags"] = [name for name, is_set in flags.items() if is_set and name not in _NO_CLASSES]
        width, height = (number(content.get(side) or 0, side) for side in ("imageWidth", "imageHeight"))
        answer.size = width, height
        answer.regions = [one for one in map(_read_region, content["shapes"]) if one.label not in _NO_CLASSES]
    except Malformed as error:
        answer.fault = str(error)
    return item


def _read_region(shape: Any) -> Region:
    match shape:
        case {"label": str(label), "points": [_, *_] as listed} if label.strip():
            if not all(isinstance(pair, list) and len(pair) == 2 for pair in listed):
                raise Malformed(f"the points of a '{label}' are not pairs of x and y")
        case _:
            raise Malformed("a shape has no label or no points")
    points = [[number(value, f"a point of a '{label}'") for value in pair] for pair in listed]
    group = "" if shape.get("group_id") is None else str(shape["group_id"])
    match shape.get("shape_type"):
        case "point":
            return Region("point", label, joints={label: [*points[0], 2]}, group=group)
        case "line" | "linestrip" | "points":
            return Region("line", label)
        case "circle":
            radius = math.dist(points[0], points[-1])
            return Region("outline", label, around_ellipse(points[0][0], points[0][1], radius, radius), group=group)
        case "rectangle" | "oriented_rectangle" | "rotation":
            return Region("box", label, around(points), group=group)
    return Region("outline", label, around(points), group=group)
