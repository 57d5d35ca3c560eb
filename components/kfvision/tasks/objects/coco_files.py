"""Which of the JSON files are COCO's, and which of those to read."""

import json
import posixpath
from itertools import compress
from typing import Any, NamedTuple

from kfvision.datasets.source import Source
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each
from kfvision.tasks.labels.paths import split_of_path
from kfvision.tasks.labels.reading import ascii_head, read_bytes, text_unless_unrelated, with_suffix
from kfvision.tasks.objects.annotations import extent

_MAX_BYTES = 2 * 2**30
_HEAD_BYTES = 2**16
_KEYS = ('"images"', '"annotations"', '"categories"', '"licenses"')


class CocoFile(NamedTuple):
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


def choose_files(source: Source, wants_joints: bool) -> tuple[list[CocoFile], list[str]]:
    """With notes on those that are left out for being empty."""
    entries = [source.label_file] if source.label_file else with_suffix(source, ".json")
    likely = read_each(source.store, lambda entry: _starts_like_coco(source, entry), entries)
    files = [file for entry in compress(entries, likely) if (file := _parse(source, entry))]
    empty = [file for file in files if not file.content["annotations"]]
    files = _of_the_right_kind([file for file in files if file.content["annotations"]], wants_joints) or files
    if any(file.split == "train" for file in files):  # a file beside them for all images holds nothing more
        folders = {posixpath.dirname(file.entry.key) for file in files if file.split}
        files = [file for file in files if file.split or posixpath.dirname(file.entry.key) not in folders]
    return files, [f"Ignored {printable(one.entry.key)}: it has no annotations." for one in empty if one not in files]


def _of_the_right_kind(files: list[CocoFile], wants_joints: bool) -> list[CocoFile]:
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


def _parse(source: Source, entry: Entry) -> CocoFile | None:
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
    return CocoFile(entry, content, None if source.label_file else split_of_path(posixpath.splitext(entry.key)[0]))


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
