"""CVAT's XML: "CVAT for images 1.1" and "CVAT for video 1.1", of a job, a task or a project."""

import html
import posixpath
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from xml.etree.ElementTree import Element

from kfvision.data.labels.exports import MAX_EXPORT_BYTES, Answer, Export, Item, Region, Tool, locate, unreadable
from kfvision.data.labels.nearby import below, folder_of
from kfvision.data.labels.paths import split_of_path, stem_of
from kfvision.data.labels.reading import Malformed, files_that_start, number, read_bytes
from kfvision.data.labels.rounds import NOTHING, UNCHECKED
from kfvision.data.labels.shapes import around, around_ellipse, around_turned
from kfvision.data.labels.strays import is_named_like_negatives
from kfvision.data.labels.xml_files import parse_xml, text_at
from kfvision.data.source.files import Source
from kfvision.data.source.splits import split_named
from kfvision.storage import Entry

_ROOT = re.compile(r"<annotations(\s[^>]*)?>.*?<(version|meta|image|track)[\s>/]", re.IGNORECASE | re.DOTALL)
_FRAME = re.compile(r"frame_(\d{6,9})")
_TAG = "tag"  # the question that a tag's own name answers. Each of its attributes is another
_IF_NO_IMAGE = "Export with 'Save images', or name the folder of the images in data.root"
_IF_NO_FRAME = "Export with 'Save images', or put the video's frames into images/, from frame_000000.png on"


@dataclass
class _Task:
    name: str
    subset: str
    holds_negatives: bool
    is_video: bool
    frames: range  # as the export numbers them
    size: tuple[float, float]  # of a video's frames
    folder: str = ""  # below images/. Only a project's export has one for each subset
    items: dict[str, Item] = field(default_factory=dict)  # by their numbers
    gaps: list[range] = field(default_factory=list)

    def add(self, key: str, name: str, subset: str, size: tuple[float, float]) -> Answer:
        path = posixpath.join("images", subset, name.replace("\\", "/").lstrip("/"))
        split, video = split_named(subset or self.subset), self.name if self.is_video else None
        self.items[key] = Item(path, [Answer(size, may_be_unseen=not self.holds_negatives)], split, video)
        return self.items[key].answers[0]

    def frame(self, at: int) -> Answer:
        if str(at) in self.items:
            return self.items[str(at)].answers[0]
        if not self.is_video:
            raise Malformed("the tracks are on separate images, whose names the format for video leaves out")
        return self.add(str(at), f"frame_{at:06}", self.folder, self.size)


def _parse(source: Source, entries: Sequence[Entry]) -> list[Export]:
    exports = []
    for entry in entries:
        try:
            root = parse_xml(source, entry.key, read_bytes(source, entry, MAX_EXPORT_BYTES), "annotations")
            exports.append(_read_export(source, entry, root))
        except Malformed as error:
            raise unreadable(source, entry, error, "Export it again as 'CVAT for images 1.1'") from None
    locate(source, exports)
    return exports


CVAT = Tool("cvat", "CVAT XML", lambda source: files_that_start(source, _ROOT.search, ".xml"), _parse)


