"""The label formats of detection and keypoints, which are told apart by their content.

To add a format, write its reader in a module beside coco.py, and list it in `_READERS`.
"""

import posixpath
from collections.abc import Callable, Sequence

from kfvision.data.labels.reading import ascii_head, note_unsplit, with_suffix
from kfvision.data.source.files import Source, media_files, note_unlabelled
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.tasks.objects.annotations import Annotations
from kfvision.tasks.objects.coco import read_coco
from kfvision.tasks.objects.voc import read_voc
from kfvision.tasks.objects.yolo import read_yolo

# A reader gets the source, its images, and whether joints are wanted. It gives None for data of another format.
_Reader = Callable[[Source, Sequence[Entry], bool], Annotations | None]

# They are tried in this order. Each has the suffixes of the label files that a user may give as the data.
_READERS: dict[_Reader, tuple[str, ...]] = {
    read_coco: (".json",),
    read_voc: (".xml",),
    read_yolo: (".yaml", ".yml", ".txt"),
}
# Formats that are not read, by a text that gives them away.
_UNREAD_FORMATS = {
    "<annotations>": "CVAT's own XML",
    '"from_name"': "Label Studio's own JSON",
    '"imagePath"': "LabelMe's JSON",
}


def find_annotations(source: Source, wants_joints: bool) -> Annotations:
    images, where = media_files(source), printable(source.store.uri)
    suffix = source.label_file and posixpath.splitext(source.label_file.key)[1].lower()
    unfit = None
    for read, suffixes in _READERS.items():
        found = read(source, images, wants_joints) if not suffix or suffix in suffixes else None
        if found and (found.files or found.missing) and (found.joints or not wants_joints):
            note_unsplit(note_unlabelled(found, images))
            return found
        unfit = found or unfit
    if unfit and wants_joints:
        raise InputError(
            f"{where} has {unfit.layout}, with no keypoints. Give COCO keypoints, or YOLO pose with a kpt_shape in "
            "its data.yaml. For boxes alone, use a detect recipe."
        )
    for entry in with_suffix(source, ".xml", ".json")[:20]:
        head = ascii_head(source, entry, 2**14)
        for mark, name in _UNREAD_FORMATS.items():
            if mark in head:
                raise InputError(
                    f"In {where}, {printable(entry.key)} is {name}. Export the project as COCO, VOC or YOLO."
                )
    raise InputError(
        f"{printable(source.store.uri_of(source.label_file.key)) if source.label_file else where} has no annotations "
        f"that can be read for the {len(images):,} images. Give a folder with COCO JSON, VOC XML or YOLO text files."
    )
