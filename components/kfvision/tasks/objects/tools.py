"""Boxes and keypoints from the exports of labelling tools."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from kfvision.data.labels.exports import Answer, Export, Region, Tool, label_items
from kfvision.data.labels.formats import Format
from kfvision.data.labels.reading import Malformed, number
from kfvision.data.labels.shapes import around, overlap
from kfvision.data.labels.strays import are_strays
from kfvision.data.source.files import Label, Source
from kfvision.errors import printable
from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import UNNAMED, Annotations, Object, clean_name
from kfvision.tasks.objects.joining import join_by_class
from kfvision.tasks.objects.negatives import MissingLabels, ask_if_most

_SAME_OBJECT = 0.5  # the least overlap of two annotators' boxes
_WITH_AREA = {"box", "outline"}
_WITH_JOINTS = {"skeleton", "points", "point"}


def format_of(tool: Tool, wants_joints: bool, missing_labels: MissingLabels) -> Format[Annotations]:
    return Format(tool.name, tool.recognise, partial(_read, tool, wants_joints, missing_labels))


def _read(
    tool: Tool, wants_joints: bool, missing_labels: MissingLabels, source: Source, entries: Sequence[Entry]
) -> Annotations | None:
    notes: list[str] = []
    exports = tool.read(source, entries, notes)
    exports = [export for export in exports if any(one.regions or one.fault for one in export.answers())]
    regions = [region for export in exports for answer in export.answers() for region in answer.regions]
    found, kinds = Annotations([], tool.layout(exports), notes), {region.kind for region in regions}
    if wants_joints and kinds & _WITH_JOINTS:
        used = _WITH_AREA | ({"skeleton"} if "skeleton" in kinds else _WITH_JOINTS)
        _name_joints(found, exports, [region for region in regions if region.kind in used])
    else:  # a skeleton is boxed only where nothing else is, since the box around it may have been drawn too
        used = _WITH_AREA if kinds & _WITH_AREA else {"skeleton"}
    if not exports or (kinds and not kinds & used):
        return None
    has_names = any(region.label for region in regions if region.kind in _WITH_AREA)

    def label_of(answer: Answer) -> Label:
        if answer.fault:
            raise Malformed(answer.fault)
        own = [region for region in answer.regions if region.kind in used]
        if has_names and not all(region.label for region in own):
            raise Malformed("a region has no label")
        objects = _poses(own, found.joints) if found.joints else _boxes(own)
        if answer.is_scaled and not all(answer.size):
            return {"relative": True, "objects": objects}
        return {"size": list(answer.size), "objects": objects} | ({"scaled": True} if answer.is_scaled else {})

    _settle_unseen(source, exports, used, missing_labels)
    found.files = join_by_class(label_items(exports, found, label_of, _agree), printable(source.store.uri), notes)
    found.is_stray = are_strays(entries)
    if found.joints:
        _drop_classes_without_joints(found)
    for kind, count in Counter(region.kind for region in regions if region.kind not in used).items():
        example = next(region.label for region in regions if region.kind == kind)
        notes.append(f"Left out shapes of the kind '{kind}': {count:,}, such as a '{example}'.")
    return found


def _settle_unseen(source: Source, exports: Sequence[Export], used: set[str], rule: MissingLabels) -> None:
    """For the images with no shape, where the tool does not say whether anybody has looked at them."""

    def is_blank(answer: Answer) -> bool:
        is_marked = answer.fault or answer.choices or any(region.kind in used for region in answer.regions)
        return answer.may_be_unseen and not is_marked

    items = [item for export in exports for item in export.items if item.answers and item.files]
    drawn = {item.files[0] for item in items if not is_blank(item.answers[0])}
    blank = {item.files[0] for item in items} - drawn
    if rule == "auto":
        ask_if_most(source, blank, len(drawn), "that the export lists have no shape")
    for item in (item for export in exports for item in export.items) if rule == "ignore" else ():
        item.answers = [answer for answer in item.answers if not is_blank(answer)]


def _name_joints(found: Annotations, exports: Sequence[Export], regions: Sequence[Region]) -> None:
    """In the order of the project's settings, or else by name, so that more labels do not change it."""
    used = {clean_name(name) for region in regions for name in region.joints or ()}
    has_skeletons = any(region.kind == "skeleton" for region in regions)
    listed = [clean_name(name) for one in exports if has_skeletons or one.joints_are_points for name in one.joints]
    others = sorted(used, key=lambda name: (len(name) * name.isdecimal(), name))
    found.joints = list(dict.fromkeys([*listed, *others]))
    limbs = ((clean_name(one), clean_name(other)) for export in exports for one, other in export.limbs)
    found.limbs = [limb for limb in dict.fromkeys(limbs) if set(limb) <= set(found.joints)]