def _read_export(source: Source, entry: Entry, root: Element) -> Export:
    tasks = _read_tasks(root, entry)
    for at, image in enumerate(root.iterfind("image")):
        task, key = tasks.get(image.get("task_id", ""), tasks[""]), image.get("id", "")
        width, height = (number(image.get(side) or 0, f"an image's {side}") for side in ("width", "height"))
        key = f"{key}/{at}" if key in task.items else key  # files that were pasted together repeat their ids
        answer = task.add(key, image.get("name", ""), image.get("subset", ""), (width, height))
        for shape in image:
            _add_shape(answer, shape, shape)
        if any(tag.get("label") == UNCHECKED for tag in image.iterfind("tag")):
            task.items[key].answers, task.items[key].is_unchecked = [], True
    for track in root.iterfind("track"):
        _add_track(tasks.get(track.get("task_id", ""), tasks[""]), track)

    listed = [task for task in tasks.values() if task.items]
    there = _frames_there(source, entry) if any(task.is_video for task in listed) else []
    export = Export(entry, [], _IF_NO_FRAME if all(task.is_video for task in listed) else _IF_NO_IMAGE, _TAG)
    split = split_of_path(posixpath.splitext(entry.key)[0])
    for task in listed:
        if task.is_video:
            _check_numbering(source, entry, task.frames, there)
        if root.find("image") is None:
            _add_empty_frames(task, there)
        answers = (answer for item in task.items.values() for answer in item.answers)
        is_begun = any(one.regions or one.choices or one.fault or not one.may_be_unseen for one in answers)
        export.items += [
            replace(item, answers=item.answers if is_begun else [], split=item.split or split)
            for item in task.items.values()
        ]
    _read_skeletons(root, export)
    return export


def _add_track(task: _Task, track: Element) -> None:
    """CVAT writes a track's shape for every frame. One that another program has skipped is not known to be empty."""
    shapes = [(int(number(one.get("frame"), "a frame")), one) for one in track if one.tag != "attribute"]
    for at, shape in shapes:
        if not _is_outside(shape):
            _add_shape(task.frame(at), shape, track)
    for (at, shape), (later, _) in pairwise(shapes):
        if later > at + task.frames.step and not _is_outside(shape):
            task.gaps.append(range(at + 1, later))


def _add_empty_frames(task: _Task, there: Sequence[int]) -> None:
    """The format for video lists no frame that has nothing in it. A frame that was deleted in CVAT has no file."""
    for at in there[bisect_left(there, task.frames.start) : bisect_left(there, task.frames.stop)]:
        if at in task.frames and not any(at in gap for gap in task.gaps):
            task.frame(at)


def _check_numbering(source: Source, entry: Entry, frames: range, there: Sequence[int]) -> None:
    """ffmpeg counts from 1 unless it is told otherwise, and every label would then be one frame late."""
    if frames and frames.start == 0 and there and (there[0], there[-1]) == (1, frames.stop):
        cause = "the frames count from 0, but their files from 1"
        raise unreadable(source, entry, cause, "Number the files from frame_000000 on")


def _read_tasks(root: Element, entry: Entry) -> dict[str, _Task]:
    """By their ids in a project. The export of one task or job has it under the empty id."""
    own = next((one for one in root.iterfind("meta/*") if one.tag in ("task", "job")), Element("task"))
    tasks, offsets = {"": _read_task(root, own, 0, entry)}, defaultdict[str, int](int)
    for element in root.iterfind("meta/project/tasks/task"):
        subset = text_at(element, "subset") or "default"
        task = _read_task(root, element, offsets[subset], entry)
        task.folder = subset
        tasks[text_at(element, "id") or ""] = task
        offsets[subset] = task.frames.stop  # a project numbers the frames of a subset's tasks on from each other
    return tasks


def _read_task(root: Element, element: Element, offset: int, entry: Entry) -> _Task:
    def whole(path: str) -> int:
        return int(number(text_at(element, path) or text_at(root, f"meta/{path}") or 0, f"<{path}>"))

    stated_step = re.search(r"step\s*=\s*([1-9]\d{0,8})", text_at(element, "frame_filter") or "")
    step, first = int(stated_step[1]) if stated_step else 1, offset + whole("start_frame")
    mode = text_at(element, "mode")
    return _Task(
        f"{element.tag} {text_at(element, 'id') or entry.key} {text_at(element, 'name') or ''}".strip(),
        text_at(element, "subset") or "",
        is_named_like_negatives(text_at(element, "name") or ""),
        mode == "interpolation" or (not mode and root.find("image") is None),
        range(first, first + step * whole("size"), step),
        (whole("original_size/width"), whole("original_size/height")),
    )


def _frames_there(source: Source, entry: Entry) -> list[int]:
    media = below(folder_of(entry), source.media) or source.media
    return sorted({int(name[1]) for one in media if (name := _FRAME.fullmatch(stem_of(one.key)))})


