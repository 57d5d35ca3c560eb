"""COCO's JSON, for instances and for keypoints."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple
from urllib.parse import unquote

from kfvision.data.labels.paths import ListedNames, closest_to, split_of_path
from kfvision.data.labels.reading import Malformed, ascii_head, number, read_bytes, text_unless_unrelated, with_suffix
from kfvision.data.source.files import LabelledFile, Source
from kfvision.errors import InputError, printable
from kfvision.media import IMAGES
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each
from kfvision.tasks.objects.annotations import Annotations, Object, clean_name, extent, flag, unturned

_MAX_BYTES = 2 * 2**30
_HEAD_BYTES = 2**16
_KEYS = ('"images"', '"annotations"', '"categories"', '"licenses"')

_ELSEWHERE = re.compile(r"^(/|\w+:)|(^|/)(upload|images)/\d+/[^/]+$")  # an absolute path, or Label Studio's own

_Categories = dict[str, tuple[str, list[str]]]  # by id: the name, and the names of the joints


def read_coco(source: Source, images: Sequence[Entry], wants_joints: bool) -> Annotations | None:
    files, notes = _choose_files(source, wants_joints)
    if not files:
        return None
    found = Annotations([], "COCO JSON: " + ", ".join(printable(file.entry.key) for file in files[:4]), notes)
    names, labelled_by = ListedNames(images, IMAGES.has_suffix), dict[tuple[Entry, str | None], Entry]()
    for file in sorted(files, key=lambda file: not file.names_joints):
        for one in _read_file(file, names, found, wants_joints, printable(source.store.uri_of(file.entry.key))):
            other = labelled_by.setdefault((one.entry, one.given_split), file.entry)
            if other != file.entry:
                raise InputError(
                    f"In {printable(source.store.uri)}, both {printable(other.key)} and {printable(file.entry.key)} "
                    f"label {printable(one.entry.key)}. Give one as the data, or move one."
                )
            found.files.append(one)
    return found


class _CocoFile(NamedTuple):
    entry: Entry
    content: dict[str, Any]
    split: str | None

    @property
    def names_joints(self) -> bool:
        listed = self.content.get("categories")
        return isinstance(listed, list) and any(isinstance(one, dict) and one.get("keypoints") for one in listed)

    @property
    def image_names(self) -> set[str]:
        return {str(image.get("file_name")) for image in self.content["images"]}

    @property
    def has_keypoints(self) -> bool:
        return any(one.get("keypoints") for one in self.content["annotations"])


def _choose_files(source: Source, wants_joints: bool) -> tuple[list[_CocoFile], list[str]]:
    """The JSON files to read, and notes on those that are left out for being empty."""
    entries = [source.label_file] if source.label_file else with_suffix(source, ".json")
    likely = read_each(source.store, lambda entry: _starts_like_coco(source, entry), entries)
    files = [file for entry in compress(entries, likely) if (file := _parse(source, entry))]
    empty = [file for file in files if not file.content["annotations"]]
    files = _of_the_right_kind([file for file in files if file.content["annotations"]], wants_joints) or files
    if any(file.split == "train" for file in files):  # a file beside them for all images holds nothing more
        folders = {posixpath.dirname(file.entry.key) for file in files if file.split}
        files = [file for file in files if file.split or posixpath.dirname(file.entry.key) not in folders]
    return files, [f"Ignored {printable(one.entry.key)}: it has no annotations." for one in empty if one not in files]


def _of_the_right_kind(files: list[_CocoFile], wants_joints: bool) -> list[_CocoFile]:
    """COCO labels each image twice: once with all objects, and once with the persons' keypoints."""
    right = [file for file in files if file.has_keypoints == wants_joints]
    if wants_joints:
        return right or files
    taken = {(file.split, name) for file in right for name in file.image_names}
    return [one for one in files if not one.has_keypoints or taken.isdisjoint((one.split, n) for n in one.image_names)]


def _starts_like_coco(source: Source, entry: Entry) -> bool:
    head = ascii_head(source, entry, _HEAD_BYTES)
    return not head.lstrip().startswith("[") and any(key in head for key in _KEYS)


def _has_objects(text: str) -> bool:
    has_shapes = any(key in text for key in ('"bbox"', '"keypoints"', '"segmentation"'))
    return has_shapes and '"annotations"' in text


