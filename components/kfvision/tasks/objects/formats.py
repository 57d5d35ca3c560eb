"""The label formats of detection and keypoints.

To add a format, write its test and its reader in a module beside coco.py, and give it a row in `_formats`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from kfvision.data.labels.cvat import CVAT
from kfvision.data.labels.formats import Format, read_format
from kfvision.data.labels.pairs import note_undeclared
from kfvision.data.labels.reading import note_unsplit
from kfvision.data.labels.rounds import UNCHECKED
from kfvision.data.labels.split_lists import Declared, are_splits, settle_lone_split
from kfvision.data.labels.tools import TOOLS
from kfvision.data.source.files import Label, Source, media_files
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import Annotations
from kfvision.tasks.objects.coco import coco_files, read_coco
from kfvision.tasks.objects.negatives import MissingLabels, add_negatives
from kfvision.tasks.objects.table import read_table, table_files
from kfvision.tasks.objects.tools import format_of
from kfvision.tasks.objects.voc import read_voc, voc_files
from kfvision.tasks.objects.yolo import read_yolo, yolo_files

_READ_THEIR_LISTS = ("voc", "yolo")  # they must, to know which images with no label file are data
_OMIT_EMPTY_IMAGES = ("labelme", "table")


def _formats(wants_joints: bool, missing_labels: MissingLabels) -> list[Format[Annotations]]:
    return [
        Format("coco", coco_files, partial(read_coco, wants_joints=wants_joints)),
        Format("voc", voc_files, partial(read_voc, missing_labels=missing_labels)),
        Format("yolo", yolo_files, partial(read_yolo, wants_joints=wants_joints, missing_labels=missing_labels)),
        *(format_of(tool, wants_joints, missing_labels) for tool in TOOLS),
        Format("table", table_files, read_table, is_last_resort=True),
    ]


def find_annotations(source: Source, wants_joints: bool, missing_labels: MissingLabels = "auto") -> Annotations:
    strays, without_joints, readings = list[str](), list[Annotations](), dict[str, Annotations]()

    def read(format: Format[Annotations], source: Source, label_files: Sequence[Entry]) -> Annotations | None:
        found = format.read(source, label_files)
        if found and wants_joints and not found.joints:
            without_joints.append(found)
        elif found and found.is_stray and source.format == "auto":
            strays.append(format.name)
        elif found:
            if format.name in _OMIT_EMPTY_IMAGES or (format.name == "coco" and missing_labels == "negatives"):
                add_negatives(source, found, Declared(source, (file.entry for file in found.files), []), missing_labels)
            if format.name not in _READ_THEIR_LISTS:
                _apply_lists(source, found)
            found.files = settle_lone_split(source, found.files)
            readings[format.name] = found
            return found
        return None

    formats = [one._replace(read=partial(read, one)) for one in _formats(wants_joints, missing_labels)]
    found = read_format(source, formats, _classes_in)
    if found and strays:
        found.notes.append(
            f"Ignored what looks like predictions or a backup. To read it, give {option('data.format', strays[0])}"
        )
    elif strays:
        found = read_format(replace(source, format=strays[0]), formats, _classes_in)
    if found:
        if source.format == "auto" and not any(file.given_split for file in found.files):
            _borrow_splits(source, found, readings)
        note_unsplit(found)
        return found
    images, where = media_files(source), printable(source.store.uri)
    if without_joints:
        raise InputError(
            f"{where} has {without_joints[0].layout}, with no keypoints. Give COCO keypoints, or YOLO pose with a "
            "kpt_shape in its data.yaml. For boxes alone, use a detect recipe."
        )
    for tool in TOOLS:
        for entry in tool.recognise(source)[:1]:
            if tool is CVAT and any(item.is_unchecked for one in tool.read(source, [entry], []) for item in one.items):
                raise InputError(
                    f"In {where}, {printable(entry.key)} is {tool.title}, but has no box that anybody has checked. "
                    f"Delete the tag '{UNCHECKED}' from each image that is done, and export again."
                )
            raise InputError(
                f"In {where}, {printable(entry.key)} is {tool.title}, but nobody has drawn a box or an outline in it. "
                "Predictions and drafts do not count: submit them first. For classes alone, use a classify recipe, and "
                "for points a keypoints recipe."
            )
    raise InputError(
        f"{printable(source.store.uri_of(source.label_file.key)) if source.label_file else where} has no annotations "
        f"that can be read for the {len(images):,} images. Give a folder with COCO JSON, VOC XML, YOLO text files, "
        "a labelling tool's export, or a CSV table with the columns filename, class, xmin, ymin, xmax and ymax."
    )


def _apply_lists(source: Source, found: Annotations) -> None:
    """For the images whose label file states no split. Lists and folders count only if they leave some to train on."""
    unsplit = [file.entry for file in found.files if not file.given_split]
    if not unsplit:
        return
    notes: list[str] = []
    declared = Declared(source, unsplit, notes)
    declared.add_lists()
    kept = [file for file in found.files if file.given_split or declared.has(file.entry)]
    splits = [file.given_split or declared.split_of(file.entry) for file in kept]
    is_listed = declared.splits and not {None, "train"}.isdisjoint(splits)
    if is_listed or (len(unsplit) < len(found.files) and are_splits(splits)):
        found.files = [file._replace(given_split=split) for file, split in zip(kept, splits, strict=True)]
        note_undeclared({one.key for one in unsplit if not declared.has(one)}, found)
        found.notes += notes


def _borrow_splits(source: Source, found: Annotations, readings: dict[str, Annotations]) -> None:
    """Of the same labels in several formats, only a later one may have been split."""
    if "table" not in readings:
        with suppress(InputError):
            readings["table"] = read_table(source, table_files(source))
    for other in readings.values():
        splits = {file.entry: file.given_split for file in other.files}
        if not other.is_stray and are_splits(splits.get(file.entry) for file in found.files):
            found.files = [file._replace(given_split=splits.get(file.entry)) for file in found.files]
            found.notes.append(f"The splits are those of {other.layout}.")
            return


def _classes_in(label: Label) -> list[str]:
    """Those that any format can hold."""
    return [one["label"] for one in label["objects"] if "crowd" not in one]