def _read_skeletons(root: Element, export: Export) -> None:
    """The limbs are only in the drawing that the project's settings have of each skeleton."""
    for label in root.iterfind("meta/*/labels/label"):
        if text_at(label, "parent") and (name := text_at(label, "name")) and name not in export.joints:
            export.joints.append(name)
        shapes = [dict(re.findall(r'data-([\w-]+)="([^"]*)"', one)) for one in label.findtext("svg", "").split("<")]
        names = {one.get("node-id"): html.unescape(one["label-name"]).strip() for one in shapes if "label-name" in one}
        ends = ((one["node-from"], one.get("node-to")) for one in shapes if "node-from" in one)
        export.limbs += [(names[first], names[second]) for first, second in ends if {first, second} <= names.keys()]


def _add_shape(answer: Answer, shape: Element, owner: Element) -> None:
    """The owner has the label and the group. It is the shape's track, or the shape itself."""
    label, group = owner.get("label", "").strip(), owner.get("group_id", "").lstrip("0")
    if shape.tag == "tag" and label == NOTHING:
        answer.may_be_unseen = False
        return
    if shape.tag == "tag":
        attributes = [(one.get("name", ""), (one.text or "").strip()) for one in shape.iterfind("attribute")]
        for question, choice in [(_TAG, label), *attributes]:
            answer.choices.setdefault(question, []).append(choice)
        return
    try:
        if not label:
            raise Malformed(f"a <{shape.tag}> has no label")
        answer.regions.append(_read_region(shape, label)._replace(group=group))
    except Malformed as error:
        answer.fault = str(error)


def _read_region(shape: Element, label: str) -> Region:
    def numbers(*names: str) -> list[float]:
        return [number(shape.get(name), f"{name} of a '{label}'") for name in names]

    rotation = number(shape.get("rotation") or 0, f"the rotation of a '{label}'")
    match shape.tag:
        case "box":
            return Region("box", label, around_turned(numbers("xtl", "ytl", "xbr", "ybr"), rotation))
        case "polygon":
            return Region("outline", label, around(_points(shape)))
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return Region("outline", label, around_ellipse(x, y, radius_x, radius_y, rotation))
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return Region("outline", label, [left, top, left + width, top + height])
        case "cuboid" if "xtl1" in shape.attrib:
            corners = [f"{corner}{face}" for corner in ("tl", "bl", "tr", "br") for face in "12"]
            return Region("outline", label, around(numbers(f"x{corner}", f"y{corner}") for corner in corners))
        case "polyline":
            return Region("line", label)
        case "skeleton":
            seen = [one for one in shape.iterfind("points") if not _is_outside(one)]
            return Region("skeleton", label, joints={one.get("label", "").strip(): next(_joints(one)) for one in seen})
        case "points":
            places = list(_joints(shape))
            if len(places) == 1:
                return Region("point", label, joints={label: places[0]})
            return Region("points", label, joints={str(at): place for at, place in enumerate(places)})
    raise Malformed(f"a '{label}' is a <{shape.tag}>, which is not read")


def _points(shape: Element) -> list[list[float]]:
    pairs = [pair.split(",") for pair in shape.get("points", "").strip("; ").split(";")]
    if any(len(pair) != 2 for pair in pairs):
        raise Malformed(f"the points of a <{shape.tag}> are not pairs of x and y")
    return [[number(value, f"a point of a <{shape.tag}>") for value in pair] for pair in pairs]


def _joints(shape: Element) -> Iterator[list[float]]:
    return ([x, y, 1 if shape.get("occluded") == "1" else 2] for x, y in _points(shape))


def _is_outside(shape: Element) -> bool:
    """A skeleton has left the picture when all of its points have."""
    if shape.tag == "skeleton" and shape.get("outside") != "1":
        return all(map(_is_outside, shape.iterfind("points")))
    return shape.get("outside") == "1"
