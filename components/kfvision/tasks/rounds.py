"""Adds the rounds of labelling that `kfvision suggest` began to the labels that they lie among, in any format."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kfvision.data.labels.exports import Tool
from kfvision.data.labels.nearby import below, folder_of
from kfvision.data.labels.rounds import SETTINGS, UNCHECKED
from kfvision.data.labels.tools import TOOLS
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.tasks.protocol import Task

_NAMES = tuple(f"/{name}" for name in SETTINGS.values())


class _Rounds(NamedTuple):
    """A tool's rounds are read together, since one project, and so one export, may hold several."""

    source: Source
    settings: list[Entry]
    has_marks: bool
    has_negatives: bool
    has_unchecked: bool


def find_with_rounds(task: Task, source: Source) -> Found:
    """The other labels are read as if no round were there. If the user has named a label file, no other counts."""
    settings = [] if source.label_file else [entry for entry in source.entries if entry.key.endswith(_NAMES)]
    if not settings:
        return task.find_files(source)
    rest = source.less(_beside(settings, source))
    if not rest.media and len({posixpath.basename(entry.key) for entry in settings}) == 1:
        return task.find_files(source)
    every = [rounds for tool in TOOLS if (rounds := _rounds_of(tool, settings, source))]
    if rest.media:
        found = task.find_files(rest)
    elif first := next((rounds for rounds in every if rounds.has_marks), None):
        found = _read(task, first)
        every.remove(first)
    else:
        return task.find_files(source)
    has_groups, earlier = any(file.group for file in found.files), len(found.files)
    for rounds in every:
        _add(found, _as_defined(task, found.defined), rounds)
    if has_groups and (loose := sum(not file.group for file in found.files[earlier:])):
        found.notes.append(
            f"Files of rounds that have no group: {loose:,}. Any that belongs to a group of val or test may be trained "
            "on, so keep the files of those groups out of the --data of suggest."
        )
    return found


def _rounds_of(tool: Tool, settings: Sequence[Entry], source: Source) -> _Rounds | None:
    own = [entry for entry in settings if posixpath.basename(entry.key) == SETTINGS.get(tool.name)]
    if not own:
        return None
    source = replace(source, entries=_beside(own, source), folders=[], format=tool.name, root="")
    exports = tool.read(source, tool.recognise(source), [])
    return _Rounds(
        source,
        own,
        has_marks=any(answer.is_marked for export in exports for answer in export.answers()),
        has_negatives=any(export.is_of_negatives() for export in exports),
        has_unchecked=any(item.is_unchecked for export in exports for item in export.items),
    )


def _add(found: Found, task: Task, rounds: _Rounds) -> None:
    try:
        added = _read(task, rounds) if rounds.has_marks or rounds.has_negatives else None
    except InputError:
        if rounds.has_marks:
            raise
        added = None  # the task has no label for a file that shows nothing
    if added is None:
        found.notes += [
            f"Left out {printable(folder_of(one))}/, a round with no label yet. {_remedy(rounds)}"
            for one in rounds.settings
        ]
        return
    found.files += added.files
    found.layout += f", and {added.layout}"
    found.notes += added.notes
    found.missing |= added.missing


def _read(task: Task, rounds: _Rounds) -> Found:
    """A round's folders are those of the unlabelled files. One that is called test must not change any split."""
    found = task.find_files(rounds.source)
    found.files = [file._replace(given_split=None) for file in found.files]
    return found


def _remedy(rounds: _Rounds) -> str:
    if rounds.has_unchecked:
        return f"Delete the tag '{UNCHECKED}' from each image that is done, and export again."
    if rounds.has_negatives:
        return "Its answers are all empty, which gives this task no label. Label its files, and export again."
    title = next(tool.title for tool in TOOLS if tool.name == rounds.source.format)
    return f"Put its export there, as {title} and unpacked."


def _beside(settings: Sequence[Entry], source: Source) -> list[Entry]:
    return sorted({entry for one in settings for entry in below(folder_of(one), source.entries)})


def _as_defined(task: Task, defined: Mapping[str, Any]) -> Task:
    """With the joints and the like that the other labels define, and without the name of their column."""
    data = task.recipe.data.model_copy(update={**defined, "label_column": None})
    return type(task)(task.recipe.model_copy(update={"data": data}))
