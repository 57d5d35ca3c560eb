"""Layout's label formats: MatterportLayout's JSON, and the corner text files of PanoContext and Stanford 2D-3D.

To add a format, write a function like `_from_json`, and list it among the readers in `find_layouts`.
"""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import shapely

from kfvision.data.labels.paths import ImagesByStem, ListedNames, split_of_folder
from kfvision.data.labels.reading import (
    MAX_SMALL_FILE_BYTES,
    Malformed,
    find_lists,
    give_splits,
    lines_of,
    note_unsplit,
    number,
    read_all,
    read_bytes,
    read_lists,
    text_unless_unrelated,
    with_suffix,
)
from kfvision.data.labels.validation import BadLabel, SourceImage
from kfvision.data.source.files import Found, Label, LabelledFile, Source, media_files, note_unlabelled
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.media import IMAGES
from kfvision.storage import Entry
from kfvision.system.text import ascii_in
from kfvision.tasks.layout.geometry import Floats, aspect_fault, left_to_right, room_of

_USUAL_SIZE = 1024, 512  # the published text files are for this size, whatever their images have
_MOST_LEAN = 0.005  # of the width
_NOTABLE_SPREAD, _MOST_SPREAD = 1.1, 1.5  # of the highest ceiling that a corner gives, over the lowest
_FURTHEST, _HIGHEST = 1000, 50  # camera heights

_MAX_CORNERS = 1000
_IMAGE_FOLDER = re.compile(r"(^|/)(imgs?|images?|rgb|panos?|panoramas?)/[^/]+$", re.IGNORECASE)
_LABEL_ENDING = re.compile(r"_label(?=\.\w+$)", re.IGNORECASE)
_STARTS_LIKE_CORNERS = re.compile(r"^\W*\d[\d.,e+-]*[ \t\xa0,;\"]+-?\d[\d.,e+-]*\W*$", re.MULTILINE | re.IGNORECASE)


def find_layouts(source: Source) -> Found:
    """A panorama that has both is read from its JSON, which is not rounded to pixels."""
    images = media_files(source)
    by_stem, found, kinds = ImagesByStem(images), Found([], ""), dict[str, None]()
    lists = _find_lists(source, by_stem)
    labelled_by: dict[Entry, Entry] = {}
    readers = (".json", "MatterportLayout JSON", _from_json), (".txt", "corner text files", _from_text)
    for suffix, kind, read in readers:
        entries = [one for one in with_suffix(source, suffix) if one not in lists and one.size <= MAX_SMALL_FILE_BYTES]
        for entry, content in zip(entries, read_all(source, entries), strict=True):
            paired, shown = _panoramas_of(entry, by_stem), printable(entry.key)
            earlier = labelled_by.get(paired[0]) if len(paired) == 1 else None
            if earlier and not earlier.key.lower().endswith(suffix):
                continue
            text = text_unless_unrelated(source, entry, content, partial(_is_label, read, bool(paired)))
            try:
                label = None if text is None else read(text, bool(paired))
                if label is None:
                    continue
                if len(paired) != 1 or earlier:
                    raise Malformed("its name fits several images or labels" if paired else "its image is not there")
                found.files.append(LabelledFile(paired[0], label, split_of_folder(paired[0]) or split_of_folder(entry)))
            except Malformed as error:
                lost = printable(paired[0].key) if len(paired) == 1 and not earlier else shown
                found.missing[lost] = f"in {shown}, {error}"
            kinds[kind] = None
            if len(paired) == 1:
                labelled_by[paired[0]] = entry
    if not kinds:
        raise InputError(
            f"{printable(source.store.uri)} has no layout for its {len(images):,} images. Give each a file of the same "
            "name: MatterportLayout's JSON, or text with x and y of each corner at the ceiling and at the floor."
        )
    found.layout = " and ".join(kinds)
    _apply_lists(source, lists, found)
    note_unsplit(found)
    return note_unlabelled(found, images)


