"""Tells which of the layouts the data has."""

import posixpath
from contextlib import suppress

from kfvision.datasets.archive import Archive
from kfvision.datasets.media import media_files, note_unlabelled
from kfvision.datasets.source import Found, Source
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.tasks.classify.class_folders import find_class_folders
from kfvision.tasks.classify.label_files import Candidate, LabelFiles
from kfvision.tasks.labels.paths import stem_of


def find_files(source: Source, label_column: str | int | None) -> Found:
    where, images = printable(source.store.uri), media_files(source)
    in_a_folder = [entry for entry in images if "/" in entry.key] or images  # a banner may lie beside the one folder
    root = _wrapping_folders(in_a_folder) if isinstance(source.store, Archive) else ""
    label_files = LabelFiles(source, images, _wrapping_folders(source.entries) if root else "", label_column)
    if source.label_file:
        return note_unlabelled(label_files.read([label_files.named(source.label_file)]), images)

    candidates, in_folders = label_files.candidates(), None
    if label_files.failed and not any(one.is_sure and one.split in (None, "train") for one in candidates):
        raise label_files.refusal_of(label_files.failed[0])  # its images may lie in folders that are no classes
    with suppress(*((InputError,) if candidates or label_files.unusable else ())):
        in_folders = find_class_folders(source, images, root)
    if in_folders and len({file.label for file in in_folders.files}) < 2 and (candidates or label_files.unusable):
        in_folders = None
    if not in_folders and not candidates:
        raise InputError(f"{where} has no class folders, and no usable label file. {label_files.unusable[0]}")
    chosen = _choose(candidates, where) if not in_folders or any(one.is_sure for one in candidates) else []
    if label_column is not None and not chosen:
        remedy = label_files.unusable[0] if label_files.unusable else "Give one as the data."
        raise InputError(f"data.label_column is set, but no table in {where} names its files. {remedy}")
    found = label_files.read(chosen) if chosen else in_folders
    assert found
    if chosen and in_folders and not _add_folders(found, in_folders, chosen):
        chosen, found = [], in_folders
    for other in [one for one in candidates if one.entry not in {used.entry for used in chosen}][:5]:
        found.notes.append(
            f"{printable(other.entry.key)} names files too, and is not used. To use it, give it as the data."
        )
    found.notes += label_files.unusable[:5]
    return note_unlabelled(found, images) if chosen else found


def _add_folders(found: Found, in_folders: Found, chosen: list[Candidate]) -> bool:
    """Gives whether the tables count at all, beside these class folders."""
    listed, splits = {file.entry: file.label for file in found.files}, {file.given_split for file in found.files}
    if splits <= {"val", "test"}:
        found.files += [one for one in in_folders.files if one.entry not in listed and one.given_split not in splits]
        found.layout += ", with class folders for the rest"
        return True
    if not any(one.is_so_named for one in chosen) and 2 * len(listed) < len(in_folders.files):
        return False
    are_numbers = all(stem_of(entry.key).isdecimal() for entry in listed)
    counts = {len(listed), len(set(listed.values())), len({file.label for file in in_folders.files})}
    if are_numbers and len(counts) == 1 and len(listed) < len(in_folders.files):
        return False  # a list of the classes, whose numbers seem to name 0.jpg and 1.jpg
    classes = set(listed.values())
    if other := [
        one for one in in_folders.files if one.label in classes and listed.get(one.entry, one.label) != one.label
    ]:
        example = printable(other[0].entry.key)
        found.notes.append(f"The table overrules the class folder of {len(other):,} files, such as {example}.")
    return True


def _choose(candidates: list[Candidate], where: str) -> list[Candidate]:
    likely = [one for one in candidates if one.is_sure] or candidates
    if not any(one.split == "train" for one in likely):
        likely += [one._replace(split="train") for one in candidates if _is_trainval(one) and one not in likely]
    by_split = [one for one in likely if one.split]
    chosen = by_split if any(one.split == "train" for one in by_split) else likely
    for split in (None, "train", "val", "test"):
        if len(same := [printable(one.entry.key) for one in chosen if one.split == split]) > 1:
            raise InputError(
                f"In {where}, both {same[0]} and {same[1]} label files. Give one as the data, or move one."
            )
    return chosen


def _is_trainval(candidate: Candidate) -> bool:
    return posixpath.basename(candidate.entry.key).lower().startswith("trainval.")


def _wrapping_folders(entries: list[Entry]) -> str:
    """An archive mostly holds the one folder that was packed. The entries are sorted."""
    shared = posixpath.commonprefix([entries[0].key, entries[-1].key])
    return shared[: shared.rfind("/") + 1]
