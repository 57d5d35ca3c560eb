"""Which of the data's files are images."""

from collections.abc import Sequence
from contextlib import suppress

from kfvision.datasets.source import LABEL_SUFFIXES, Found, Source
from kfvision.errors import InputError, printable
from kfvision.images import SNIFF_BYTES, has_image_suffix, starts_like_image
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each


def media_files(source: Source) -> list[Entry]:
    """By name, or else by their first bytes."""

    def is_image(entry: Entry) -> bool:
        with suppress(OSError):
            return starts_like_image(bytes(source.store.read_range(entry.key, 0, SNIFF_BYTES)))
        return False

    unknown = [one for one in source.entries if not has_image_suffix(one.key) and not one.key.endswith(LABEL_SUFFIXES)]
    sniffed = {entry for entry, found in zip(unknown, read_each(source.store, is_image, unknown), strict=True) if found}
    if images := [entry for entry in source.entries if has_image_suffix(entry.key) or entry in sniffed]:
        return images
    remedy = "Give the folder that holds the images, and any label file too."
    raise InputError(f"{printable(source.store.uri)} holds {len(source.entries)} files, but no image. {remedy}")


def note_unlabelled(found: Found, images: Sequence[Entry]) -> Found:
    listed = {file.entry.key for file in found.files}
    if unlisted := [one.key for one in images if one.key not in listed and printable(one.key) not in found.missing]:
        found.notes.append(f"Ignored images that have no label: {len(unlisted):,}, such as {printable(unlisted[0])}.")
    return found