def validate_label(label: Label, image: SourceImage, findings: Counter[str]) -> Label:
    """Turns a label into a floor and a ratio, now that the panorama's size is known, and checks that it is a room."""
    if fault := aspect_fault(image.height, image.width):
        raise BadLabel(fault, "images_that_are_no_panoramas")
    has_floor = "floor" in label  # else it has two `points` for each corner, in pixels
    if (len(label["floor"]) if has_floor else len(label["points"]) // 2) < 3:
        raise BadLabel("its room has fewer than three corners")
    floor, ratio = (label["floor"], label["ratio"]) if has_floor else _from_points(label["points"], image, findings)
    floor = np.array(floor).round(6)
    floor = floor[(floor != np.roll(floor, 1, 0)).any(1)]  # some tools repeat the first corner at the end
    if len(floor) < 3 or abs(floor).max() > _FURTHEST:
        raise BadLabel(f"its room has no area, or reaches past the limit of {_FURTHEST:,} camera heights")
    if ratio > _HIGHEST:
        raise BadLabel(f"its ceiling is {ratio:.0f} camera heights up, and the limit is {_HIGHEST}; check the units")
    room = shapely.Polygon(floor)
    if not room.is_valid:
        raise BadLabel(
            "its floor polygon crosses itself; list the corners wall by wall", "polygons_that_cross_themselves"
        )
    if not room.contains(shapely.Point(0, 0)):
        raise BadLabel("the camera is not inside its floor polygon", "cameras_outside_their_room")
    findings["rooms_that_are_not_convex"] += room.area < 0.999 * room.convex_hull.area
    return {"floor": left_to_right(floor).tolist(), "ratio": round(float(ratio), 6)}


def _from_points(points: list[list[float]], image: SourceImage, findings: Counter[str]) -> tuple[Floats, float]:
    """Of two sizes that the pixels could be for, the one in which the corners agree best on the ceiling's height."""
    pairs, rooms, faults = np.reshape(points, (-1, 2, 2)), [], []
    for size in dict.fromkeys([(image.width, image.height), _USUAL_SIZE]):
        try:
            floor, ratios = room_of(_corners(pairs, size))
            rooms.append((ratios.std() / ratios.mean(), size != (image.width, image.height), floor, np.sort(ratios)))
        except BadLabel as fault:
            faults.append(fault)
    if not rooms:
        raise faults[0]
    _, is_scaled, floor, ratios = min(rooms, key=lambda room: room[:2])
    findings["corners_scaled_from_1024x512"] += is_scaled
    if ratios[-1] > _MOST_SPREAD * ratios[0]:
        raise BadLabel(
            f"its corners put the ceiling anywhere from {ratios[0]:.2f} to {ratios[-1]:.2f} camera heights up; "
            "check each y, and that they are for an image of this size"
        )
    findings["corners_that_disagree_on_the_ceiling"] += bool(ratios[-1] > _NOTABLE_SPREAD * ratios[0])
    return floor, ratios[len(ratios) // 4 : len(ratios) - len(ratios) // 4].mean()


def _corners(pairs: Floats, size: tuple[int, int]) -> Floats:
    shares = (pairs + 0.5) / size
    rows, lean = np.sort(shares[..., 1], 1), (shares[:, 1, 0] - shares[:, 0, 0] + 0.5) % 1 - 0.5
    is_leaning = abs(lean) > _MOST_LEAN
    if is_leaning.any():
        corner = is_leaning.argmax()
        raise BadLabel(
            f"the ceiling and floor points of corner {corner + 1} are {abs(lean[corner]) * size[0]:.0f} px apart in x; "
            "level the panorama, and list each corner's two points together"
        )
    is_placed = (abs(rows - (0.25, 0.75)) < 0.25).all(1) & (abs(shares[:, 0, 0] - 0.5) < 0.51)
    if not is_placed.all():
        corner = is_placed.argmin()
        raise BadLabel(
            f"corner {corner + 1} must have, in pixels of the image, one point above the horizon and one below"
        )
    return np.column_stack([shares[:, 0, 0] + lean / 2, rows])


def _is_label(read: Callable[[str, bool], Label | None], has_image: bool, text: str) -> bool:
    try:
        return read(text, has_image) is not None
    except Malformed:
        return True


def _find_lists(source: Source, by_stem: ImagesByStem) -> dict[Entry, str]:
    """Such as mp3d_train.txt. The corners of test_1.png are no list."""
    plain, lists = find_lists(source), dict[Entry, str]()
    for entry in with_suffix(source, ".txt"):
        if split := plain.get(entry) or split_named(posixpath.basename(entry.key)):
            is_paired = bool(by_stem.nearest(entry.key))
            head = ascii_in(read_bytes(source, entry))[:200]
            signs = entry in plain, not is_paired, not _STARTS_LIKE_CORNERS.search(head)
            if sum(signs) >= 2:
                lists[entry] = split
    return lists


def _panoramas_of(label_file: Entry, by_stem: ImagesByStem) -> Sequence[Entry]:
    """Depth maps and unlevelled copies often have the same name, in other folders."""
    paired = by_stem.nearest(label_file.key) or by_stem.nearest(_LABEL_ENDING.sub("", label_file.key))
    return [image for image in paired if _IMAGE_FOLDER.search(image.key)] or paired


def _from_json(text: str, has_image: bool) -> Label | None:
    try:
        content = json.loads(text.strip("\x1a\0"))
    except (ValueError, RecursionError) as error:
        if has_image or "layoutPoints" in text:
            raise Malformed(f"the JSON is not whole ({error})") from None
        return None
    if not isinstance(content, dict) or not content.keys() & {"layoutPoints", "layoutWalls", "layoutHeight"}:
        return None
    camera, height = (number(content.get(key), key) for key in ("cameraHeight", "layoutHeight"))
    if not 0 < camera < height:
        raise Malformed("cameraHeight must lie between 0 and layoutHeight")
    try:
        points = dict(enumerate(content["layoutPoints"]["points"]))
        starts, ends = zip(*(map(int, wall["pointsIdx"]) for wall in content["layoutWalls"]["walls"]), strict=True)
        places: list[Any] = [points[start]["xyz"] for start in starts]
        floor = [[number(x, "an x") / camera, -number(z, "a z") / camera] for x, _, z in places]
    except (LookupError, TypeError, ValueError, OverflowError):
        raise Malformed("each of layoutWalls.walls must name, in pointsIdx, two points that have xyz") from None
    if ends != (*starts[1:], starts[0]):
        raise Malformed("the walls are no ring: each must start at the point where the one before it ends")
    return {"floor": _at_most(floor, _MAX_CORNERS), "ratio": height / camera - 1}


def _from_text(text: str, has_image: bool) -> Label | None:
    lines = [(place, line.partition("#")[0].strip()) for place, line in enumerate(lines_of(text), 1)]
    lines = [
        (place, line) for place, line in lines if line.strip(',;"') and not re.fullmatch(r"\W*x\W+y\W*", line, re.I)
    ]
    if not _STARTS_LIKE_CORNERS.search("\n".join(line for _, line in lines[:5])) and (lines or not has_image):
        return None
    points = []
    for place, line in _at_most(lines, 2 * _MAX_CORNERS):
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
        raise Malformed(f"there are more than the limit of {_MAX_CORNERS:,} corners")
    return corners


def _apply_lists(source: Source, lists: dict[Entry, str], found: Found) -> None:
    names = ListedNames([file.entry for file in found.files], IMAGES.has_suffix)
    splits = read_lists(source, lists, names, found.notes)
    for entry, split in lists.items():
        if entry.size and found.files and split != "train" and not read_lists(source, {entry: split}, names, []):
            raise InputError(
                f"{printable(source.store.uri_of(entry.key))} names none of the panoramas, so its split is lost. "
                "Write a file's name in each line, or move the list away."
            )
    give_splits(found, splits)
