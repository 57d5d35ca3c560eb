"""Adds the rounds of labelling that `kfvision suggest` began to the labels that they lie among, in any format."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kfvision.data.labels.exports import Tool
from kfvision.data.labels.nearby import below, folder_of
from kfvision.data.labels.rounds import SETTINGS, UNCHECKED
from kfvision.data.labels.tools import TOOLS
from kfvision.data.source.files import Found, Source
from kfvision.errors import printable
from kfvision.storage import Entry
from kfvision.tasks.protocol import Task

_NAMES = tuple(f"/{name}" for name in SETTINGS.values())


def find_with_rounds(task: Task, source: Source) -> Found:
    """The other labels are read as if no round were there. If the user has named a label file, no other counts."""
    settings = [] if source.label_file else [entry for entry in source.entries if entry.key.endswith(_NAMES)]
    rest = source.less(_beside(settings, source)) if settings else source
    if rest is source or not rest.media:
        return task.find_files(source)
    found = task.find_files(rest)
    for tool in TOOLS:
        if own := [entry for entry in settings if posixpath.basename(entry.key) == SETTINGS.get(tool.name)]:
            rounds = replace(source, entries=_beside(own, source), folders=[], format=tool.name, root="")
            _add(found, task, tool, rounds, own)
    return found


def _add(found: Found, task: Task, tool: Tool, rounds: Source, settings: Sequence[Entry]) -> None:
    """A tool's rounds are read together, since one project, and so one export, may hold several."""
    exports = tool.read(rounds, tool.recognise(rounds), [])
    if not any(one.choices or one.regions or one.fault for export in exports for one in export.answers()):
        remedy = f"Put its export there, as {tool.title} and unpacked."
        if any(item.is_unchecked for export in exports for item in export.items):
            remedy = f"Delete the tag '{UNCHECKED}' from each image that is done, and export again."
        found.notes += [
            f"Left out {printable(folder_of(one))}/, a round with no label yet. {remedy}" for one in settings
        ]
        return
    added = _as_defined(task, found.defined).find_files(rounds)
    # A round's folders are those of the unlabelled files. One that is called test must not change any split.
    found.files += [file._replace(given_split=None) for file in added.files]
    found.layout += f", and {added.layout}"
    found.notes += added.notes
    found.missing |= added.missing


def _beside(settings: Sequence[Entry], source: Source) -> list[Entry]:
    return sorted({entry for one in settings for entry in below(folder_of(one), source.entries)})


def _as_defined(task: Task, defined: Mapping[str, Any]) -> Task:
    """With the joints and the like that the other labels define, and without the name of their column."""
    data = task.recipe.data.model_copy(update={**defined, "label_column": None})
    return type(task)(task.recipe.model_copy(update={"data": data}))
