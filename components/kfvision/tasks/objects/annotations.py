"""What the reader of a label format gives, the helpers that all readers need, and the validation of their labels."""

import json
import math
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any

from kfvision.data.labels.reading import number
from kfvision.data.labels.shapes import around, around_turned
from kfvision.data.labels.validation import BadLabel, SourceImage
from kfvision.data.source.files import Found, Label

Object = dict[str, Any]

UNNAMED = "object"  # the class where the labels have none

_MAX_OBJECTS = 10_000  # in one image
_THINNEST_POSE = 2  # pixels; no crop can be made of a box that is no thicker

_Move = Callable[[float, float], tuple[float, float]]


@dataclass
class Annotations(Found):
    """A label has its `objects`, and the `size` that the file states, as width and height, with zeros if it has none.

    In place of a size, `relative: True` says that the places are shares of the image. Beside a size,
    `scaled: True` says that they were made from such shares, and so hold for a resized copy too.
    """

    is_stray: bool = False  # the label files look like predictions or a backup, so any others come first
    category_ids: dict[str, int] = field(default_factory=dict)
    joints: list[str] = field(default_factory=list)
    joints_of: dict[str, set[str]] = field(default_factory=dict)  # by class, where the format says
    limbs: list[tuple[str, str]] = field(default_factory=list)
    flip_pairs: list[tuple[str, str]] | None = None
    sigmas: dict[str, float] = field(default_factory=dict)

    def used_category_ids(self) -> dict[str, int]:
        """Where two exports give one id to different classes, the class that was met later gets a new one."""
        used = {one["label"] for file in self.files for one in file.label["objects"]}
        names: dict[int, str] = {}
        spare = count(max(self.category_ids.values(), default=0) + 1)
        for name, own in self.category_ids.items():
            if name in used and names.setdefault(own, name) != name:
                names[new := next(spare)] = name
                self.notes.append(f"'{names[own]}' and '{name}' both have the id {own}, so the second gets {new}.")
        return dict(sorted((name, own) for own, name in names.items()))


def validate_label(label: Label, image: SourceImage, findings: Counter[str]) -> Label:
    """Puts the annotations into the upright image's pixels, and deals with those that do not fit it."""
    if len(label["objects"]) > _MAX_OBJECTS:
        raise BadLabel(f"it has {len(label['objects']):,} objects, and the limit is {_MAX_OBJECTS:,}")
    move = _to_upright(label, image, findings)
    is_alone = all(one.get("joints") == label["objects"][0].get("joints") for one in label["objects"])
    objects = list(filter(None, (_validate_object(one, move, image, findings, is_alone) for one in label["objects"])))
    if len({tuple(one["box"]) for one in objects}) < len(objects):
        distinct = {json.dumps(one, sort_keys=True): one for one in objects}
        findings["repeated_objects_dropped"] += len(objects) - len(distinct)
        objects = list(distinct.values())
    findings["images_without_objects"] += not objects
    findings["crowd_regions"] += sum("crowd" in one for one in objects)
    findings["difficult_objects"] += sum("difficult" in one for one in objects)
    return {"objects": objects}


def flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("\u200b", "").replace("\ufeff", "").split()))


def unturned(box: list[float], degrees: Any) -> list[float]:
    """The upright box around one that CVAT has turned about its centre."""
    angle = number(degrees or 0, "a rotation")
    return around_turned(box, angle) if angle else box


def _to_upright(label: Label, image: SourceImage, findings: Counter[str]) -> _Move:
    """The stated size tells whether the annotations were made before or after a photo was turned."""
    height, width, orientation = image
    findings["images_turned_by_exif"] += orientation > 1
    if label.get("relative"):  # six decimals hold no more than hundredths of a pixel
        return lambda x, y: (round(x * width, 2), round(y * height, 2))
    stated = tuple(label["size"])
    findings["sizes_not_stated"] += not all(stated)
    if not all(stated) or stated == (width, height):
        return lambda x, y: (x, y)
    across, down = width / stated[0], height / stated[1]
    if label.get("scaled") and math.isclose(across, down, rel_tol=0.02):
        return lambda x, y: (round(x * across, 2), round(y * down, 2))
    if stated == (height, width) and orientation >= 5:
        findings["annotations_turned_with_their_image"] += 1
        return lambda x, y: (width - y if orientation in (6, 7) else y, height - x if orientation in (7, 8) else x)
    raise BadLabel(
        f"its annotations are for {stated[0]:g}x{stated[1]:g} pixels, and it has {width}x{height}",
        "sizes_that_disagree_with_the_file",
    )


def _validate_object(
    raw: Object, move: _Move, image: SourceImage, findings: Counter[str], is_alone: bool
) -> Object | None:
    result = dict(raw)
    joints = {name: [*move(x, y), *rest] for name, (x, y, *rest) in raw.get("joints", {}).items()}
    if joints:
        result["joints"] = joints
        outside = (not (0 <= x <= image.width and 0 <= y <= image.height) for x, y, *_ in joints.values())
        findings["joints_outside_the_image"] += sum(outside)
    left, top, right, bottom = raw.get("box", (0, 0, 0, 0))
    box = around([move(left, top), move(right, bottom)])
    thickness = min(box[2] - box[0], box[3] - box[1]) if right > left and bottom > top else 0
    if joints and thickness <= _THINNEST_POSE:
        box = _around_joints([joint[:2] for joint in joints.values()], image, findings, is_alone)
        if thickness:
            result.pop("area", None)
    elif not thickness:
        findings["boxes_of_no_area_dropped"] += 1
        return None
    limits = (image.width, image.height) * 2
    inside = [round(min(max(0.0, value), float(limit)), 6) for value, limit in zip(box, limits, strict=True)]
    if inside[2] <= inside[0] or inside[3] <= inside[1]:
        findings["boxes_outside_the_image_dropped"] += 1
        return None
    findings["boxes_clipped_to_the_image"] += any(abs(a - b) > 0.011 for a, b in zip(box, inside, strict=True))
    area = (inside[2] - inside[0]) * (inside[3] - inside[1])
    if "area" in result and (result["area"] < 0 or ("joints" not in result and abs(result["area"] - area) < 1e-6)):
        del result["area"]
    return result | {"box": inside}


def _around_joints(
    points: list[list[float]], image: SourceImage, findings: Counter[str], is_alone: bool
) -> list[float]:
    """A box that is centred on a single joint gives that joint away, so the whole image serves where it can."""
    left, top, right, bottom = around(points)
    if min(right - left, bottom - top) > _THINNEST_POSE:
        findings["boxes_taken_from_joints"] += 1
        return [left - 0.5, top - 0.5, right + 0.5, bottom + 0.5]
    length = max(right - left, bottom - top)
    if is_alone and length <= _THINNEST_POSE:
        findings["boxes_of_one_joint_set_to_the_whole_image"] += 1
        return [0.0, 0.0, image.width, image.height]
    findings["flat_boxes_set_to_a_square_around_their_joints"] += 1
    x, y, half = (left + right) / 2, (top + bottom) / 2, max(1.25 * length, min(image.width, image.height) / 4) / 2
    return [max(0.0, x - half), max(0.0, y - half), min(image.width, x + half), min(image.height, y + half)]
