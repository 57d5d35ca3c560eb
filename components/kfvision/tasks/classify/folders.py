"""Classes that folders give: which level of the tree holds them, and which folders are splits."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from kfvision.data.labels.nearby import excluding
from kfvision.data.source.archives import Archive
from kfvision.data.source.beside import derived_files, is_derived_name, is_plain_name, left_out
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry

_PLAIN_SPLIT = re.compile(
    r"(train(ing)?|test(ing)?|val(id(ation)?)?|unlabell?ed)[\W_]?(\d*|set|data|images|imgs)", re.I
)
_BATCH = re.compile(
    r"(k?fold|batch|part|split|set|day|week|session|run|take|subject|patient|person|user|case|site|cam(era)?)[\W_]*\d+"
    r"|(19|20)\d\d([\W_]?\d\d){1,2}",
    re.IGNORECASE,
)
_PART_OF_A_CLASS = re.compile(r"(19|20)\d\d|[a-c]|front|back|side|top|(in|out)doors?|day|night|new|old|misc")

_Folders = tuple[str, ...]  # those that a file lies in, from the top
_Places = dict[_Folders, tuple[_Folders, str | None]]  # for each path: its folders that may be the class, and its split
_Excluding = Callable[[Collection[str]], str]  # gives the option that leaves out the folders with these names


def read_folders(source: Source, entries: Sequence[Entry]) -> Found | None:
    """With `data.format=subfolders`, the class is the folder that holds the file. None if no file lies in one."""
    where, derived = printable(source.store.uri), derived_files(entries)
    may_be_classes = _in_top_folders_named_so(derived, entries)
    if source.format == "folders":
        derived -= may_be_classes
    paths = {entry: tuple(entry.key.split("/")[:-1]) for entry in entries if entry not in derived}
    wrappers = _count_wrappers(set(paths.values()) - {()}, source)
    leave_out = partial(_excluding_folders, paths.values(), wrappers)
    layout, places = _find_splits({path[wrappers:] for path in paths.values()} - {()}, where, leave_out)
    places = _without_unlabelled_test({path: place for path, place in places.items() if place[0]})
    if not places:
        return None
    candidates = [folders for folders, _ in places.values()]
    if source.format == "auto":
        _check_no_folder_holds_the_others(candidates, where, leave_out)
        level = _class_level(candidates, where)
        if level == 0:
            _check_no_folder_holds_the_data(candidates, where, leave_out)
    else:
        level = -1 if source.format == "subfolders" else 0
    files = []
    for entry, path in paths.items():
        folders, split = places.get(path[wrappers:], ((), None))
        named = [name for name in folders if not is_plain_name(name)] or folders
        if level < len(folders) and folders:
            files.append(
                LabelledFile(entry, unicodedata.normalize("NFC", (named if level < 0 else folders)[level]), split)
            )
    found = Found(files, layout + ", below other folders" * bool(level), noted={entry.key for entry in derived})
    if derived:
        remedy = f" If their folder is a class, give {option('data.format', 'folders')}" * bool(
            derived & may_be_classes
        )
        found.notes.append(left_out("masks, previews and the like", found.noted) + remedy)
    used = {"/".join(entry.key.split("/")[:depth]) for entry in entries for depth in (1, 2)}
    above_classes = {"", *(path[0] for path, (folders, _) in places.items() if path[0] != folders[0])}
    if empty := [key for key in source.folders if key not in used and posixpath.dirname(key) in above_classes]:
        found.notes.append(f"Ignored folders that hold no {source.medium.noun}: {printable(', '.join(empty[:10]))}.")
    return found


def folders_if_classes(source: Source) -> Found | None:
    """Where a table may give the classes, the folders need not."""
    try:
        found = read_folders(source, source.media)
    except InputError:
        return None
    return found if found and len({file.label for file in found.files}) > 1 else None


def _excluding_folders(paths: Iterable[_Folders], wrappers: int, names: Collection[str]) -> str:
    """By their whole paths, since they may lie in a download's folder, or in each split's."""
    folders = set()
    for path in set(paths):
        if depth := next((at + 1 for at in range(wrappers, len(path)) if path[at] in names), 0):
            folders.add(path[:depth])
    least_depth: dict[str, int] = {}  # a folder of that name further down is another thing
    for folder in sorted(folders, key=len):
        least_depth.setdefault(folder[-1], len(folder))
    return excluding(sorted("/".join(folder) for folder in folders if len(folder) == least_depth[folder[-1]]))


def _in_top_folders_named_so(derived: set[Entry], entries: Sequence[Entry]) -> set[Entry]:
    """Those that lie right in a folder such as mask/, where a class could."""
    shared = posixpath.commonprefix([entry.key for entry in entries]).rfind("/") + 1 if derived else 0
    folders = {one: [name for name in one.key[shared:].split("/")[:-1] if not split_named(name)] for one in derived}
    return {one for one, names in folders.items() if len(names) == 1 and is_derived_name(names[0])}


def _count_wrappers(paths: set[_Folders], source: Source) -> int:
    """The folders that hold everything. One that may be the only class stays, unless it is what was packed."""
    shared = len(posixpath.commonprefix(list(paths))) if paths else 0
    below = {path[shared] for path in paths if path[shared:]}
    if isinstance(source.store, Archive) or _are_splits(map(split_named, below)):
        return shared
    names = min(paths, default=())[:shared]
    is_known = not source.known_classes.isdisjoint(names)
    if len(below) > 1 and not is_known and any(map(split_named, names)):
        return next(at for at, name in enumerate(names) if split_named(name))  # those above the only split
    may_be_a_class = is_known or all(map(_is_part_of_a_class, below))
    return shared if len(below) > 1 and (all(map(is_plain_name, names)) or not may_be_a_class) else 0


def _find_splits(paths: set[_Folders], where: str, leave_out: _Excluding) -> tuple[str, _Places]:
    if splits := _split_folders(paths, where, leave_out):
        # Unpacking an archive often doubles a folder, as in seg_train/seg_train/forest.
        below = {top: {path[1] for path in paths if path[0] == top and path[1:]} for top in splits}
        classes = {name for names in below.values() if len(names) > 1 for name in names}
        only = {top: min(names) for top, names in below.items() if len(names) == 1 and not names & classes}
        skipped = {top: 2 if top in only and (only[top] == top or is_plain_name(only[top])) else 1 for top in splits}
        places: _Places = {path: (path[skipped[path[0]] :], splits[path[0]]) for path in paths if path[0] in splits}
        others = {path for path in paths if not split_named(path[0])}
        if "train" not in splits.values() and set().union(*below.values()) & {path[0] for path in others}:
            places |= {path: (path, None) for path in others}  # cat beside val/cat
        return "class folders under split folders", places
    second = {path: split_named(path[1]) if path[1:] else None for path in paths}
    if _are_splits(second.values()):
        return "split folders under class folders", {path: (path[:1] + path[2:], second[path]) for path in paths}
    if _are_splits(split_named(path[0]) for path in paths):
        return "", {}
    tops = {path[0] for path in paths}
    held_out = {top for top in tops if _PLAIN_SPLIT.fullmatch(top) and split_named(top) != "train"}
    unlabelled = {top for top in held_out if top.lower() != "valid" and len(tops) > 2}  # a ticket may be valid
    return "class folders", {path: (path, None) for path in paths if path[0] not in unlabelled}


def _split_folders(paths: set[_Folders], where: str, leave_out: _Excluding) -> dict[str, str]:
    """A top folder with a split's name is a split only if it has class folders: 'train' is also a vehicle."""
    splits = {top: split for top in sorted({path[0] for path in paths if path[1:]}) if (split := split_named(top))}
    others = sorted({path[0] for path in paths if not split_named(path[0])})
    below = Counter(name for top, name in {path[:2] for path in paths if path[1:]} if top in splits)
    is_plain = any(map(_PLAIN_SPLIT.fullmatch, splits))
    if len(set(splits.values())) > 1 or (not others and (len(splits) <= 1 or is_plain or max(below.values()) > 1)):
        return splits
    if not is_plain and below.keys().isdisjoint(others):
        return {}  # bullet_train beside car
    if "train" not in splits.values() and below.keys() <= set(others) and len(others) > 1:
        return splits
    raise InputError(
        printable(
            f"In {where}, '{min(splits)}' looks like a split and '{others[0]}' like a class. If both are classes, "
            f"rename the first. Or leave one side out:\n  {leave_out(others)}\n  {leave_out(splits)}"
        )
    )


