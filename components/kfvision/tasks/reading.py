"""Reads the labels of a user's data as the recipe's `data` section says. Preparing and evaluating both start here."""

import difflib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from kfvision.data.labels.paths import stem_of
from kfvision.data.labels.validation import check_class_names
from kfvision.data.source.beside import left_out
from kfvision.data.source.files import Found, Source
from kfvision.data.source.scope import list_with_root, without
from kfvision.errors import InputError, option, printable
from kfvision.recipe.schema import LabelledData
from kfvision.storage import Entry, Store
from kfvision.tasks.protocol import Task
from kfvision.tasks.rounds import find_with_rounds

_LISTED = 20
_NOTED_SPELLINGS = 5


def read_labels(
    task: Task,
    data: str,
    scratch: Callable[[str], Store],
    may_lack_classes: bool = False,
    models_classes: Collection[str] = (),
) -> tuple[Source, Found]:
    """The listing that holds the samples, and their labels. `scratch` gives the place for an archive's index.

    Unless the data `may_lack_classes`, each class that the recipe drops or merges must be there.
    `models_classes` are those of the model that is to be scored on the data.
    """
    keys = task.recipe.data
    format, root = (keys.format, keys.root or "") if isinstance(keys, LabelledData) else ("auto", "")
    listed, shown = list_with_root(data, root, scratch, task.medium)
    known = frozenset([*models_classes, *keys.merge_classes])
    shown = replace(shown, format=format, text_encoding=keys.text_encoding, known_classes=known)
    shown, excluded = without(shown, keys.exclude)
    where = printable(listed.store.uri)
    if not shown.entries:
        raise InputError(f"data.exclude leaves no file of {where}. Make its patterns narrower.")
    found = find_with_rounds(task, shown)
    _note_excluded(found, excluded)
    check_class_names(found, task.classes_in, where)
    # A user's own task may give a number, or any other value, for a group.
    found.files = [file if file.group is None else file._replace(group=str(file.group)) for file in found.files]
    if keys.drop_classes or keys.merge_classes:
        _rename_classes(task, found, where, may_lack_classes)
    _note_spellings(found, _class_counts(task, found))
    return listed, found


def _note_excluded(found: Found, excluded: dict[str, list[Entry]]) -> None:
    """A label of an excluded file is no fault."""
    keys = [entry.key for entries in excluded.values() for entry in entries]
    if keys:
        stems = {stem_of(printable(key)) for key in keys}
        found.missing = {
            name: why for name, why in found.missing.items() if stem_of(name.replace("\\", "/")) not in stems
        }
        found.notes.append(left_out("files that data.exclude names", keys))
    found.notes += [f"data.exclude has '{one}', which matches no file." for one in excluded if not excluded[one]]


def _class_counts(task: Task, found: Found) -> Counter[str]:
    return Counter(name for file in found.files for name in task.classes_in(file.label))


def _rename_classes(task: Task, found: Found, where: str, may_lack_classes: bool) -> None:
    counts = _class_counts(task, found)
    merged = {_nfc(old): _nfc(new) for old, new in task.recipe.data.merge_classes.items()}
    dropped = set(map(_nfc, task.recipe.data.drop_classes))
    if not may_lack_classes:
        _check_are_classes("data.merge_classes", merged, counts, where)
        _check_are_classes("data.drop_classes", dropped - set(merged.values()), counts, where)
    new_names: dict[str, str | None] = {old: None if new in dropped else new for old, new in merged.items()}
    new_names |= dict.fromkeys(dropped)
    task.rename_classes(found, new_names)
    if counts and not _class_counts(task, found):
        raise InputError(f"data.drop_classes drops every class of {where}. Take some off that list.")
    changed = {name: new_names[name] for name in sorted(counts.keys() & new_names.keys())}
    if gone := [f"'{name}' ({counts[name]:,})" for name, new in changed.items() if new is None]:
        found.notes.append(f"Dropped classes: {_first(gone)}.")
    if moved := [f"'{name}' ({counts[name]:,}) into '{new}'" for name, new in changed.items() if new is not None]:
        found.notes.append(f"Merged classes: {_first(moved)}.")


def _check_are_classes(key: str, names: Collection[str], classes: Collection[str], where: str) -> None:
    """A mistyped name would leave a junk class in the model."""
    for name in sorted(set(names).difference(classes)):
        if not classes:
            raise InputError(f"{key} is set, but the labels of {where} have no classes. Remove the key.")
        by_letters = {one.casefold(): one for one in classes}
        close = difflib.get_close_matches(name.casefold(), by_letters, n=1, cutoff=0.75)
        parts = [part.strip() for part in name.split(",")]
        if key == "data.drop_classes" and all(part in classes for part in parts):
            remedy = f"Write a list: {option(key, parts)}"
        elif close:
            remedy = f"Did you mean '{by_letters[close[0]]}'? If the class is gone, take it off."
        else:
            remedy = f"Correct it or take it off. The classes are: {_first(sorted(classes))}."
        raise InputError(f"{key} names '{name}', which is no class of {where}. {remedy}")


def _note_spellings(found: Found, counts: Counter[str]) -> None:
    spellings = defaultdict(list)
    for name, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        letters = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").rstrip(". ")
        spellings["".join(letters.split())].append(name)
    for commonest, *others in [names for names in spellings.values() if len(names) > 1][:_NOTED_SPELLINGS]:
        names = " and ".join(f"'{name}'" for name in (commonest, *others))
        merge = option("data.merge_classes", dict.fromkeys(others, commonest))
        found.notes.append(f"{names} count as different classes. If they are one, give {merge}")


def _first(items: list[str]) -> str:
    return ", ".join(items[:_LISTED]) + (f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else "")


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)
