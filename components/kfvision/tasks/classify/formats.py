"""Classification's label formats. To add one, write its test and its reader in a module, and give it a row here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from kfvision.data.labels.formats import Format, read_format
from kfvision.data.labels.tools import TOOLS
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError, option, printable
from kfvision.media import IMAGES
from kfvision.storage import Entry
from kfvision.tasks.classify.cub import cub_files, read_cub
from kfvision.tasks.classify.folders import read_folders
from kfvision.tasks.classify.table_files import table_files
from kfvision.tasks.classify.tables import read_tables
from kfvision.tasks.classify.tools import format_of

if TYPE_CHECKING:
    from kfvision.tasks.classify.task import ClassifyData

TABLE_KEYS = ("label_column", "path_column", "split_column", "group_column", "delimiter")
_SEPARATORS = ";|, "


def find_files(source: Source, keys: ClassifyData, first: Sequence[Format[Found]] = ()) -> Found:
    """`first` are a task's own formats, which a table's reader would get wrong."""
    unused: list[str] = []  # notes on the tables that were not read
    formats = [
        *first,
        Format("cub", cub_files, read_cub),
        Format("table", table_files, partial(_read_tables, keys=keys, unused=unused), is_last_resort=True),
        *(format_of(tool, keys, unused) for tool in TOOLS),
        *folder_formats(given_key(keys, TABLE_KEYS), unused),
    ]
    remedy = "Put each class's files in a folder of its own, such as cat/1.jpg, or add a CSV of paths and labels."
    return found_or_refused(read_format(source, formats, lambda label: (label,)), source, unused, remedy)


def folder_formats(table_key: str | None, unused: list[str], may_be_one_class: bool = True) -> list[Format[Found]]:
    """`table_key` is one that is set and that only a table obeys."""
    read = partial(_read_folders, table_key=table_key, unused=unused, may_be_one_class=may_be_one_class)
    return [Format(name, _media, read, is_last_resort=True) for name in ("folders", "subfolders")]


def given_key(keys: ClassifyData, names: Sequence[str]) -> str | None:
    return next((f"data.{name}" for name in names if getattr(keys, name) not in (None, (), "none")), None)


def found_or_refused(found: Found | None, source: Source, unused: list[str], remedy: str) -> Found:
    if found is None:
        raise InputError(
            f"{printable(source.store.uri)} holds {source.medium.plural} such as {printable(source.media[0].key)}, but "
            f"no class folder, and no usable label file. {unused[-1] if unused else remedy}"
        )
    found.notes[:0] = unused
    return found


def _read_tables(source: Source, entries: Sequence[Entry], keys: ClassifyData, unused: list[str]) -> Found | None:
    found = read_tables(source, entries, keys, unused)
    if found and source.medium is IMAGES:  # no task gives a video several classes
        found.notes += _note_joined_classes(found, keys)
    return found


def _note_joined_classes(found: Found, keys: ClassifyData) -> list[str]:
    counts = Counter(file.label for file in found.files)

    def joins_classes(label: str) -> bool:
        readings = ({part.strip() for part in label.split(mark)} - {""} for mark in _SEPARATORS)
        return any(len(parts) > 1 and parts <= counts.keys() for parts in readings)

    joined = list(filter(joins_classes, counts.keys() - {*keys.drop_classes, *keys.merge_classes}))
    if not joined:
        return []
    commonest, files = min(joined, key=lambda label: (-counts[label], label)), sum(counts[label] for label in joined)
    return [
        f"Files whose label joins other classes: {files:,}, such as '{printable(commonest)}'. Each such label counts "
        "as a class of its own. If an image can have several classes, use the recipe multilabel-small or multilabel."
    ]


def _media(source: Source) -> list[Entry]:
    return [] if source.label_file and source.format == "auto" else source.media


def _read_folders(
    source: Source, entries: Sequence[Entry], table_key: str | None, unused: list[str], may_be_one_class: bool
) -> Found | None:
    found = read_folders(source, entries)
    if not found:
        return None
    classes = {file.label for file in found.files}
    if (unused and len(classes) < 2) or (not may_be_one_class and len(classes | source.known_classes) < 2):
        return None  # such as images/, beside a table that was meant to give the classes
    if table_key and source.format == "auto":
        raise InputError(
            f"{table_key} is set, but no table in {printable(source.store.uri)} is read by it. {' '.join(unused[:1])}\n"
            f"If the folders are the classes, give {option('data.format', 'folders')}"
        )
    return found
