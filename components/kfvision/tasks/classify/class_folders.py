"""Class folders, with or without train, val and test folders above or below them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from kfvision.datasets.frame_folders import is_frame_folder
from kfvision.datasets.source import Found, LabelledFile, Source
from kfvision.datasets.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.storage import Entry

_LAYOUT_HELP = "Put each class's files in a folder of its own, such as cat/1.jpg, or add a CSV of paths and labels."
_UNLABELLED = re.compile(r"(test(ing)?|val(id(ation)?)?|unlabell?ed)[\W_]?(\d*|set|data|images|imgs)", re.IGNORECASE)

Folders = tuple[str, ...]  # those that a file lies in, from the top
Places = dict[Folders, tuple[str, str | None]]  # the class and split of each folder that has them


def find_class_folders(source: Source, entries: Sequence[Entry], root: str) -> Found:
    """`entries` are the images, and `root` is the folder that an archive wraps them in."""
    where = printable(source.store.uri)
    images = {entry: tuple(entry.key.removeprefix(root).split("/")[:-1]) for entry in entries}
    layout, places = _read_layout({folders for folders in images.values() if folders}, where)
    places = _without_unlabelled_test(places)
    if not places:
        example = printable(next(iter(images)).key)
        raise InputError(f"{where} holds {source.medium.plural} such as {example}, but no class folder. {_LAYOUT_HELP}")
    names = {name: unicodedata.normalize("NFC", name) for name, _ in places.values()}
    files = [
        LabelledFile(entry, names[places[folders][0]], places[folders][1])
        for entry, folders in images.items()
        if folders in places
    ]

    notes = []
    if strays := [printable(entry.key) for entry, folders in images.items() if folders not in places]:
        notes.append(f"Ignored unlabelled files, which lie outside the {layout}: {len(strays)}, such as {strays[0]}.")
    used = {"/".join(folders[:depth]) for folders in images.values() for depth in (1, 2)}
    split_tops = {folders[0] for folders, (name, _) in places.items() if folders[0] != name}
    used |= {entry.key.removeprefix(root) for entry in entries if is_frame_folder(entry)}
    if empty := [key for key in source.folders if key not in used and key.rpartition("/")[0] in {"", *split_tops}]:
        notes.append(f"Ignored folders that hold no {source.medium.noun}: {printable(', '.join(empty[:10]))}.")
    return Found(files, layout, notes)


def _read_layout(paths: set[Folders], where: str) -> tuple[str, Places]:
    if len({path[0] for path in paths}) == 1 and _are_splits(split_named(path[1]) for path in paths if path[1:]):
        top = printable(next(iter(paths))[0])
        raise InputError(f"In {where}, the split folders lie in '{top}'. Give that folder.")
    if splits := _split_folders(paths, where):
        depths = {top: _class_depth(path for path in paths if path[0] == top) for top in splits}
        labelled = (path for path in paths if len(path) > depths.get(path[0], len(path)))
        return "class folders under split folders", {
            path: (path[depths[path[0]]], splits[path[0]]) for path in labelled
        }
    below = {path: split_named(path[1]) if len(path) > 1 else None for path in paths}
    if _are_splits(below.values()):
        return "split folders under class folders", {path: (path[0], split) for path, split in below.items()}
    if _are_splits(split_named(path[0]) for path in paths):
        return "", {}
    tops = {path[0] for path in paths}
    unlabelled = {top for top in tops if _UNLABELLED.fullmatch(top)} if len(tops) > 2 else ()  # beside cat/ and dog/
    return "class folders", {path: (path[0], None) for path in paths if path[0] not in unlabelled}


def _split_folders(paths: set[Folders], where: str) -> dict[str, str]:
    """A top folder with a split's name is a split only if it has class folders: 'train' is also a vehicle."""
    nested = sorted({path[0] for path in paths if len(path) > 1})
    splits = {top: split for top in nested if (split := split_named(top))}
    others = sorted({path[0] for path in paths if not split_named(path[0])})
    if len(set(splits.values())) > 1 or (len(splits) <= 1 and not others):
        return splits
    below = {path[1] for path in paths if path[0] in splits and len(path) > 1}
    is_plain = any(top.lower() in ("train", "training") or _UNLABELLED.fullmatch(top) for top in splits)
    if not splits or (others and not is_plain and below.isdisjoint(others)):
        return {}  # bullet_train beside car
    first, second = [*splits, *others][:2]
    raise InputError(
        f"In {where}, '{printable(first)}' looks like a split and '{printable(second)}' like a class. "
        "Give the folder that holds only the class folders, or rename one of the two."
    )


def _class_depth(paths_in_split: Iterable[Folders]) -> int:
    """Unpacking an archive often doubles a folder: seg_train/seg_train/forest."""
    return 2 if all(path[1:2] == path[:1] for path in paths_in_split) else 1


def _are_splits(names: Iterable[str | None]) -> bool:
    found = set(names)
    return "train" in found and len(found) > 1 and None not in found


def _without_unlabelled_test(places: Places) -> Places:
    """ImageFolder needs a class, so unlabelled test images are often put in one folder such as test/unknown."""
    tested = {name for name, split in places.values() if split == "test"}
    trained = {name for name, split in places.values() if split == "train"}
    if len(tested) == 1 and len(trained) > 1 and not tested & trained:
        return {path: place for path, place in places.items() if place[1] != "test"}
    return places
