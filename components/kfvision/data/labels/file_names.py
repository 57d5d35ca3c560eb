"""What the paths of labelled files say in any format: their splits, and which are versions of one photo."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from kfvision.data.source.files import LabelledFile
from kfvision.data.source.splits import split_named

_SPLIT_IN_A_NAME = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?)(?![a-z])", re.IGNORECASE)
_ROBOFLOW = re.compile(r"(.+?)(_jpe?g|_png)?\.rf\.\w{20,}.*", re.IGNORECASE)  # a.jpg becomes a_jpg.rf.HASH.jpg
_AUGMENTOR = re.compile(r".*_original_(.+)\.\w+_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_AUGMENTED = (
    r"aug(ment(ed|ation)?)?|[hv]?flip(ped)?(lr|tb|ud|[hv])?|mirror(ed)?|rot(at(ed?|ion))?|\d+deg|blur(red)?"
    r"|nois[ey]|bright(er|ness)?|contrast|zoom(ed)?|shear(ed)?|shift(ed)?"
)
_AUGMENTED_NAME = re.compile(
    rf"(?:aug(?:mented)?[_-](?=.*[_-]|\D))?(?P<original>.+?)(?P<changes>([ _.-](?:{_AUGMENTED})[_-]?\d*){{0,6}})",
    re.IGNORECASE,
)
_MAY_BE_AUGMENTED = re.compile(rf"^aug|[ _.-](?:{_AUGMENTED})[_-]?\d*$", re.IGNORECASE)


def give_stated_splits(files: list[LabelledFile]) -> list[LabelledFile]:
    """Where the labels give no split: those of the folders, or else of the files' names, as in test_0012.jpg.

    They count only if they name train and another split, and a file's own class does not: `train` is a vehicle too.
    """
    if any(file.given_split for file in files):
        return files
    shared = posixpath.commonprefix([file.entry.key for file in files]).rfind("/") + 1

    @cache
    def of_folder(folder: str, own_class: str) -> str | None:
        names = folder[shared:].split("/")
        if own_class in names:
            names.remove(own_class)
        return next(filter(None, map(split_named, names)), None)

    def of_name(file: LabelledFile) -> str | None:
        word = _SPLIT_IN_A_NAME.search(posixpath.basename(file.entry.key))
        return split_named(word[0]) if word and word[0].casefold() not in _class_of(file).casefold() else None

    splits = [of_folder(posixpath.dirname(file.entry.key), _class_of(file)) for file in files]
    if not _are_splits(splits):
        splits = list(map(of_name, files))
        if not _are_splits(splits) or 2 * splits.count(None) > len(splits):
            return files
    return [file._replace(given_split=split) for file, split in zip(files, splits, strict=True)]


def group_versions(files: list[LabelledFile]) -> list[LabelledFile]:
    """Puts the augmented versions of one photo, and that photo, into one group. A group in the labels comes first."""
    stems = [posixpath.splitext(posixpath.basename(file.entry.key))[0] for file in files]
    originals = list(map(_original_of, stems))
    if not any(originals):
        return files

    # Folders often number their files alike, so a name means one photo only within its class, or even its folder.
    photos = [
        posixpath.join(_class_of(file), original or stem)
        for file, original, stem in zip(files, originals, stems, strict=True)
    ]
    augmented = {photo for photo, original in zip(photos, originals, strict=True) if original}
    folders = defaultdict(set)
    for file, photo, original in zip(files, photos, originals, strict=True):
        if not original and photo in augmented:
            folders[photo].add(posixpath.dirname(file.entry.key))

    def group_of(file: LabelledFile, photo: str) -> str | None:
        if file.group or photo not in augmented:
            return file.group
        return photo if len(folders[photo]) < 2 else f"{photo} in {posixpath.dirname(file.entry.key)}"

    return [file._replace(group=group_of(file, photo)) for file, photo in zip(files, photos, strict=True)]


def _are_splits(splits: Iterable[str | None]) -> bool:
    named = set(splits)
    return "train" in named and not named.isdisjoint({"val", "test"})


def _original_of(stem: str) -> str | None:
    """The name of the photo that this file was made from, if its name tells of one."""
    if exported := _ROBOFLOW.fullmatch(stem) or ("_original_" in stem and _AUGMENTOR.fullmatch(stem)):
        return exported[1]
    parts = _AUGMENTED_NAME.fullmatch(stem) if _MAY_BE_AUGMENTED.search(stem) else None
    return parts["original"] if parts and parts["original"] != stem else None


def _class_of(file: LabelledFile) -> str:
    return file.label if isinstance(file.label, str) else ""
