"""Tells the things that lie beside a dataset from the dataset: a tool's output, a second copy, masks and previews."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from kfvision.data.source.files import LABEL_SUFFIXES, Source
from kfvision.data.source.splits import split_named
from kfvision.errors import printable
from kfvision.storage import Entry
from kfvision.storage.store import folders_above

# `runs` alone may be a class of videos, so it counts only with the folders that Ultralytics makes in it.
_TOOLS_FOLDER = re.compile(
    r"(^|/)(wandb|mlruns|mlartifacts|lightning_logs|node_modules|site-packages|work_dirs"
    r"|runs/(detect|segment|classify|pose|obb|track|train|val|predict)(-\w+)?/(exp|train|val|predict|track)[-\d]*)(/|$)"
)
_DERIVED_WORD = re.compile(
    r"masks?|segmentation\w*|(ground)?truth|gt|depth|thumb(nail)?s?|previews?|pred(ict(ion|ed)?)?s?|overlays?|drawn"
    r"|annotated|vi[sz](uali[sz](ation|ed))?s?|results?|outputs?|runs|resized|cache|backups?|bak|copy|old|trash"
)
_ALSO_A_CLASS = re.compile(r"(?<![a-z])(old|trash|copy|drawn)(?![a-z])", re.IGNORECASE)
_DERIVED_ENDING = re.compile(
    r"[ _.-](mask|gt|seg(mentation)?|thumb(nail)?|preview|pred|overlay|depth)([_-]\d+)?$", re.I
)
_PLAIN_NAME = re.compile(
    r"(all|raw|jpe?g|original)?[ _-]?((image|img|photo|video)s?|pictures|pics|clips|media|files|uploads|data(set)?)",
    re.IGNORECASE,
)
_LEAST_COPIED = 0.9  # of a folder's files, for it to be a second copy
_NAMED_FOLDERS = 3


def set_aside(source: Source) -> tuple[Source, list[str]]:
    """The source without the folders that are data in no format, and notes on them."""
    notes = []
    for what, find in (("that a tool wrote", _tools_folders), ("that are a second copy of the data", _second_copies)):
        folders = find(source.entries)
        kept, aside = list[Entry](), list[Entry]()
        for entry in source.entries if folders else ():
            is_data = entry == source.label_file or folders.isdisjoint(folders_above(entry.key))
            (kept if is_data else aside).append(entry)
        if aside and any(source.medium.has_suffix(entry.key) for entry in kept):
            source = source.less(aside)
            notes.append(left_out(f"files {what}", [entry.key for entry in aside]))
    return source, notes


def derived_files(entries: Sequence[Entry]) -> set[Entry]:
    """Masks, previews and the like: named so, or in such a folder, and with the name and place of another file."""
    # The folders around everything say nothing, even if they are called face-masks.
    shared = posixpath.commonprefix([entry.key for entry in entries]).rfind("/") + 1

    def place(key: str) -> tuple[str, ...]:
        *folders, name = key[shared:].split("/")
        own = [one for one in folders if not is_derived_name(one) and not is_plain_name(one)]
        if folders and _ALSO_A_CLASS.search(folders[-1]):  # trash/1.jpg was not made from photos/1.jpg
            own.append(folders[-1])
        return *dict.fromkeys(own), _DERIVED_ENDING.sub("", posixpath.splitext(name)[0])

    suspects = defaultdict(list)
    for entry in entries:
        if is_derived(entry.key[shared:]) or _DERIVED_ENDING.search(posixpath.splitext(entry.key)[0]):
            suspects[posixpath.dirname(entry.key)].append(entry)
    if not suspects:
        return set()
    suspected = {entry for in_folder in suspects.values() for entry in in_folder}
    originals = {place(entry.key) for entry in entries if entry not in suspected}
    names = Counter(one[-1] for one in originals)
    homes = {one[-1]: one[:-1] for one in originals if names[one[-1]] == 1}
    derived = set()
    for folder, in_folder in suspects.items():
        places = [place(entry.key) for entry in in_folder]
        twins = [entry for entry, one in zip(in_folder, places, strict=True) if one in originals]
        is_flat = len({homes[one[-1]] for one in places if one[-1] in homes}) > 1  # one folder for all classes
        if is_flat and not (_ALSO_A_CLASS.search(posixpath.basename(folder)) and places[0][-1].isdecimal()):
            twins = [entry for entry, one in zip(in_folder, places, strict=True) if one[-1] in homes]
        if 2 * len(twins) > len(in_folder):
            derived.update(in_folder)
    return derived


def is_derived(key: str) -> bool:
    """Whether a folder above it is named like masks or predictions. A class may be too, so this only breaks ties."""
    return any(map(is_derived_name, key.split("/")[:-1]))


@lru_cache(maxsize=4096)
def is_derived_name(name: str) -> bool:
    return any(map(_DERIVED_WORD.fullmatch, re.findall(r"[a-z]+", name.lower())))


def is_plain_name(name: str) -> bool:
    """Whether a folder's name says no more than that it holds the data."""
    return _PLAIN_NAME.fullmatch(name) is not None


def left_out(what: str, keys: Collection[str]) -> str:
    """A note that counts these files, and says where they lie."""
    tops = Counter(key.partition("/")[0] + "/" for key in keys if "/" in key)
    places = [f"{count:,} in {top}" for top, count in tops.most_common(_NAMED_FOLDERS)]
    where = f" ({', '.join(places)})" if len(tops) > 1 else ""
    return printable(f"Left out {what}: {len(keys):,}{where}, such as {min(keys)}.")


def _tools_folders(entries: Iterable[Entry]) -> set[str]:
    return set(filter(_TOOLS_FOLDER.search, {posixpath.dirname(entry.key) for entry in entries}))


def _second_copies(entries: Sequence[Entry]) -> set[str]:
    """The folders that hold the tree again, as x/ does with x/cat/1.jpg beside cat/1.jpg.

    A folder with a label file of its own is an export, and one with a split's name was sorted by the user.
    """
    sizes = {entry.key: entry.size for entry in entries}
    copied, held, with_own_labels = Counter[str](), Counter[str](), set[str]()
    for key, size in sizes.items():
        is_label = key.lower().endswith(LABEL_SUFFIXES)
        for folder in folders_above(key):
            rest = key[len(folder) + 1 :]
            held[folder] += not is_label
            if is_label and rest not in sizes:
                with_own_labels.add(folder)
            elif not is_label and "/" in rest and sizes.get(rest) == size:
                copied[folder] += 1
    copies = {folder for folder, count in copied.items() if count >= _LEAST_COPIED * held[folder]}
    return {folder for folder in copies - with_own_labels if not any(map(split_named, folder.split("/")))}
