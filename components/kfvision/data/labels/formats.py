"""Chooses among a task's label formats, and does what all formats have in common."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from kfvision.data.labels.file_names import give_stated_splits, group_versions
from kfvision.data.source.beside import left_out, set_aside
from kfvision.data.source.files import Found, Label, Source, media_files
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry

FoundT = TypeVar("FoundT", bound=Found)
ClassesIn = Callable[[Label], Iterable[str]]


class Format(NamedTuple, Generic[FoundT]):
    name: str  # its value of `data.format`
    recognise: Callable[[Source], Sequence[Entry]]  # a plain test, which gives its label files
    read: Callable[[Source, Sequence[Entry]], FoundT | None]  # None if those files turn out to label nothing
    is_last_resort: bool = False  # it is tried only if no earlier format fits


def read_format(source: Source, formats: Sequence[Format[FoundT]], classes_in: ClassesIn) -> FoundT | None:
    """The labels in the format that `data.format` names, or else in the one that fits. None if none does.

    A dataset may be there in several formats. The first is read then, unless another says something else.
    """
    source, notes = set_aside(source)
    media = media_files(source)
    readings: dict[str, FoundT] = {}
    check_format_name(source.format, [one.name for one in formats])
    for one in (one for one in formats if source.format in ("auto", one.name)):
        label_files = () if readings and one.is_last_resort else one.recognise(source)
        try:
            found = one.read(source, label_files) if label_files else None
        except InputError:
            if not any(reading.files for reading in readings.values()):
                raise
            notes.append(f"Ignored faulty labels in another format. To see why, give {option('data.format', one.name)}")
            continue
        if found and (found.files or found.missing):
            readings[one.name] = found
    if not readings:
        if source.format != "auto":
            raise InputError(
                f"data.format is '{source.format}', but {printable(source.store.uri)} has no labels in that format. "
                f"To have the format found, give {option('data.format', 'auto')}"
            )
        return None

    (name, found), *others = [one for one in readings.items() if one[1].files] or readings.items()
    for other_name, other in others:
        if difference := _difference(found, other, classes_in):
            raise InputError(
                f"{printable(source.store.uri)} has labels in two formats, which differ: {difference}. Say which count:"
                f"\n  {found.layout}: {option('data.format', name)}"
                f"\n  {other.layout}: {option('data.format', other_name)}"
            )
        _adopt_splits(found, other)
    found.files = group_versions(give_stated_splits(found.files))
    labelled = {file.entry.key for file in found.files} | found.noted
    if unlabelled := [one.key for one in media if one.key not in labelled and printable(one.key) not in found.missing]:
        found.notes.append(left_out("files that have no label", unlabelled))
    found.notes += notes
    return found


def check_format_name(name: str, names: Sequence[str]) -> None:
    if name not in ("auto", *names):
        raise InputError(f"data.format is '{name}', but for this task it must be one of: auto, {', '.join(names)}.")


def _adopt_splits(found: Found, other: Found) -> None:
    """Labels are often converted to another format and only then divided."""
    splits = {file.entry: file.given_split for file in other.files}
    if "train" in splits.values() and not any(file.given_split for file in found.files):
        found.files = [file._replace(given_split=splits.get(file.entry)) for file in found.files]
        found.notes.append(f"The splits are those of {other.layout}.")


def _difference(first: Found, other: Found, classes_in: ClassesIn) -> str:
    """What the other reading says that the first does not. It may say less, and may give its classes as numbers."""
    ours = {file.entry: sorted(classes_in(file.label)) for file in first.files}
    for file in other.files:
        own, theirs = ours.get(file.entry), sorted(classes_in(file.label))
        if not theirs or (own is None and printable(file.entry.key) in first.missing):
            continue
        if own is None:
            return f"only the second labels {printable(file.entry.key)}"
        are_numbers = all(map(str.isdecimal, own)) != all(map(str.isdecimal, theirs))
        if own != theirs and not (are_numbers and len(own) == len(theirs)):
            return f"{printable(file.entry.key)} has {_listed(own)} in the first, and {_listed(theirs)} in the second"
    return ""


def _listed(classes: Sequence[str]) -> str:
    counted = [name if count == 1 else f"{name} ({count:,})" for name, count in Counter(classes).items()]
    return ", ".join([*counted[:5], *["..."] * (len(counted) > 5)]) or "nothing"
