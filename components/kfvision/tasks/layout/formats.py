"""Layout's label formats: MatterportLayout's JSON, and the corner text files of PanoContext and Stanford 2D-3D.

To add a format, write its test and a function like `_from_json`, and give it a row in `_FORMATS`.
"""

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from kfvision.data.labels.formats import Format, read_format
from kfvision.data.labels.joining import join
from kfvision.data.labels.nearby import excluding
from kfvision.data.labels.pairs import (
    images_in,
    in_label_folders,
    pair,
    read_pairs,
    without_rivals,
    without_stray_pairs,
)
from kfvision.data.labels.reading import (
    Malformed,
    lines_of,
    note_unsplit,
    number,
    parse_json,
    read_all,
    small_files,
    text_of,
    values_in,
)
from kfvision.data.labels.split_lists import Declared, is_named_like_a_list, settle_lone_split
from kfvision.data.labels.stems import ImagesByStem
from kfvision.data.source.files import Found, Label, Source, media_files
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.system.text import ascii_in

_MAX_CORNERS = 1000
_LABEL_ENDING = re.compile(r"_label(?=\.\w+$)", re.IGNORECASE)
_OWN_KEY = re.compile(r'"layout(Points|Walls|Height)"')
_STARTS_LIKE_CORNERS = re.compile(r"^\W*\d[\d.,e+-]*[ \t\xa0,;\"]+-?\d[\d.,e+-]*\W*$", re.MULTILINE | re.IGNORECASE)


def find_layouts(source: Source) -> Found:
    found = read_format(source, _FORMATS, lambda label: ())
    if not found:
        raise InputError(
            f"{printable(source.store.uri)} has no layout for its {len(media_files(source)):,} images. Give each a "
            "file of the same name: MatterportLayout's JSON, or text with x and y of each corner at the ceiling and at "
            "the floor."
        )
    note_unsplit(found)
    return found


def _read_matterport(source: Source, entries: Sequence[Entry]) -> Found | None:
    """Unless data.format says otherwise, a panorama with no JSON is read from its text file."""
    return _read(source, [*entries, *(small_files(source, ".txt") if source.format == "auto" else ())])


def _read(source: Source, entries: Sequence[Entry]) -> Found | None:
    contents, by_stem = dict(zip(entries, read_all(source, entries), strict=True)), ImagesByStem(source.media)
    sound = {entry for entry in entries if _is_label(entry, ascii_in(contents[entry]))}
    texts = in_label_folders((one for one in entries if not _is_json(one)), sound.__contains__)
    jsons = in_label_folders(filter(_is_json, entries), sound.__contains__)
    pairs = pair(
        [*jsons, *texts], lambda one: by_stem.nearest(one.key) or by_stem.nearest(_LABEL_ENDING.sub("", one.key))
    )
    # Among label files, one that is named after a panorama must be readable too, unless it is whole JSON or a list.
    others = {one for one in jsons if one not in sound and contents[one].rstrip().endswith((b"}", b"]"))}
    others |= {one for one in texts if one not in sound and is_named_like_a_list(one)}
    pairs = {one: own for one, own in pairs.items() if one in sound or (own and one not in others)}
    if not pairs:
        return None
    found = Found([], "")
    pairs = without_stray_pairs(pairs, found.notes)
    with_json = images_in({one: own for one, own in pairs.items() if _is_json(one)})  # it is not rounded to pixels
    pairs = {one: own for one, own in pairs.items() if _is_json(one) or with_json.isdisjoint(own)}
    pairs = without_rivals(pairs, found.notes)
    declared = Declared(source, images_in(pairs), found.notes)
    declared.add_lists(sound)
    _check_lists(source, declared)

    def read(entry: Entry) -> Label:
        return (_from_json if _is_json(entry) else _from_text)(text_of(source, entry.key, contents[entry]))

    found.files = join(read_pairs(pairs, declared, read, found), printable(source.store.uri), _difference)
    found.files = settle_lone_split(source, found.files)
    kinds = {"MatterportLayout JSON" if _is_json(entry) else "corner text files" for entry in pairs}
    found.layout = " and ".join(sorted(kinds))
    return found


_FORMATS = [
    Format("matterport", partial(small_files, suffix=".json"), _read_matterport),
    Format("corners", partial(small_files, suffix=".txt"), _read, is_last_resort=True),
]


def _is_json(entry: Entry) -> bool:
    return entry.key.lower().endswith(".json")


def _is_label(entry: Entry, text: str) -> bool:
    if _is_json(entry):
        return _OWN_KEY.search(text) is not None
    return _STARTS_LIKE_CORNERS.search("\n".join(line for _, line in _corner_lines(text[:4096])[:5])) is not None


def _check_lists(source: Source, declared: Declared) -> None:
    for place in declared.lost_lists:
        if place.split != "train" and place.split not in declared.splits.values():
            raise InputError(
                f"{printable(source.store.uri_of(place.name))} names none of the panoramas, so its split is lost. "
                f"Write a file's name in each line, or do without it: {excluding([place.name])}"
            )


def _difference(first: Label, second: Label) -> tuple[str, str] | None:
    return None if first == second else (f"{json.dumps(first):.60}...", f"{json.dumps(second):.60}...")


def _from_json(text: str) -> Label:
    content = parse_json(text)
    content = content if isinstance(content, dict) else {}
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


def _corner_lines(text: str) -> list[tuple[int, str]]:
    lines = [(place, line.partition("#")[0].strip()) for place, line in enumerate(lines_of(text), 1)]
    return [(at, line) for at, line in lines if line.strip(',;"') and not re.fullmatch(r"\W*x\W+y\W*", line, re.I)]


def _from_text(text: str) -> Label:
    points = []
    for place, line in _at_most(_corner_lines(text), 2 * _MAX_CORNERS):
        words = values_in(line, fewest=2)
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
