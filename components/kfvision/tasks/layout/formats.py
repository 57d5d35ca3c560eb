"""MatterportLayout's JSON, and the corner text files of PanoContext and Stanford 2D-3D."""

import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from kfvision.datasets.label_text import decode
from kfvision.datasets.media import media_files, note_unlabelled
from kfvision.datasets.source import Found, Label, LabelledFile, Source
from kfvision.datasets.splits import SPLITS
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import (
    MAX_SMALL_FILE_BYTES,
    Malformed,
    lines_of,
    number,
    read_all,
    read_text,
    split_of_path,
    stem_of,
    with_suffix,
)
from kfvision.tasks.objects.pairing import ImagesByStem
from kfvision.tasks.objects.split_lists import find_lists

MAX_CORNERS = 1000
_IMAGE_FOLDER = re.compile(r"(^|/)(imgs?|images?|rgb|panos?|panoramas?)/[^/]+$", re.IGNORECASE)
_LABEL_ENDING = re.compile(r"_label(?=\.\w+$)", re.IGNORECASE)
_STARTS_LIKE_CORNERS = re.compile(r"^\W*\d[\d.,e+-]*[ \t\xa0,;\"]+-?\d[\d.,e+-]*\W*$", re.MULTILINE | re.IGNORECASE)


def find_layouts(source: Source) -> Found:
    """A panorama that has both is read from its JSON, which is not rounded to pixels."""
    images, lists = media_files(source), find_lists(source)
    by_stem, found, kinds = ImagesByStem(images), Found([], ""), dict[str, None]()
    labelled_by: dict[Entry, Entry] = {}
    for suffix, kind, read in (
        (".json", "MatterportLayout JSON", _from_json),
        (".txt", "corner text files", _from_text),
    ):
        entries = [one for one in with_suffix(source, suffix) if one not in lists and one.size <= MAX_SMALL_FILE_BYTES]
        for entry, content in zip(entries, read_all(source, entries), strict=True):
            paired, shown = _panoramas_of(entry, by_stem), printable(entry.key)
            earlier = labelled_by.get(paired[0]) if len(paired) == 1 else None
            if earlier and not earlier.key.lower().endswith(suffix):
                continue
            try:
                if (label := read(decode(content, "", is_whole=False), bool(paired))) is None:
                    continue
                if len(paired) != 1 or earlier:
                    raise Malformed("its name fits several images or labels" if paired else "its image is not there")
                split = split_of_path(posixpath.dirname(paired[0].key)) or split_of_path(posixpath.dirname(entry.key))
                found.files.append(LabelledFile(paired[0], label, split))
            except Malformed as error:
                found.missing[printable(paired[0].key) if len(paired) == 1 and not earlier else shown] = (
                    f"in {shown}, {error}"
                )
            kinds[kind] = None
            labelled_by |= {paired[0]: entry} if len(paired) == 1 else {}
    if not kinds:
        raise InputError(
            f"{printable(source.store.uri)} has no layout for its {len(images):,} images. Give each a file of the same "
            "name: MatterportLayout's JSON, or text with x and y of each corner at the ceiling and at the floor."
        )
    found.layout = " and ".join(kinds)
    _apply_lists(source, lists, found)
    return note_unlabelled(found, images)


def _panoramas_of(label_file: Entry, by_stem: ImagesByStem) -> Sequence[Entry]:
    """Depth maps and unlevelled copies often have the same name, in other folders."""
    paired = by_stem.nearest(label_file.key) or by_stem.nearest(_LABEL_ENDING.sub("", label_file.key))
    return [image for image in paired if _IMAGE_FOLDER.search(image.key)] or paired


def _from_json(text: str, has_image: bool) -> Label | None:
    try:
        content = json.loads(text.strip("\x1a\0"))
    except (ValueError, RecursionError):
        if has_image or "layoutPoints" in text:
            raise Malformed("the JSON is not whole") from None
        return None
    if not isinstance(content, dict) or not content.keys() & {"layoutPoints", "layoutWalls", "layoutHeight"}:
        return None
    camera, height = (number(content.get(key), key) for key in ("cameraHeight", "layoutHeight"))
    if not 0 < camera < height:
        raise Malformed("cameraHeight must lie between 0 and layoutHeight")
    try:
        points = dict(enumerate(content["layoutPoints"]["points"]))
        places: list[Any] = [points[wall["pointsIdx"][0]]["xyz"] for wall in content["layoutWalls"]["walls"]]
        floor = [[number(x, "an x") / camera, -number(z, "a z") / camera] for x, _, z in places]
    except (LookupError, TypeError, ValueError):
        raise Malformed("each of layoutWalls.walls must name, in pointsIdx, a point that has xyz") from None
    return {"floor": _at_most(floor, MAX_CORNERS), "ratio": height / camera - 1}


def _from_text(text: str, has_image: bool) -> Label | None:
    lines = [(place, line.partition("#")[0].strip()) for place, line in enumerate(lines_of(text), 1)]
    lines = [
        (place, line) for place, line in lines if line.strip(',;"') and not re.fullmatch(r"\W*x\W+y\W*", line, re.I)
    ]
    if not _STARTS_LIKE_CORNERS.search("\n".join(line for _, line in lines[:5])) and (lines or not has_image):
        return None
    points = []
    for place, line in _at_most(lines, 2 * MAX_CORNERS):
        words = [word for word in (word.strip(',"') for word in line.replace(";", " ").split()) if word]
        words = words if len(words) > 1 else [word.strip('"') for word in line.split(",") if word]
        if len(words) != 2:
            raise Malformed(f"line {place} must hold x and y, and nothing else")
        points.append([number(word, f"a value in line {place}") for word in words])
    if len(points) % 2:
        raise Malformed(f"there are {len(points)} points, and each corner takes two: at the ceiling and at the floor")
    return {"points": points}


def _at_most(corners: list[Any], limit: int) -> list[Any]:
    if len(corners) > limit:
        raise Malformed(f"there are more than the limit of {MAX_CORNERS:,} corners")
    return corners


def _apply_lists(source: Source, lists: dict[Entry, str], found: Found) -> None:
    """A line is a file's name, or a house and a panorama. Of several lists, the furthest from training wins."""
    stems, splits = {stem_of(file.entry.key) for file in found.files}, dict[str | None, str]()
    for entry, split in sorted(lists.items(), key=lambda item: SPLITS.index(item[1])):
        lines = [
            line.strip('"').replace("\\", "/") for line in lines_of(read_text(source, entry)) if line[:1] not in "#"
        ]
        ways = ((stem_of(f"{line}.x"), stem_of(line), stem_of("_".join(line.split()) + ".x")) for line in lines)
        named = [next((stem for stem in own if stem in stems), None) for own in ways]
        splits |= dict.fromkeys(named, split)
        if lost := [line for line, stem in zip(lines, named, strict=True) if stem is None]:
            found.notes.append(
                f"{printable(entry.key)} lists {len(lost):,} panoramas that cannot be used, such as {lost[0]}."
            )
    found.files = [one._replace(given_split=splits.get(stem_of(one.entry.key), one.given_split)) for one in found.files]
