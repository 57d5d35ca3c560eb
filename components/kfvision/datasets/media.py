"""Which of the data's files are images, or videos."""

from collections.abc import Sequence
from contextlib import suppress

from kfvision.datasets.frame_folders import is_frame_folder
from kfvision.datasets.source import LABEL_SUFFIXES, Found, Source
from kfvision.errors import InputError, printable
from kfvision.images import SNIFF_BYTES
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each


def media_files(source: Source) -> list[Entry]:
    """By name, or else by their first bytes."""

    medium = source.medium

    def is_named(entry: Entry) -> bool:
        return medium.has_suffix(entry.key) or is_frame_folder(entry)

    def starts_right(entry: Entry) -> bool:
        with suppress(OSError):
            return medium.starts_like(bytes(source.store.read_range(entry.key, 0, SNIFF_BYTES)))
        return False

    unknown = [one for one in source.entries if not is_named(one) and not one.key.endswith(LABEL_SUFFIXES)]
    sniffed = {one for one, found in zip(unknown, read_each(source.store, starts_right, unknown), strict=True) if found}
    if media := [entry for entry in source.entries if is_named(entry) or entry in sniffed]:
        return media
    remedy = f"Give the folder that holds the {medium.plural}, and any label file too."
    raise InputError(f"{printable(source.store.uri)} holds {len(source.entries)} files, but no {medium.noun}. {remedy}")


def note_unlabelled(found: Found, images: Sequence[Entry]) -> Found:
    listed = {file.entry.key for file in found.files}
    if unlisted := [one.key for one in images if one.key not in listed and printable(one.key) not in found.missing]:
        found.notes.append(f"Ignored files that have no label: {len(unlisted):,}, such as {printable(unlisted[0])}.")
    return found
