"""The lists of CUB-200 and NABirds, which are joined by each image's number."""

import posixpath
from collections.abc import Sequence

from kfvision.data.labels.paths import ListedNames
from kfvision.data.labels.reading import MAX_LIST_BYTES, lines_of, read_text, with_suffix
from kfvision.data.labels.validation import class_name
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.errors import printable
from kfvision.storage import Entry

_NEEDED = ("images.txt", "image_class_labels.txt")
_NAMES = (*_NEEDED, "classes.txt", "train_test_split.txt")
_SPLITS = {"1": "train", "0": "test"}


def cub_files(source: Source) -> list[Entry]:
    """Those of the uppermost folder that has the two which are needed."""
    listed = {entry.key: entry for entry in with_suffix(source, *_NAMES)}
    for folder in sorted(set(map(posixpath.dirname, listed)), key=len):
        if all(posixpath.join(folder, name) in listed for name in _NEEDED):
            files = [listed[key] for name in _NAMES if (key := posixpath.join(folder, name)) in listed]
            return files if source.label_file in (None, *files) else []
    return []


def read_cub(source: Source, entries: Sequence[Entry]) -> Found:
    lists = {posixpath.basename(entry.key): _by_number(source, entry) for entry in entries}
    paths, labels, classes, splits = (lists.get(name, {}) for name in _NAMES)
    names, base = ListedNames(source.media, source.medium.has_suffix, source.root), posixpath.dirname(entries[0].key)
    found = Found([], f"CUB's lists, from {printable(entries[0].key)}")
    for number, path in paths.items():
        images = names.find(f"images/{path}", base) or names.find(path, base)
        if len(images) == 1 and number in labels:
            label = class_name(classes.get(labels[number], labels[number]))
            found.files.append(LabelledFile(images[0], label, _SPLITS.get(splits.get(number, ""))))
        elif images or source.medium.has_suffix(path):  # else the line is a title
            cause = "it has no class" if len(images) == 1 else f"{len(images) or 'no'} files have that name"
            found.missing[path] = f"{printable(entries[0].key)} lists it as {number}, but {cause}"
    return found


def _by_number(source: Source, entry: Entry) -> dict[str, str]:
    rows = (line.split(None, 1) for line in lines_of(read_text(source, entry, MAX_LIST_BYTES)))
    return {row[0]: row[1].strip('"') for row in rows if len(row) == 2}