def _class_level(paths: list[_Folders], where: str) -> int:
    """Names that repeat beneath each folder may be the classes, as in fold_0/sick and fold_1/sick."""
    level, tops = 0, {path[0] for path in paths}
    while True:
        pairs = {path[level : level + 2] for path in paths if path[level + 1 :] and not is_plain_name(path[level + 1])}
        upper, lower = sorted({one for one, _ in pairs}), sorted({one for _, one in pairs})
        is_repeated = len(lower) > 1 and 3 * len(lower) <= 2 * len(pairs) and 2 * len(upper) > len(tops)
        upper_are_batches = all(_BATCH.fullmatch(name) or is_plain_name(name) for name in upper)
        lower_are_batches = all(map(_is_part_of_a_class, lower))
        if not is_repeated or (lower_are_batches and not upper_are_batches):
            return level
        if not upper_are_batches or (lower_are_batches and min(map(len, paths)) <= level + 2):
            raise InputError(
                printable(
                    f"In {where}, the same folders lie in each of the others, and may be the classes. Say which are:"
                    f"\n  {', '.join(upper[:5])}: {option('data.format', 'folders')}"
                    f"\n  {', '.join(lower[:5])}: {option('data.format', 'subfolders')}"
                )
            )
        level, tops = level + 1, set(lower)


