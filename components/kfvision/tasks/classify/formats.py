"""Tells which of the layouts the data has."""

import posixpath
from contextlib import suppress

from kfvision.datasets.archive import Archive
from kfvision.datasets.source import Found, Source
from kfvision.errors import InputError, printable
from kfvision.images import SNIFF_BYTES, has_image_suffix, starts_like_image
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each
from kfvision.tasks.classify.class_folders import find_class_folders
from kfvision.tasks.classify.label_files import SUFFIXES, Candidate, LabelFiles


def find_files(source: Source, label_column: str | int | None) -> Found:
    where, images = printable(source.store.uri), _images(source)
    if not images:
        remedy = "Give the folder that holds the images, and any label file too."
        raise InputError(f"{where} holds {len(source.entries)} files, but no image. {remedy}")
    root = _wrapping_folders(images) if isinstance(source.store, Archive) else ""
    label_files = LabelFiles(source, images, _wrapping_folders(source.entries) if root else "", label_column)
    if source.label_file:
        return _noting_unlisted(label_files.read([label_files.named(source.label_file)]), images)

    candidates, in_folders = label_files.candidates(), None
    with suppress(*((InputError,) if candidates else ())):
        in_folders = find_class_folders(source, images, root)
    has_classes = in_folders and len({file.label for file in in_folders.files}) > 1
    chosen = _choose(candidates, where) if not has_classes or any(one.is_sure for one in candidates) else []
    found = label_files.read(chosen) if chosen else in_folders
    assert found
    if chosen and in_folders and all(file.given_split in ("val", "test") for file in found.files):
        listed = {file.entry for file in found.files}
        found.files += [file for file in in_folders.files if file.entry not in listed and file.given_split == "train"]
        found.layout += ", with class folders for train"
    for other in [one for one in candidates if one not in chosen][:5]:
        found.notes.append(
            f"{printable(other.entry.key)} names images too, and is not used. To use it, give it as the data."
        )
    return _noting_unlisted(found, images) if chosen else found


def _choose(candidates: list[Candidate], where: str) -> list[Candidate]:
    likely = [one for one in candidates if one.is_sure] or candidates
    by_split = [one for one in likely if one.split]
    chosen = by_split if any(one.split == "train" for one in by_split) else likely
    for split in (None, "train", "val", "test"):
        if len(same := [printable(one.entry.key) for one in chosen if one.split == split]) > 1:
            raise InputError(
                f"In {where}, both {same[0]} and {same[1]} label images. Give one as the data, or move one."
            )
    return chosen


def _noting_unlisted(found: Found, images: list[Entry]) -> Found:
    listed = {file.entry.key for file in found.files}
    if unlisted := [entry.key for entry in images if entry.key not in listed]:
        found.notes.append(f"Ignored images that have no label: {len(unlisted):,}, such as {printable(unlisted[0])}.")
    return found


def _wrapping_folders(entries: list[Entry]) -> str:
    """An archive mostly holds the one folder that was packed. The entries are sorted."""
    shared = posixpath.commonprefix([entries[0].key, entries[-1].key])
    return shared[: shared.rfind("/") + 1]


def _images(source: Source) -> list[Entry]:
    def is_image(entry: Entry) -> bool:
        with suppress(OSError):
            return starts_like_image(bytes(source.store.read_range(entry.key, 0, SNIFF_BYTES)))
        return False

    known = (*SUFFIXES, ".json", ".xml")
    unknown = [entry for entry in source.entries if not has_image_suffix(entry.key) and not entry.key.endswith(known)]
    sniffed = {entry for entry, found in zip(unknown, read_each(source.store, is_image, unknown), strict=True) if found}
    return [entry for entry in source.entries if has_image_suffix(entry.key) or entry in sniffed]
