"""The label formats of multi-label classification: those of classification, and the classes in those of detection."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from kfvision.data.labels.exports import Answer
from kfvision.data.labels.formats import Format, check_format_name, read_format
from kfvision.data.labels.paths import stem_of
from kfvision.data.labels.tools import TOOLS
from kfvision.data.labels.validation import class_name
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry
from kfvision.tasks.classify.folders import folders_if_classes
from kfvision.tasks.classify.formats import TABLE_KEYS, folder_formats, found_or_refused, given_key
from kfvision.tasks.classify.table_files import Tables, table_files
from kfvision.tasks.classify.tools import classes_in_exports, format_of
from kfvision.tasks.multilabel.tables import NO_CLASS, read_multilabel_tables
from kfvision.tasks.objects import table as box_table
from kfvision.tasks.objects.coco import coco_files
from kfvision.tasks.objects.formats import find_annotations
from kfvision.tasks.objects.voc import voc_files
from kfvision.tasks.objects.yolo import yolo_files

if TYPE_CHECKING:
    from kfvision.tasks.multilabel.task import MultilabelData

_OF_BOXES_ALONE = {"coco": coco_files, "voc": voc_files, "yolo": yolo_files}
_TABLE_KEYS = (*TABLE_KEYS, "label_columns", "label_separator")
_CLASS_TABLE_KEYS = tuple(name for name in _TABLE_KEYS if name != "delimiter")  # a table of boxes has one too


def find_files(source: Source, keys: MultilabelData) -> Found:
    if source.format in _OF_BOXES_ALONE:
        return _from_boxes(source, keys)
    if given_key(keys, _CLASS_TABLE_KEYS) or not _may_have_boxes(source):
        return _from_classes(source, keys)
    try:
        return _from_boxes(source, keys)
    except InputError as error:
        if not _has_files_of_boxes(source):  # any table or text file was tried for boxes
            return _from_classes(source, keys)
        with suppress(InputError):
            return _from_classes(source, keys, with_folders=False)
        ways = {
            "a table gives": ("table", table_files(source)),
            "the folders are": ("folders", folders_if_classes(source)),
        }
        offers = (
            f"\nIf {what} the classes, give {option('data.format', name)}"
            for what, (name, fits) in ways.items()
            if fits
        )
        raise InputError(f"{error}{''.join(offers)}") from None


def _has_files_of_boxes(source: Source) -> bool:
    if source.format != "auto":
        return False
    stems = {stem_of(image.key) for image in source.media}
    return bool(coco_files(source)) or any(
        stem_of(one.key) in stems for one in (*voc_files(source), *yolo_files(source))
    )


def _may_have_boxes(source: Source) -> bool:
    """A labelling tool's classes for whole images come before its boxes."""
    tests = _OF_BOXES_ALONE | {"table": box_table.table_files} | {tool.name: tool.recognise for tool in TOOLS}
    is_recognised = any(test(source) for name, test in tests.items() if source.format in ("auto", name))
    return is_recognised and (source.format == "table" or not classes_in_exports(source))


def _from_boxes(source: Source, keys: MultilabelData) -> Found:
    """A crowd shows its class too."""
    boxes = find_annotations(source, wants_joints=False, missing_labels=keys.missing_labels)
    files = [file._replace(label=sorted({one["label"] for one in file.label["objects"]})) for file in boxes.files]
    found = Found(files, f"the classes in {boxes.layout}", boxes.notes, boxes.missing, noted=boxes.noted)
    if source.format == "auto" and not source.label_file:
        others = set(table_files(source)).difference(box_table.table_files(source))
        with suppress(InputError):
            tables = Tables(source, keys).among(sorted(one for one in others if one.key.endswith((".csv", ".tsv"))))
            for key in [printable(one.entry.key) for one in tables if one.says_labels][:1]:
                found.notes.append(f"{key} names files too, and is not used. To use it, give it as the data.")
    return found


def _from_classes(source: Source, keys: MultilabelData, with_folders: bool = True) -> Found:
    unused: list[str] = []  # notes on the tables that were not read
    folders = folder_formats(given_key(keys, _TABLE_KEYS), unused, may_be_one_class=False)
    formats = [
        Format("table", table_files, partial(read_multilabel_tables, keys=keys, notes=unused), is_last_resort=True),
        *(format_of(tool, keys, unused, _chosen) for tool in TOOLS),
        *(folders if with_folders else ()),
    ]
    check_format_name(source.format, [*(one.name for one in formats), *_OF_BOXES_ALONE])
    found = read_format(source, [one._replace(read=partial(_gathered, one)) for one in formats], lambda label: label)
    remedy = "Add a CSV with the columns file and labels, and rows such as 1.jpg,cat;dog."
    return found_or_refused(found, source, unused, remedy)


def _gathered(format: Format[Found], source: Source, entries: Sequence[Entry]) -> Found | None:
    """The readers give text with a line for each class, and may list a file several times."""
    found = format.read(source, entries)
    if found:
        classes = defaultdict[Entry, set[str]](set)
        for file in found.files:
            classes[file.entry].update(filter(None, file.label.split("\n")))
        once = dict.fromkeys(file._replace(label=None) for file in found.files)
        found.files = [file._replace(label=sorted(classes[file.entry])) for file in once]
    return found


def _chosen(answer: Answer) -> list[str] | None:
    """An answer that was given, and has no choice, says that the image shows no class."""
    (chosen,) = answer.choices.values()
    names = sorted({class_name(name).strip() for name in chosen} - {""})
    return names or (None if answer.may_be_unseen else [NO_CLASS])