def _parse(source: Source, entry: Entry) -> _CocoFile | None:
    """None for other kinds of JSON, such as captions."""
    text = text_unless_unrelated(source, entry, read_bytes(source, entry, _MAX_BYTES), _has_objects)
    if text is None:
        return None
    try:
        content = json.loads(text.strip("\x1a\0"), object_hook=_without_mask)
    except (ValueError, RecursionError) as error:
        where = printable(source.store.uri_of(entry.key))
        raise InputError(f"{where} is not whole JSON ({error}). Export it again, or move it away.") from None
    parts = [content.get(key) if isinstance(content, dict) else None for key in ("images", "annotations")]
    if not all(isinstance(part, list) and all(isinstance(one, dict) for one in part) for part in parts):
        return None
    if parts[1] and not any("bbox" in one or "keypoints" in one for one in parts[1]):
        return None
    return _CocoFile(entry, content, None if source.label_file else split_of_path(posixpath.splitext(entry.key)[0]))


def _without_mask(record: dict[str, Any]) -> dict[str, Any]:
    """Masks take most of the memory. Only a missing box needs one."""
    polygons = record.pop("segmentation", None)
    if polygons and not record.get("bbox") and isinstance(polygons, list):
        try:
            points = [float(value) for polygon in polygons for value in polygon]
            left, top, right, bottom = extent(points[::2], points[1::2])
            record["bbox"] = [left, top, right - left, bottom - top]
        except (TypeError, ValueError, OverflowError):
            pass
    return record


def _id(value: Any) -> str:
    return str(value).removesuffix(".0")


def _read_file(
    file: _CocoFile, names: ListedNames, found: Annotations, wants_joints: bool, where: str
) -> list[LabelledFile]:
    annotations, images, shown = file.content["annotations"], file.content["images"], printable(file.entry.key)
    categories = _read_categories(file.content.get("categories"), found, wants_joints, where)
    if wants_joints and any(joints for _, joints in categories.values()):
        with_boxes_alone = {key for key, (_, joints) in categories.items() if not joints}
        annotations = [one for one in annotations if _id(one.get("category_id")) not in with_boxes_alone]
    elif wants_joints and file.has_keypoints:
        categories = _with_numbered_joints(categories, annotations, found, where)
    _check_is_in_pixels(file, where)
    by_image = defaultdict(list)
    for annotation in annotations:
        by_image[_id(annotation.get("image_id"))].append(annotation)

    seen, twice, labelled = set(), [], dict[Entry, LabelledFile]()
    namesakes = Counter(posixpath.basename(str(_stated_name(image)).replace("\\", "/")) for image in images)
    for image in images:
        key, name = _id(image.get("id")), _stated_name(image)
        if not isinstance(name, str) or key in seen or image.get("id") is None:
            raise InputError(f"{where}: the image with id {key} lacks a file_name or an id of its own. Correct it.")
        seen.add(key)
        entries = _find_image(name, file, names, namesakes)
        try:
            if len(entries) != 1:
                raise Malformed("several files have this name" if entries else "the file is not there")
            objects = [_read_object(one, categories, wants_joints) for one in by_image.get(key, ())]
            size = [number(image.get(side) or 0, f"its {side}") for side in ("width", "height")]
        except Malformed as error:
            found.missing[printable(entries[0].key if len(entries) == 1 else name)] = f"in {shown}, {error}"
            continue
        if earlier := labelled.get(entries[0]):
            twice.append(printable(entries[0].key))
            objects = max(earlier.label["objects"], objects, key=len)
        labelled[entries[0]] = LabelledFile(entries[0], {"size": size, "objects": objects}, file.split)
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


def _find_image(name: str, file: _CocoFile, names: ListedNames, namesakes: Counter[str]) -> Sequence[Entry]:
    """All that fit equally well. Another machine's path is matched by its last part, if no other image has that."""
    base, path = posixpath.dirname(file.entry.key), name.replace("\\", "/")
    split = file.split or split_of_path(posixpath.splitext(file.entry.key)[0])
    entries = names.find(name, base, split) or names.find(unquote(name.partition("?d=")[2] or name), base, split)
    if not entries and _ELSEWHERE.search(path) and namesakes[posixpath.basename(path)] == 1:
        entries = names.find(posixpath.basename(path), base, split)
    return closest_to(file.entry.key, entries)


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
