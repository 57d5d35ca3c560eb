"""Pascal VOC: one XML file for each image."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from kfvision.data.labels.paths import ImagesByStem, ListedNames, split_of_folder
from kfvision.data.labels.reading import (
    MAX_SMALL_FILE_BYTES,
    Malformed,
    find_lists,
    give_splits,
    number,
    read_all,
    read_lists,
    text_of,
    with_suffix,
)
from kfvision.data.source.files import LabelledFile, Source
from kfvision.errors import printable
from kfvision.media import IMAGES
from kfvision.storage import Entry
from kfvision.system.text import ascii_in, encoding_named
from kfvision.tasks.objects.annotations import Annotations, Object, clean_name, flag, unturned

_ROOT = re.compile(r"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
_DECLARATION = re.compile(r"<\?xml[^>]*>")


def read_voc(source: Source, images: Sequence[Entry], wants_joints: bool) -> Annotations | None:
    entries = [entry for entry in with_suffix(source, ".xml") if entry.size <= MAX_SMALL_FILE_BYTES]
    found = Annotations([], "Pascal VOC XML")
    by_stem, names = ImagesByStem(images), ListedNames(images, IMAGES.has_suffix)
    labelled_by: dict[Entry, Entry] = {}
    contents = dict(zip(entries, read_all(source, entries), strict=True))
    sound = {entry for entry, content in contents.items() if _ROOT.search(ascii_in(content[:4096]))}
    if not sound:
        return None
    pairs = {entry: by_stem.nearest(entry.key) for entry in entries}
    for entry, paired in sorted(pairs.items(), key=lambda pair: len(pair[1]) != 1):  # a file's own name comes first
        content, shown = contents[entry], printable(entry.key)
        if entry not in sound and not paired:
            continue
        try:
            root = _parse(text_of(source, entry.key, content, _declared_encoding(content)))
            if len(paired) != 1 and (name := _text(root, "filename")):  # a renamed pair keeps the old name inside
                stated = names.find(name, posixpath.dirname(entry.key), split_of_folder(entry))
                paired = [one for one in paired if one in stated] or paired or stated
            if len(paired) != 1:
                raise Malformed("several images have its name" if paired else "its image is not there")
            size = [number(_text(root, f"size/{side}") or 0, side) for side in ("width", "height")]
            offsets = _offsets(root)
            objects = [_read_object(one, offsets) for one in root.iterfind(".//object")]
        except Malformed as error:
            found.missing[printable(paired[0].key) if len(paired) == 1 else shown] = f"in {shown}, {error}"
            continue
        other = labelled_by.setdefault(paired[0], entry)
        if other != entry:
            found.missing[shown] = f"{printable(other.key)} labels {printable(paired[0].key)} too"
        else:
            split = split_of_folder(paired[0]) or split_of_folder(entry)
            found.files.append(LabelledFile(paired[0], {"size": size, "objects": objects}, split))
    if found.files:
        give_splits(found, read_lists(source, find_lists(source), names, found.notes))
    return found if found.files or found.missing else None


def _declared_encoding(content: bytes) -> str | None:
    """As the parser reads it. Real UTF-16 has a byte-order mark, and some tools declare it for any file."""
    names: list[str | None] = []
    parser = expat.ParserCreate()
    parser.XmlDeclHandler = lambda version, encoding, standalone: names.append(encoding)
    with suppress(expat.ExpatError, ValueError, LookupError):  # expat decodes few encodings itself
        parser.Parse(content[:200].lstrip())
    with suppress(LookupError):
        if names and names[0] and not encoding_named(names[0]).name.startswith("utf-16"):
            return names[0]
    return None


def _parse(text: str) -> Element:
    """Entities, default attributes and namespaces can each blow a small file up, so none is expanded."""

    def refuse(*_: object) -> None:
        raise Malformed("there are entities or default attributes, which are not read")

    def plain(tag: str) -> str:
        return tag.rpartition(":")[2].lower()

    parser, tree = expat.ParserCreate(), TreeBuilder()
    parser.EntityDeclHandler = parser.AttlistDeclHandler = parser.SkippedEntityHandler = refuse
    parser.StartElementHandler = lambda tag, attributes: tree.start(plain(tag), {})
    parser.EndElementHandler = lambda tag: tree.end(plain(tag))
    parser.CharacterDataHandler = tree.data
    parser.buffer_text = True
    try:
        parser.Parse(_DECLARATION.sub("", text, 1).strip(" \r\n\t\x1a\0\ufeff"), True)
    except expat.ExpatError as error:
        raise Malformed(f"the XML is not whole ({error})") from None
    root = tree.close()
    if root.tag != "annotation":
        raise Malformed("there is no <annotation>")
    return root


def _text(element: Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None


def _offsets(root: Element) -> tuple[int, int]:
    """Of the near and the far corner. PASCAL counts pixels from 1, Roboflow adds 1 to both, and other tools neither."""
    database = (_text(root, "source/database") or "").lower()
    return (1, 1) if "roboflow" in database else (1, 0) if re.search(r"voc20\d\d", database) else (0, 0)


def _read_object(element: Element, offsets: tuple[int, int]) -> Object:
    name = clean_name(_text(element, "name") or "")
    if not name:
        raise Malformed("an object has no name")
    box = [
        number(_text(element, f"bndbox/{corner}"), f"{corner} of a '{name}'") - offsets[corner.endswith("max")]
        for corner in ("xmin", "ymin", "xmax", "ymax")
    ]
    # A box that was drawn from right to left has its corners swapped.
    box = [min(box[::2]), min(box[1::2]), max(box[::2]), max(box[1::2])]
    attributes = {_text(one, "name"): _text(one, "value") for one in element.iterfind("attributes/attribute")}
    box = unturned(box, attributes.get("rotation"))
    return {"label": name, "box": box} | ({"difficult": True} if flag(_text(element, "difficult")) else {})
