"""Classification's label formats: class folders, and the tables that label_files.py reads.

To add a format, write a function that gives a `Found`, or None for data of another kind. Try it in `find_files`,
after the branch for a label file that the user has named. Read its files with `read_all`, pass each name through
`class_name`, and take each image's split from `split_of_folder`. The task `video` then reads that format too.
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence

from kfvision.data.labels.paths import stem_of
from kfvision.data.source.archives import Archive
from kfvision.data.source.files import Found, LabelledFile, Source, is_frame_folder, media_files, note_unlabelled
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.tasks.classify.label_files import LabelFiles, TableFile

_LAYOUT_HELP = "Put each class's files in a folder of its own, such as cat/1.jpg, or add a CSV of paths and labels."
_UNLABELLED = re.compile(r"(test(ing)?|val(id(ation)?)?|unlabell?ed)[\W_]?(\d*|set|data|images|imgs)", re.IGNORECASE)

_Folders = tuple[str, ...]  # those that a file lies in, from the top
_Places = dict[_Folders, tuple[str, str | None]]  # the class and split of each folder that has them


def find_files(source: Source, label_column: str | int | None) -> Found:
    where, images = printable(source.store.uri), media_files(source)
    in_a_folder = [entry for entry in images if "/" in entry.key] or images  # a banner may lie beside the one folder
    root = _wrapping_folders(in_a_folder) if isinstance(source.store, Archive) else ""
    label_files = LabelFiles(source, images, _wrapping_folders(source.entries) if root else "", label_column)
    if source.label_file:
        return note_unlabelled(label_files.read([label_files.named(source.label_file)]), images)

    candidates = label_files.candidates()
    if label_files.failed and not any(one.is_sure and one.split in (None, "train") for one in candidates):
        raise label_files.refusal_of(label_files.failed[0])  # its images may lie in folders that are no classes
    if not candidates and not label_files.unusable:
        in_folders: Found | None = find_class_folders(source, images, root)
    else:
        in_folders = _class_folders_beside_tables(source, images, root)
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


def _read_layout(paths: set[_Folders], where: str) -> tuple[str, _Places]:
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


def _split_folders(paths: set[_Folders], where: str) -> dict[str, str]:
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


def _class_depth(paths_in_split: Iterable[_Folders]) -> int:
    """Unpacking an archive often doubles a folder: seg_train/seg_train/forest."""
    return 2 if all(path[1:2] == path[:1] for path in paths_in_split) else 1


def _are_splits(names: Iterable[str | None]) -> bool:
    found = set(names)
    return "train" in found and len(found) > 1 and None not in found


def _without_unlabelled_test(places: _Places) -> _Places:
    """ImageFolder needs a class, so unlabelled test images are often put in one folder such as test/unknown."""
    tested = {name for name, split in places.values() if split == "test"}
    trained = {name for name, split in places.values() if split == "train"}
    if len(tested) == 1 and len(trained) > 1 and not tested & trained:
        return {path: place for path, place in places.items() if place[1] != "test"}
    return places


def _class_folders_beside_tables(source: Source, images: Sequence[Entry], root: str) -> Found | None:
    """Where a table may give the classes, the folders need not."""
    try:
        found = find_class_folders(source, images, root)
    except InputError:
        return None
    return found if len({file.label for file in found.files}) > 1 else None


def _add_folders(found: Found, in_folders: Found, chosen: list[TableFile]) -> bool:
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


def _choose(candidates: list[TableFile], where: str) -> list[TableFile]:
    likely = [one for one in candidates if one.is_sure] or candidates
    if not any(one.split == "train" for one in likely):
        likely += [one._replace(split="train") for one in candidates if _is_trainval(one) and one not in likely]
    by_split = [one for one in likely if one.split]
    chosen = by_split if any(one.split == "train" for one in by_split) else likely
    for split in (None, "train", "val", "test"):
        same = [printable(one.entry.key) for one in chosen if one.split == split]
        if len(same) > 1:
            raise InputError(
                f"In {where}, both {same[0]} and {same[1]} label files. Give one as the data, or move one."
            )
    return chosen


def _is_trainval(candidate: TableFile) -> bool:
    return posixpath.basename(candidate.entry.key).lower().startswith("trainval.")


def _wrapping_folders(entries: list[Entry]) -> str:
    """An archive mostly holds the one folder that was packed. The entries are sorted."""
    shared = posixpath.commonprefix([entries[0].key, entries[-1].key])
    return shared[: shared.rfind("/") + 1]
