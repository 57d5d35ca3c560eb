"""COCO's JSON, for instances and for keypoints."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kfvision.data.labels.exports import unreadable
from kfvision.data.labels.names import NearestNames
from kfvision.data.labels.nearby import no_one_image
from kfvision.data.labels.paths import split_of_path
from kfvision.data.labels.reading import (
    Malformed,
    files_that_start,
    number,
    parse_json,
    read_bytes,
    text_unless_unrelated,
)
from kfvision.data.labels.shapes import around
from kfvision.data.labels.strays import is_second_best, stray_words
from kfvision.data.source.files import LabelledFile, Source
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import Annotations, Object, clean_name, flag, unturned
from kfvision.tasks.objects.joining import join_by_class

_MAX_BYTES = 2 * 2**30
_OWN_KEY = re.compile(r'"(images|annotations|categories|licenses)"\s*:\s*\[\s*[{\]]')

_Categories = dict[str, tuple[str, list[str]]]  # by id: the name, and the names of the joints


def coco_files(source: Source) -> list[Entry]:
    return files_that_start(source, _starts_like_coco, ".json")


def read_coco(source: Source, entries: Sequence[Entry], wants_joints: bool) -> Annotations | None:
    names, notes = NearestNames(source), list[str]()
    least = min(stray_words(entry.key) for entry in entries)
    files: list[_CocoFile] = []
    for entry in sorted(entries, key=lambda entry: stray_words(entry.key)):
        if files and stray_words(entry.key) > least:
            notes.append(f"Ignored {printable(entry.key)}: it is named like predictions or a backup.")
        elif content := _parse(source, entry):
            split = split_of_path(posixpath.splitext(entry.key)[0])
            images = names.find_each([(str(_stated_name(image)), split) for image in content["images"]], entry)
            files.append(_CocoFile(entry, content, None if source.label_file else split, images))
    files = _choose(files, wants_joints, notes)
    if not files:
        return None
    found = Annotations([], "COCO JSON: " + ", ".join(printable(file.entry.key) for file in files[:4]), notes)
    found.is_stray = all(stray_words(file.entry.key) or file.has_scores for file in files)
    parts = [
        (file.entry.key, one)
        for file in sorted(files, key=lambda file: not file.names_joints)
        for one in _read_file(file, found, wants_joints, printable(source.store.uri_of(file.entry.key)))
    ]
    found.files = join_by_class(parts, printable(source.store.uri), notes)
    return found


@dataclass(eq=False)
class _CocoFile:
    entry: Entry
    content: dict[str, Any]
    split: str | None
    candidates: list[Sequence[Entry]]  # for each of its images, the files that the name fits

    @cached_property
    def images(self) -> set[Entry]:
        return {one for entries in self.candidates for one in entries}

    @property
    def categories(self) -> list[dict[str, Any]]:
        listed = self.content.get("categories")
        return [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []

    @cached_property
    def classes(self) -> set[str]:
        """Those that it uses."""
        used = {_id(one.get("category_id")) for one in self.content["annotations"]}
        return {str(one.get("name")) for one in self.categories if _id(one.get("id")) in used}

    @property
    def names_joints(self) -> bool:
        return any(one.get("keypoints") for one in self.categories)

    @cached_property
    def has_keypoints(self) -> bool:
        return any(one.get("keypoints") for one in self.content["annotations"])

    @cached_property
    def has_scores(self) -> bool:
        return {"score" in one for one in self.content["annotations"]} == {True}

    @property
    def is_second_best(self) -> bool:
        return self.has_scores or is_second_best(self.entry.key.removesuffix("result.json"))  # Label Studio's name


def _choose(files: list[_CocoFile], wants_joints: bool, notes: list[str]) -> list[_CocoFile]:
    """Leaves out each kind of file that is not the data, unless there is no other."""

    def without(unwanted: Sequence[_CocoFile], why: str) -> list[_CocoFile]:
        if len(unwanted) == len(files):
            return files
        notes.extend(f"Ignored {printable(file.entry.key)}: {why}." for file in unwanted if why)
        return sorted(set(files).difference(unwanted), key=lambda file: file.entry)

    def repeating(others: list[_CocoFile], among: list[_CocoFile]) -> list[_CocoFile]:
        images = {one for file in among for one in file.images}
        return [file for file in others if not images.isdisjoint(file.images)]

    files = without([one for one in files if not one.content["annotations"]], "it has no annotations")
    files = without([one for one in files if not one.images and not one.split], "none of its images is there")
    # COCO labels each image twice: once with all objects, and once with the persons' keypoints.
    boxed, posed = ([one for one in files if one.has_keypoints == has] for has in (False, True))
    files = without(boxed if wants_joints else repeating(posed, boxed), "")
    best, others = ([one for one in files if one.is_second_best == is_it] for is_it in (False, True))
    classes = {name for one in best for name in one.classes}
    copies = repeating([one for one in others if one.has_scores or one.classes & classes], best)
    files = without(copies, "it looks like predictions or an old copy of another file")
    trains = [one for one in files if one.split == "train"]
    classes, trained = {name for one in trains for name in one.classes}, {one for file in trains for one in file.images}
    unsplit = (one for one in files if not one.split and one.classes & classes)
    wholes = [one for one in unsplit if 2 * len(one.images & trained) > len(trained)]
    return without(wholes, "the files of the splits label its images")


def _starts_like_coco(head: str) -> bool:
    return not head.lstrip().startswith("[") and _OWN_KEY.search(head) is not None


def _has_objects(text: str) -> bool:
    has_shapes = any(key in text for key in ('"bbox"', '"keypoints"', '"segmentation"'))
    return has_shapes and '"annotations"' in text


def _parse(source: Source, entry: Entry) -> dict[str, Any] | None:
    """None for other kinds of JSON, such as captions."""
    text = text_unless_unrelated(source, entry, read_bytes(source, entry, _MAX_BYTES), _has_objects)
    if text is None:
        return None
    try:
        content = parse_json(text, _without_mask)
    except Malformed as error:
        if not any(key in text for key in ('"images"', '"bbox"', '"licenses"')):
            return None
        raise unreadable(source, entry, error) from None
    parts = [content.get(key) if isinstance(content, dict) else None for key in ("images", "annotations")]
    if not all(isinstance(part, list) and all(isinstance(one, dict) for one in part) for part in parts):
        return None
    if parts[1] and not any("bbox" in one or "keypoints" in one for one in parts[1]):
        return None
    return dict(content)


def _without_mask(record: dict[str, Any]) -> dict[str, Any]:
    """Masks take most of the memory. Only a missing box needs one."""
    polygons = record.pop("segmentation", None)
    if polygons and not record.get("bbox") and isinstance(polygons, list):
        try:
            points = [float(value) for polygon in polygons for value in polygon]
            left, top, right, bottom = around(zip(points[::2], points[1::2], strict=False))
            record["bbox"] = [left, top, right - left, bottom - top]
        except (TypeError, ValueError, OverflowError):
            pass
    return record


def _id(value: Any) -> str:
    return str(value).removesuffix(".0")


def _read_file(file: _CocoFile, found: Annotations, wants_joints: bool, where: str) -> list[LabelledFile]:
    annotations, images, shown = file.content["annotations"], file.content["images"], printable(file.entry.key)
    categories = _read_categories(file.content.get("categories"), found, wants_joints, where) if file.images else {}
    if wants_joints and any(joints for _, joints in categories.values()):
        with_boxes_alone = {key for key, (_, joints) in categories.items() if not joints}
        annotations = [one for one in annotations if _id(one.get("category_id")) not in with_boxes_alone]
    elif wants_joints and file.has_keypoints:
        categories = _with_numbered_joints(categories, annotations, found, where)
    if file.images:
        _check_is_in_pixels(file, where)
    by_image = defaultdict(list)
    for annotation in annotations:
        by_image[_id(annotation.get("image_id"))].append(annotation)

    seen, twice, labelled = set(), [], dict[Entry, LabelledFile]()
    for image, entries in zip(images, file.candidates, strict=True):
        key, name = _id(image.get("id")), _stated_name(image)
        if not isinstance(name, str) or key in seen or image.get("id") is None:
            raise InputError(f"{where}: the image with id {key} lacks a file_name or an id of its own. Correct it.")
        seen.add(key)
        try:
            if len(entries) != 1:
                raise Malformed(printable(no_one_image(entries)))
            objects = [_read_object(one, categories, wants_joints) for one in by_image.get(key, ())]
            size = [number(image.get(side) or 0, f"its {side}") for side in ("width", "height")]
        except Malformed as error:
            found.missing[printable(entries[0].key if len(entries) == 1 else name)] = f"in {shown}, {error}"
            continue
        if earlier := labelled.get(entries[0]):
            twice.append(printable(entries[0].key))
            objects = max(earlier.label["objects"], objects, key=len)
        split = file.split or split_named(str(image.get("split", "")))
        labelled[entries[0]] = LabelledFile(entries[0], {"size": size, "objects": objects}, split)
    if twice:
        found.notes.append(f"Kept the larger set of boxes for images listed twice: {len(twice):,}, such as {twice[0]}.")
    if orphans := sum(len(by_image[key]) for key in by_image.keys() - seen):
        found.notes.append(f"Ignored annotations whose image_id is of no image in {shown}: {orphans:,}.")
    return list(labelled.values())


def _check_is_in_pixels(file: _CocoFile, where: str) -> None:
    stated = (one.get("bbox") for one in file.content["annotations"])
    boxes = [box for box in stated if isinstance(box, list) and any(box)]
    if boxes and all(isinstance(value, int | float) and value <= 1 for box in boxes for value in box):
        raise InputError(f"{where}: every bbox lies between 0 and 1, and COCO's are in pixels. Export it again.")


def _stated_name(image: dict[str, Any]) -> Any:
    return image.get("file_name") or image.get("coco_url")


def _read_categories(listed: Any, found: Annotations, wants_joints: bool, where: str) -> _Categories:
    categories: _Categories = {}
    if not isinstance(listed, list):
        raise InputError(f"{where} has no list of categories. Add one, with an id and a name for each.")
    for category in listed:
        if (
            not isinstance(category, dict)
            or category.get("name") in (None, "")
            or _id(category.get("id")) in categories
        ):
            raise InputError(f"{where}: the category {category!r:.80} lacks a name or an id of its own. Correct it.")
        name, key, joints = clean_name(str(category["name"])), _id(category.get("id")), category.get("keypoints")
        joints = [clean_name(str(joint)) for joint in joints] if wants_joints and isinstance(joints, list) else []
        if len(set(joints)) < len(joints):
            raise InputError(f"{where}: two keypoints of '{name}' have one name. Give each its own.")
        categories[key] = name, joints
        if key.removeprefix("-").isdecimal():
            found.category_ids[name] = int(key)  # Roboflow lists an unused parent first, perhaps under the same name
        found.joints_of.setdefault(name, set()).update(joints)
        found.joints += [joint for joint in joints if joint not in found.joints]
        found.limbs += [limb for limb in _limbs(category.get("skeleton"), joints) if limb not in found.limbs]
        sigmas = category.get("sigmas")
        if (
            isinstance(sigmas, list)
            and len(sigmas) == len(joints)
            and all(type(one) is float and one > 0 for one in sigmas)
        ):
            found.sigmas |= dict(zip(joints, sigmas, strict=True))
    return categories


def _limbs(skeleton: Any, joints: list[str]) -> list[tuple[str, str]]:
    """They are only drawn, so what cannot be read is passed over. COCO counts from 1, and some tools from 0."""
    if not isinstance(skeleton, list):
        return []
    pairs = [pair for pair in skeleton if isinstance(pair, list) and list(map(type, pair)) == [int, int]]
    names = dict(enumerate(joints, 0 if any(0 in pair for pair in pairs) else 1))
    return [(names[first], names[second]) for first, second in pairs if first in names and second in names]


def _with_numbered_joints(
    categories: _Categories, annotations: list[Any], found: Annotations, where: str
) -> _Categories:
    """For a file that names no joints: they take the names from another file, or else their numbers."""
    keypoints = (one.get("keypoints") for one in annotations)
    count = next((len(points) // 3 for points in keypoints if isinstance(points, list) and points), 0)
    found.joints = found.joints or [str(joint) for joint in range(count)]
    if count != len(found.joints):
        raise InputError(
            f"{where} has {count} unnamed keypoints, and another file {len(found.joints)}. Name them in its categories."
        )
    return {key: (name, found.joints) for key, (name, _) in categories.items()}


def _read_object(annotation: dict[str, Any], categories: _Categories, wants_joints: bool) -> Object:
    which = f"annotation {annotation.get('id', '')}".strip()
    category = categories.get(_id(annotation.get("category_id")))
    if category is None:
        raise Malformed(f"{which} has category_id {annotation.get('category_id')!r:.40}, which is not listed")
    result: Object = {"label": category[0]}
    points = annotation.get("keypoints") or []
    if wants_joints:
        if points and (not isinstance(points, list) or len(points) != 3 * len(category[1])):
            raise Malformed(f"{which} does not have x, y and visibility for each of the {len(category[1])} keypoints")
        values = [number(value, f"a keypoint of {which}") for value in points]
        triples = zip(category[1], values[::3], values[1::3], values[2::3], strict=False)
        result["joints"] = {name: [x, y, min(2, round(seen) or 1)] for name, x, y, seen in triples if seen > 0}
    box = annotation.get("bbox")
    if box or not result.get("joints"):
        if not isinstance(box, list) or len(box) != 4:
            raise Malformed(f"{which} has no bbox of x, y, width and height")
        left, top, width, height = (number(value, f"the bbox of {which}") for value in box)
        attributes = annotation.get("attributes")
        rotation = attributes.get("rotation") if isinstance(attributes, dict) else 0
        result["box"] = unturned([left, top, left + width, top + height], rotation)
    if annotation.get("area"):
        result["area"] = number(annotation["area"], f"the area of {which}")
    if flag(annotation.get("iscrowd")):
        result["crowd"] = True
    return result
