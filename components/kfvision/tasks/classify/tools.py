"""Classes from the exports of labelling tools: Label Studio's choices, CVAT's tags and LabelMe's flags."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from kfvision.data.labels.exports import Answer, Export, Tool, label_items
from kfvision.data.labels.formats import Format
from kfvision.data.labels.joining import join
from kfvision.data.labels.reading import Malformed
from kfvision.data.labels.rounds import UNCHECKED
from kfvision.data.labels.split_lists import Declared
from kfvision.data.labels.tools import TOOLS
from kfvision.data.labels.validation import class_name
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry
from kfvision.tasks.classify.folders import folders_if_classes

if TYPE_CHECKING:
    from kfvision.tasks.classify.task import ClassifyData

_SHOWN_CHOICES = 4

ClassesOf = Callable[[Answer], list[str] | None]


def format_of(tool: Tool, keys: ClassifyData, unused: list[str], classes_of: ClassesOf | None = None) -> Format[Found]:
    """`unused` is told of an export that gives no classes."""
    return Format(
        tool.name, tool.recognise, partial(_read, tool, keys, unused, classes_of or partial(_classes_of, keys))
    )


def classes_in_exports(source: Source) -> set[str]:
    """In those that label any of the files. A faulty one is reported when its own format is read."""
    with suppress(InputError):
        exports = [export for tool in TOOLS for export in tool.read(source, tool.recognise(source), [])]
        own = [export for export in exports if any(item.files for item in export.items)]
        return {name for export in own for names in _choices_in(export).values() for name in names}
    return set()


def _read(
    tool: Tool, keys: ClassifyData, unused: list[str], classes_of: ClassesOf, source: Source, entries: Sequence[Entry]
) -> Found | None:
    notes: list[str] = []
    every = tool.read(source, entries, notes)
    exports = [export for export in every if _choices_in(export)]
    if every and not exports:
        unused.append(
            f"{printable(every[0].entry.key)} is {tool.title}, but nobody has given a whole {source.medium.noun} "
            "a class in it. Predictions and drafts do not count: submit them first. For boxes, use a detect recipe."
            + f" Nor does an image with the tag '{UNCHECKED}'."
            * any(item.is_unchecked for item in every[0].items)
        )
    if not exports:
        return None
    found, where = Found([], tool.layout(exports), notes), printable(source.store.uri)
    for export in exports:
        question = _question(export, keys.label_column, where, found.notes)
        for answer in export.answers():
            answer.choices = {question: answer.choices.get(question, [])}
    parts = label_items(exports, found, classes_of, operator.eq)
    # A file stays in the list with each of its classes, so that those which the recipe drops or merges are counted.
    found.files = [file._replace(label=name) for file in join(parts, where, _difference) for name in file.label]
    in_folders = folders_if_classes(source) if source.format == "auto" and not source.label_file else None
    if in_folders and not found.files:
        unused.append(f"{printable(exports[0].entry.key)} labels none of these files, and is not used.")
        return None
    if in_folders:
        _check_folders_agree(found, in_folders, tool, where)
    lists = Declared(source, (file.entry for file in found.files), notes)
    lists.add_lists()
    found.files = [file._replace(given_split=lists.splits.get(file.entry, file.given_split)) for file in found.files]
    return found


def _check_folders_agree(found: Found, in_folders: Found, tool: Tool, where: str) -> None:
    """Folders that are named like the export's classes are a second reading. Others, such as batch1/, are not."""
    labels = {file.entry: file.label.casefold() for file in found.files}
    if set(labels.values()).isdisjoint(file.label.casefold() for file in in_folders.files):
        return
    if others := [file for file in in_folders.files if labels.get(file.entry) != file.label.casefold()]:
        example = f"{printable(others[0].entry.key)} has {labels.get(others[0].entry, 'no class')} in the export"
        raise InputError(
            f"In {where}, the export and the class folders differ on {len(others):,} files: {example}. Say which count:"
            f"\n  {found.layout}: {option('data.format', tool.name)}"
            f"\n  {in_folders.layout}: {option('data.format', 'folders')}"
        )


def _choices_in(export: Export) -> dict[str, set[str]]:
    """By question."""
    choices = defaultdict[str, set[str]](set)
    for answer in export.answers():
        for question, chosen in answer.choices.items():
            choices[question].update(filter(None, chosen))
    return {question: chosen for question, chosen in choices.items() if chosen}


def _question(export: Export, wanted: str | int | None, where: str, notes: list[str]) -> str:
    """The one whose answers are the classes. One that always has the same answer tells no classes apart."""
    choices, shown = _choices_in(export), printable(export.entry.key)
    named = [question for question in choices if question.casefold() == str(wanted).casefold()]
    varied = [question for question, chosen in choices.items() if len(chosen) > 1] or list(choices)
    fitting = named if wanted is not None else [export.main_question] if export.main_question in varied else varied
    if len(fitting) != 1 and not any(item.files for item in export.items):
        return varied[0]  # it is of other data, or else the lack of its files is the thing to report
    if len(fitting) != 1:
        cause = "answers several questions" if wanted is None else f"has no '{wanted}', which data.label_column names"
        offers = "".join(
            f"\n  {', '.join(sorted(choices[one])[:_SHOWN_CHOICES])}: {option('data.label_column', one)}"
            for one in varied
        )
        raise InputError(f"In {where}, {shown} {cause}. Say which gives the classes:{offers}")
    if wanted is None and (others := [f"'{one}'" for one in choices if one != fitting[0]]):
        notes.append(
            f"The classes in {shown} are those of '{fitting[0]}'. data.label_column can name another: "
            f"{', '.join(others)}."
        )
    return fitting[0]


def _classes_of(keys: ClassifyData, answer: Answer) -> list[str] | None:
    """Only one may be left once the recipe has merged and dropped classes."""
    (chosen,) = answer.choices.values()
    names = sorted({class_name(name).strip() for name in chosen} - {""})
    merged = {keys.merge_classes.get(name, name) for name in names if name not in keys.drop_classes}
    if len(merged.difference(keys.drop_classes)) > 1:
        listed = ", ".join(names[:_SHOWN_CHOICES])
        raise Malformed(
            f"it has several classes ({listed}). Name any that is no class in data.drop_classes, or use a multilabel "
            "recipe"
        )
    return names or None


def _difference(first: list[str], second: list[str]) -> tuple[str, str] | None:
    return None if first == second else (" and ".join(first), " and ".join(second))
