"""Class folders, with or without train, val and test folders above them."""

import unicodedata

from kfvision.datasets.source import Found, LabelledFile, Source
from kfvision.datasets.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.images import SNIFF_BYTES, has_image_suffix, starts_like_image
from kfvision.storage import Entry

_LAYOUT_HELP = "Put each class's images in a folder of its own, such as cat/1.jpg or train/cat/1.jpg."
_ONLY_SPLITS = ({"train", "test"}, {"train", "val"}, {"train", "val", "test"})


def find_class_folders(source: Source) -> Found:
    where = printable(source.store.uri)
    images = [(entry, entry.key.split("/")) for entry in source.entries if _is_image(source, entry)]
    if not images:
        raise InputError(f"{where} holds {len(source.entries)} files, but no image. {_LAYOUT_HELP}")

    split_folders = _split_folders([parts for _, parts in images], where)
    class_depth = 1 if split_folders else 0
    files, strays = [], []
    for entry, parts in images:
        if len(parts) > class_depth + 1 and (not split_folders or parts[0] in split_folders):
            name = unicodedata.normalize("NFC", printable(parts[class_depth]))
            files.append(LabelledFile(entry, name, split_folders.get(parts[0])))
        else:
            strays.append(printable(entry.key))
    if not files or (not split_folders and {split_named(file.label) for file in files} in _ONLY_SPLITS):
        raise InputError(
            f"{where} holds images such as {printable(images[0][0].key)}, but no class folder. {_LAYOUT_HELP}"
        )

    notes = [f"Ignored images that lie in no class folder: {len(strays)}, such as {strays[0]}."] if strays else []
    return Found(files, "class folders under split folders" if split_folders else "class folders", notes)


def _split_folders(paths: list[list[str]], where: str) -> dict[str, str]:
    """A top folder with a split's name is a split only if it has class folders: 'train' is also a vehicle."""
    tops = {parts[0] for parts in paths if len(parts) > 1}
    nested = {parts[0] for parts in paths if len(parts) > 2}
    splits = {top: split for top in sorted(nested) if (split := split_named(top))}
    others = sorted(top for top in tops if not split_named(top))
    if len(splits) == 1 and others:
        raise InputError(
            f"In {where}, '{printable(next(iter(splits)))}' looks like a split and '{printable(others[0])}' like a "
            "class. Give the folder that holds only the class folders, or rename one of the two."
        )
    return splits


def _is_image(source: Source, entry: Entry) -> bool:
    if has_image_suffix(entry.key):
        return True
    try:
        return starts_like_image(bytes(source.store.read_range(entry.key, 0, SNIFF_BYTES)))
    except OSError:
        return False
