"""What the reader of a label format gives, the helpers that all readers need, and the validation of their labels."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from kfvision.data.labels.reading import number
from kfvision.data.labels.validation import BadLabel, SourceImage
from kfvision.data.source.files import Found, Label

Object = dict[str, Any]

_MAX_OBJECTS = 10_000  # in one image

_Move = Callable[[float, float], tuple[float, float]]


@dataclass
class Annotations(Found):
    """A label has its `objects`, and the `size` that the file states, as width and height, with zeros if it has none.

    In place of a size, `relative: True` says that the places are shares of the image.
    """

    category_ids: dict[str, int] = field(default_factory=dict)
    joints: list[str] = field(default_factory=list)
    limbs: list[tuple[str, str]] = field(default_factory=list)
    flip_pairs: list[tuple[str, str]] | None = None
    sigmas: dict[str, float] = field(default_factory=dict)

    def used_category_ids(self) -> dict[str, int]:
        used = {one["label"] for file in self.files for one in file.label["objects"]}
        return {name: self.category_ids[name] for name in sorted(used & self.category_ids.keys())}


def validate_label(label: Label, image: SourceImage, findings: Counter[str]) -> Label:
    """Puts the annotations into the upright image's pixels, and deals with those that do not fit it."""
    if len(label["objects"]) > _MAX_OBJECTS:
        raise BadLabel(f"it has {len(label['objects']):,} objects, and the limit is {_MAX_OBJECTS:,}")
    move = _to_upright(label, image, findings)
    objects = list(filter(None, (_validate_object(one, move, image, findings) for one in label["objects"])))
    findings["images_without_objects"] += not objects
    findings["crowd_regions"] += sum("crowd" in one for one in objects)
    findings["difficult_objects"] += sum("difficult" in one for one in objects)
    return {"objects": objects}


def flag(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.replace("\u200b", "").replace("\ufeff", "").split()))


def extent(xs: Iterable[float], ys: Iterable[float]) -> list[float]:
    xs, ys = list(xs), list(ys)
    return [min(xs), min(ys), max(xs), max(ys)]


def unturned(box: list[float], degrees: Any) -> list[float]:
    """The extent of a box that CVAT has turned about its centre."""
    angle = math.radians(number(degrees or 0, "a rotation"))
    if not angle:
        return box
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), box[2] - box[0], box[3] - box[1]
    across, down = (cos * width + sin * height - width) / 2, (sin * width + cos * height - height) / 2
    return [box[0] - across, box[1] - down, box[2] + across, box[3] + down]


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
    if stated == (height, width) and orientation >= 5:
        findings["annotations_turned_with_their_image"] += 1
        return lambda x, y: (width - y if orientation in (6, 7) else y, height - x if orientation in (7, 8) else x)
    raise BadLabel(
        f"its annotations are for {stated[0]:g}x{stated[1]:g} pixels, and it has {width}x{height}",
        "sizes_that_disagree_with_the_file",
    )


def _validate_object(raw: Object, move: _Move, image: SourceImage, findings: Counter[str]) -> Object | None:
    result = dict(raw)
    joints = {name: [*move(x, y), *rest] for name, (x, y, *rest) in raw.get("joints", {}).items()}
    if joints:
        result["joints"] = joints
        outside = (not (0 <= x <= image.width and 0 <= y <= image.height) for x, y, *_ in joints.values())
        findings["joints_outside_the_image"] += sum(outside)
    left, top, right, bottom = raw.get("box", (0, 0, 0, 0))
    if right > left and bottom > top:
        box = extent(*zip(move(left, top), move(right, bottom), strict=True))
    elif joints:
        findings["boxes_taken_from_joints"] += 1
        left, top, right, bottom = extent(*zip(*(joint[:2] for joint in joints.values()), strict=True))
        box = [left - 0.5, top - 0.5, right + 0.5, bottom + 0.5]
    else:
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
