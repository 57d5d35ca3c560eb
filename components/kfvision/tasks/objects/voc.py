"""Pascal VOC: one XML file for each image."""

import re
from collections.abc import Sequence
from contextlib import suppress
from xml.etree.ElementTree import Element

from kfvision.data.labels.names import NearestNames
from kfvision.data.labels.pairs import (
    by_stated_name,
    images_in,
    in_label_folders,
    pair,
    read_pairs,
    with_images,
    without_rivals,
    without_stray_pairs,
)
from kfvision.data.labels.reading import Malformed, number, read_all, small_files
from kfvision.data.labels.shapes import around
from kfvision.data.labels.split_lists import Declared
from kfvision.data.labels.stems import ImagesByStem
from kfvision.data.labels.strays import are_strays
from kfvision.data.labels.xml_files import parse_xml, text_at
from kfvision.data.source.files import Label, Source
from kfvision.errors import printable
from kfvision.storage import Entry
from kfvision.system.text import ascii_in
from kfvision.tasks.objects.annotations import Annotations, Object, clean_name, flag, unturned
from kfvision.tasks.objects.joining import join_by_class
from kfvision.tasks.objects.negatives import MissingLabels, add_negatives

_ROOT = re.compile(r"<(\w+:)?annotation[\s>/]", re.IGNORECASE)


def voc_files(source: Source) -> list[Entry]:
    if source.label_file and not source.label_file.key.lower().endswith(".xml"):
        return []
    return small_files(source, ".xml")


def read_voc(source: Source, entries: Sequence[Entry], missing_labels: MissingLabels) -> Annotations | None:
    contents = dict(zip(entries, read_all(source, entries), strict=True))
    sound = {entry for entry, content in contents.items() if _ROOT.search(ascii_in(content[:4096]))}
    if not sound:
        return None
    by_stem, names = ImagesByStem(source.media), NearestNames(source)
    by_name = {entry: by_stem.nearest(entry.key) for entry in in_label_folders(entries, sound.__contains__)}

    def images_of(entry: Entry) -> Sequence[Entry]:
        if len(by_name[entry]) != 1:
            with suppress(Malformed):
                if name := text_at(parse_xml(source, entry.key, contents[entry], "annotation"), "filename"):
                    return by_stated_name(by_name[entry], name, entry, names)
        return by_name[entry]

    def read(entry: Entry) -> Label:
        root = parse_xml(source, entry.key, contents[entry], "annotation")
        size, offsets = (
            [number(text_at(root, f"size/{side}") or 0, side) for side in ("width", "height")],
            _offsets(root),
        )
        return {"size": size, "objects": [_read_object(one, offsets) for one in root.iterfind(".//object")]}

    found = Annotations([], "Pascal VOC XML")
    entries = sorted((one for one in by_name if one in sound or by_name[one]), key=lambda one: not by_name[one])
    pairs = without_stray_pairs(pair(entries, images_of), found.notes)
    pairs = without_rivals(pairs, found.notes, lambda entry: bool(by_name[entry]))
    found.is_stray = are_strays(with_images(pairs))
    declared = Declared(source, images_in(pairs), found.notes)
    declared.add_lists()
    found.files = join_by_class(read_pairs(pairs, declared, read, found), printable(source.store.uri), found.notes)
    add_negatives(source, found, declared, missing_labels)
    return found


def _offsets(root: Element) -> tuple[int, int]:
    """Of the near and the far corner. PASCAL counts pixels from 1, Roboflow adds 1 to both, and other tools neither."""
    database = (text_at(root, "source/database") or "").lower()
    return (1, 1) if "roboflow" in database else (1, 0) if re.search(r"voc20\d\d", database) else (0, 0)


def _read_object(element: Element, offsets: tuple[int, int]) -> Object:
    name = clean_name(text_at(element, "name") or "")
    if not name:
        raise Malformed("an object has no name")
    box = [
        number(text_at(element, f"bndbox/{corner}"), f"{corner} of a '{name}'") - offsets[corner.endswith("max")]
        for corner in ("xmin", "ymin", "xmax", "ymax")
    ]
    # A box that was drawn from right to left has its corners swapped.
    box = around([box[:2], box[2:]])
    attributes = {text_at(one, "name"): text_at(one, "value") for one in element.iterfind("attributes/attribute")}
    box = unturned(box, attributes.get("rotation"))
    return {"label": name, "box": box} | ({"difficult": True} if flag(text_at(element, "difficult")) else {})