def _check_no_folder_holds_the_others(paths: list[_Folders], where: str, leave_out: _Excluding) -> None:
    """As new/ does, with new/cat and new/dog beside cat and dog."""
    tops = {path[0] for path in paths}
    held: dict[str, set[str]] = defaultdict(set)
    for top, *below in paths:
        held[top] |= tops.intersection(below) - {top}
    for top, names in held.items():
        if len(names) > 1 and 2 * len(names) >= len(tops):
            raise InputError(
                printable(
                    f"In {where}, '{top}' holds folders that also lie beside it, such as '{min(names)}'. Say if it is"
                    f"\n  more data: {option('data.format', 'subfolders')}"
                    f"\n  no data: {leave_out([top])}"
                    f"\n  a class: {option('data.format', 'folders')}"
                )
            )


def _check_no_folder_holds_the_data(paths: list[_Folders], where: str, leave_out: _Excluding) -> None:
    """As data/ does, with data/cat and data/dog beside docs/banner.png."""
    tops = {path[0] for path in paths}
    for top in sorted(filter(is_plain_name, tops)):
        below = sorted({path[1] for path in paths if path[0] == top and path[1:]})
        if len(tops) > 1 and len(below) > 1 and not all(map(_is_part_of_a_class, below)):
            raise InputError(
                printable(
                    f"In {where}, '{top}' holds folders such as '{below[0]}', and '{min(tops - {top})}' lies beside "
                    f"it. Say if '{top}' is\n  all of the data: {leave_out(tops - {top})}"
                    f"\n  a class: {option('data.format', 'folders')}"
                )
            )


def _is_part_of_a_class(name: str) -> bool:
    return bool(_BATCH.fullmatch(name) or _PART_OF_A_CLASS.fullmatch(name))


def _are_splits(names: Iterable[str | None]) -> bool:
    found = set(names)
    return "train" in found and len(found) > 1 and None not in found


def _without_unlabelled_test(places: _Places) -> _Places:
    """ImageFolder needs a class, so unlabelled test images are often put in one folder such as test/unknown."""
    tested = {folders[0] for folders, split in places.values() if split == "test"}
    trained = {folders[0] for folders, split in places.values() if split == "train"}
    if len(tested) == 1 and len(trained) > 1 and not tested & trained:
        return {path: place for path, place in places.items() if place[1] != "test"}
    return places
