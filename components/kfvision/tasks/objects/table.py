"""A table with a row for each box, as TensorFlow's tutorials and Roboflow write it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from kfvision.data.labels.names import NearestNames
from kfvision.data.labels.nearby import no_one_image
from kfvision.data.labels.paths import split_of_path
from kfvision.data.labels.reading import MAX_LIST_BYTES, Malformed, files_that_start, number, read_text, values_in
from kfvision.data.labels.strays import stray_words
from kfvision.data.labels.tables import read_rows
from kfvision.data.source.files import Label, LabelledFile, Source
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.media import IMAGES
from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import UNNAMED, Annotations, clean_name
from kfvision.tasks.objects.joining import join_by_class

_Row = dict[str, str]

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_HEADINGS = {  # the likeliest first
    "filename": ("filename", "imagepath", "filepath", "path", "imagename", "image", "file", "imageid"),
    "class": ("class", "classname", "label", "category", "species"),
    "split": ("split", "subset", "set"),
    **{name: (name,) for name in ("width", "height", "bbox", *_CORNERS)},
}
_NO_CLASSES = {"", "id", "index", "unnamed", "area", "source"}
_DELIMITER = re.compile(r'x[_ ]?min[" ]*([,;\t|])|([,;\t|])[" ]*bbox\b', re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def table_files(source: Source) -> list[Entry]:
    return files_that_start(source, _DELIMITER.search, ".csv", ".tsv")


def read_table(source: Source, entries: Sequence[Entry]) -> Annotations:
    entries = [one for one in entries if not stray_words(one.key)] or entries
    found = Annotations([], "a table of boxes: " + ", ".join(printable(entry.key) for entry in entries[:4]))
    found.is_stray = all(stray_words(one.key) for one in entries)
    parts, names = [], NearestNames(source)
    for entry in entries:
        by_name, split = _rows_by_image(source, entry), split_of_path(posixpath.splitext(entry.key)[0])
        candidates = names.find_each([(name, split) for name in by_name], entry)
        for (name, rows), images in zip(by_name.items(), candidates, strict=True):
            given = split_named(rows[0].get("split", "")) or (None if source.label_file else split)
            try:
                if len(images) != 1:
                    raise Malformed(no_one_image(images))
                parts.append((entry.key, LabelledFile(images[0], _label(rows), given)))
            except Malformed as error:
                lost = images[0].key if len(images) == 1 else name
                found.missing[printable(lost)] = printable(f"in {entry.key}, {error}")
    boxes = [one["box"] for _, file in parts for one in file.label["objects"]]
    if boxes and all(max(box) <= 1 for box in boxes):
        raise InputError(f"In {printable(entries[0].key)}, every corner lies between 0 and 1. Give them in pixels.")
    found.files = join_by_class(parts, printable(source.store.uri), found.notes)
    return found


def _rows_by_image(source: Source, entry: Entry) -> dict[str, list[_Row]]:
    text = read_text(source, entry, MAX_LIST_BYTES)
    delimiter = (header[1] or header[2]) if (header := _DELIMITER.search(text)) else ","
    lines = read_rows(text, delimiter, printable(entry.key), IMAGES.end_of_name)
    columns = next(filter(None, (_columns(line.cells) for line in lines)), {})  # a title may come first
    rows = [
        {name: cells[at] for name, at in columns.items() if at < len(cells)}
        for _, cells in lines
        if not cells[0].startswith("#")
    ]
    rows = [row for row in rows if row.get("filename")]
    if "xmin" not in columns:
        _add_corners(rows, printable(entry.key))
    boxed = {row.get("class") for row in rows if any(map(row.get, _CORNERS))}
    by_image = defaultdict(list)
    for row in rows:
        if "class" not in columns and any(map(row.get, _CORNERS)):
            row["class"] = UNNAMED
        elif row.get("class") not in boxed:  # such as "No finding"
            row["class"] = ""
        by_image[row["filename"]].append(row)
    return by_image


def _columns(header: Sequence[str]) -> dict[str, int]:
    """Empty for a table of other columns, or one with scores, which holds predictions."""
    places = {re.sub("[^a-z]", "", cell.lower()): at for at, cell in enumerate(header)}
    columns = {}
    for name, headings in _HEADINGS.items():
        if heading := next((one for one in headings if one in places), None):
            columns[name] = places[heading]
    unknown = {heading for heading, at in places.items() if at not in columns.values()}
    has_boxes = "filename" in columns and ("bbox" in columns or columns.keys() >= set(_CORNERS))
    is_class_known = "class" in columns or unknown <= _NO_CLASSES
    return columns if has_boxes and is_class_known and unknown.isdisjoint({"score", "confidence"}) else {}


def _add_corners(rows: Sequence[_Row], where: str) -> None:
    """From cells such as [x, y, width, height], as COCO has a box. Some of them must be impossible as corners."""
    boxed = [row for row in rows if row.get("bbox", "").strip("[]() ")]
    impossible = 0
    for row in boxed:
        try:
            x, y, width, height = (number(one, "bbox") for one in values_in(row["bbox"].strip("[]() "), fewest=4))
        except (Malformed, ValueError):
            row["xmin"] = row["bbox"]  # its image is quarantined for that
            continue
        row.update(zip(_CORNERS, map(str, (x, y, x + width, y + height)), strict=True))
        impossible += width < x or height < y
    if 10 * impossible < len(boxed):
        raise InputError(
            f"In {where}, a bbox may end with a size or with a corner. Give the columns xmin, ymin, xmax and ymax."
        )


def _label(rows: Sequence[_Row]) -> Label:
    """A row with no class and no corners stands for an image that shows nothing."""
    cells = [row.get(name, "") for row in rows for name in ("width", "height", *_CORNERS)]
    if any("," in cell for cell in cells) and (unclear := next(filter(_THOUSANDS.fullmatch, cells), None)):
        raise Malformed(f"'{unclear}' may have a mark for thousands; write the numbers without any")
    objects = []
    for row in rows:
        if name := clean_name(row.get("class", "")):
            objects.append({"label": name, "box": [number(row.get(corner) or None, corner) for corner in _CORNERS]})
        elif any(map(row.get, _CORNERS)):
            raise Malformed("a box has no class")
    return {"size": [number(rows[0].get(side) or 0, side) for side in ("width", "height")], "objects": objects}
