"""Tells by their content which annotations the data has."""

import posixpath
from collections.abc import Callable

from kfvision.datasets.media import media_files, note_unlabelled
from kfvision.datasets.source import Source
from kfvision.errors import InputError, printable
from kfvision.tasks.labels.reading import ascii_head, with_suffix
from kfvision.tasks.labels.split_lists import note_unsplit
from kfvision.tasks.objects.annotations import Annotations
from kfvision.tasks.objects.coco import read_coco
from kfvision.tasks.objects.voc import read_voc
from kfvision.tasks.objects.yolo import read_yolo

_OWN_FORMATS = {
    "<annotations>": "CVAT's own XML",
    '"from_name"': "Label Studio's own JSON",
    '"imagePath"': "LabelMe's JSON",
}


def find_annotations(source: Source, wants_joints: bool) -> Annotations:
    images, where = media_files(source), printable(source.store.uri)
    readers: dict[tuple[str, ...], Callable[[], Annotations | None]] = {
        (".json",): lambda: read_coco(source, images, wants_joints),
        (".xml",): lambda: read_voc(source, images),
        (".yaml", ".yml", ".txt"): lambda: read_yolo(source, images, wants_joints),
    }
    suffix = source.label_file and posixpath.splitext(source.label_file.key)[1].lower()
    unfit = None
    for suffixes, read in readers.items():
        if (not suffix or suffix in suffixes) and (found := read()):
            if (found.files or found.missing) and (found.joints or not wants_joints):
                note_unsplit(note_unlabelled(found, images))
                return found
            unfit = found
    if unfit and wants_joints:
        raise InputError(
            f"{where} has {unfit.layout}, with no keypoints. Give COCO keypoints, or YOLO pose with a kpt_shape in "
            "its data.yaml. For boxes alone, use a detect recipe."
        )
    for entry in with_suffix(source, ".xml", ".json")[:20]:
        head = ascii_head(source, entry, 2**14)
        for name in (name for mark, name in _OWN_FORMATS.items() if mark in head):
            raise InputError(f"In {where}, {printable(entry.key)} is {name}. Export the project as COCO, VOC or YOLO.")
    raise InputError(
        f"{printable(source.store.uri_of(source.label_file.key)) if source.label_file else where} has no annotations "
        f"that can be read for the {len(images):,} images. Give a folder with COCO JSON, VOC XML or YOLO text files."
    )
