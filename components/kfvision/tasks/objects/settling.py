"""Puts annotations into the upright image's pixels, and deals with those that do not fit it."""

from collections import Counter
from collections.abc import Callable

from kfvision.datasets.settling import BadLabel, SourceImage
from kfvision.datasets.source import Label
from kfvision.tasks.objects.annotations import MAX_OBJECTS, Object, extent

_Move = Callable[[float, float], tuple[float, float]]


def settle(label: Label, image: SourceImage, findings: Counter[str]) -> Label:
    if len(label["objects"]) > MAX_OBJECTS:
        raise BadLabel(f"it has {len(label['objects']):,} objects, and the limit is {MAX_OBJECTS:,}")
    move = _to_upright(label, image, findings)
    objects = [kept for one in label["objects"] if (kept := _settle_object(one, move, image, findings))]
    findings["images_without_objects"] += not objects
    findings["crowd_regions"] += sum("crowd" in one for one in objects)
    findings["difficult_objects"] += sum("difficult" in one for one in objects)
    return {"objects": objects}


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


def _settle_object(raw: Object, move: _Move, image: SourceImage, findings: Counter[str]) -> Object | None:
    result = dict(raw)
    if joints := {name: [*move(x, y), *rest] for name, (x, y, *rest) in raw.get("joints", {}).items()}:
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