def _boxes(regions: Sequence[Region]) -> list[Object]:
    return [_object(one.label, _box_of(one)) for one in _whole_objects(regions) if one.box or one.joints]


def _box_of(region: Region) -> list[float]:
    return region.box or around(place[:2] for place in (region.joints or {}).values())


def _object(label: str, box: Sequence[float] | None) -> Object:
    return {"label": clean_name(label) or UNNAMED} | ({"box": _rounded(box)} if box else {})


def _rounded(places: Sequence[float]) -> list[float]:
    return [round(number(value, "a place"), 6) for value in places]


def _whole_objects(regions: Sequence[Region]) -> list[Region]:
    """The outlines of one class in one group are the parts of one object. If the group has its box, that counts."""
    groups = defaultdict(list)
    for at, region in enumerate(regions):
        groups[(region.group, region.label) if region.group and region.box else at].append(region)
    whole = []
    for parts in groups.values():
        if len(parts) > 1 and all(part.kind == "outline" for part in parts):
            corners = [corner for part in parts for corner in (_box_of(part)[:2], _box_of(part)[2:])]
            whole.append(parts[0]._replace(box=around(corners)))
        else:
            whole += [part for part in parts if part.kind == "box"] or parts
    return whole


def _poses(regions: Sequence[Region], joints: Sequence[str]) -> list[Object]:
    """A skeleton takes the box of its group. A single point is a joint of the object that `_owner` finds for it."""
    boxes = [region for region in _whole_objects(regions) if region.box]
    poses: list[Object] = [_object(box.label, box.box) | {"joints": {}} for box in boxes]
    by_group = defaultdict[str, list[Object]](list)
    for box, pose in zip(boxes, poses, strict=True):
        by_group[box.group].append(pose)
    boxless: dict[str, Object] = {}
    for region in regions:
        if not region.joints:
            continue
        places = {clean_name(name): [*_rounded((x, y)), seen] for name, (x, y, seen) in region.joints.items()}
        if region.kind == "points" and len(places) != len(joints):
            raise Malformed(f"a '{region.label}' has {len(places)} points, and not {len(joints)}. Use a skeleton")
        tied = by_group[region.group] if region.group else []
        if region.kind != "point":
            free = [pose for pose in tied if not pose["joints"]]
            free = [pose for pose in free if pose["label"] == clean_name(region.label)] or free
            if len(free) == 1:
                free[0].update(_object(region.label, None), joints=places)
            else:
                poses.append(_object(region.label, None) | {"joints": places})
        elif boxes:
            _add_point(_owner(region, tied or poses), places)
        else:
            _add_point(boxless.setdefault(region.group, {"label": UNNAMED, "joints": {}}), places)
    return [*poses, *boxless.values()]


def _owner(point: Region, poses: Sequence[Object]) -> Object:
    """The only object that it can belong to, or else the only one whose box it lies in."""
    ((x, y, _),) = (point.joints or {}).values()
    boxed = [pose for pose in poses if "box" in pose]
    holding = [one for one in boxed if one["box"][0] <= x <= one["box"][2] and one["box"][1] <= y <= one["box"][3]]
    if len(boxed) != 1 and len(holding) != 1:
        raise Malformed(f"a '{point.label}' lies in {len(holding)} boxes. Tie each keypoint to its own box")
    return (holding or boxed)[0]


def _add_point(pose: Object, places: dict[str, list[float]]) -> None:
    if twice := places.keys() & pose["joints"].keys():
        raise Malformed(f"one object has '{min(twice)}' twice. Give each joint its own label, and each object a box")
    pose["joints"] |= places


def _drop_classes_without_joints(found: Annotations) -> None:
    objects = [one for file in found.files for one in file.label["objects"]]
    posed = {one["label"] for one in objects if one["joints"]}
    if others := sorted({one["label"] for one in objects} - posed):
        found.notes.append(f"Left out classes that have no keypoints: {', '.join(others[:10])}.")
        for file in found.files:
            file.label["objects"] = [one for one in file.label["objects"] if one["label"] in posed]


def _agree(first: Label, second: Label) -> bool:
    """No two people draw the same box. They agree if they mark the same objects at about the same places."""
    if first is second:
        return True
    others = list(second["objects"])
    for one in first["objects"]:
        best = max(others, key=partial(_likeness, one), default=None)
        if best is None or _likeness(one, best) < _SAME_OBJECT:
            return False
        others.remove(best)
    return not others


def _likeness(one: Object, other: Object) -> float:
    if one["label"] != other["label"]:
        return 0
    return overlap(one["box"], other["box"]) if "box" in one and "box" in other else 1
