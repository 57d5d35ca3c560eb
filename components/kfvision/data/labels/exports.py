"""What a labelling tool's export says, whatever the tool and the task, and how that becomes labelled files."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kfvision.data.labels.names import NearestNames
from kfvision.data.labels.nearby import excluding
from kfvision.data.labels.reading import Malformed, parse_json, read_text
from kfvision.data.labels.rounds import UNCHECKED
from kfvision.data.labels.strays import without_strays
from kfvision.data.source.beside import left_out
from kfvision.data.source.files import Found, Label, LabelledFile, Source
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.storage.store import folders_above

MAX_EXPORT_BYTES = 2**30

_NAMED_EXPORTS = 4


class Region(NamedTuple):
    """An outline is a polygon, an ellipse or a mask. The joints of a skeleton have names, and `points` have numbers."""

    kind: Literal["box", "outline", "line", "point", "points", "skeleton"]
    label: str
    box: list[float] | None = None  # left, top, right and bottom of the upright box around a box or an outline
    joints: dict[str, list[float]] | None = None  # x, y and visibility. A point's label is the name of its one joint
    group: str = ""  # shared by the regions that were tied together


@dataclass
class Answer:
    """What one annotator says of one file."""

    size: tuple[float, float] = (0, 0)  # the width and height that the places are measured in; zeros if not stated
    is_scaled: bool = False  # the places were given as shares of the image, so they hold for a resized copy too
    choices: dict[str, list[str]] = field(default_factory=dict)  # the classes of the whole file, by question
    regions: list[Region] = field(default_factory=list)
    fault: str = ""  # why the regions cannot be read
    may_be_unseen: bool = False  # the tool lists a file whether or not anybody has looked at it


@dataclass
class Item:
    name: str  # the file's path, as the tool knows it
    answers: list[Answer]  # the latest first; none if nobody has labelled it
    split: str | None = None
    video: str | None = None  # that it is a frame of
    origin: Entry | None = None  # its label file, if the export has one for each image
    files: Sequence[Entry] = ()  # all that fit the name equally well
    is_unchecked: bool = False  # it still has what a model filled in, which is no answer


@dataclass
class Export:
    entry: Entry  # its file, or the first of them
    items: list[Item]
    if_absent: str  # how to come by a file that is not there
    main_question: str = ""  # the one that gives the classes unless the recipe names another
    joints: list[str] = field(default_factory=list)  # in the order of the project's settings, if the export has them
    limbs: list[tuple[str, str]] = field(default_factory=list)
    joints_are_points: bool = False  # and not only those of skeletons

    def answers(self) -> Iterator[Answer]:
        return (answer for item in self.items for answer in item.answers)


class Tool(NamedTuple):
    name: str  # its value of `data.format`
    title: str
    recognise: Callable[[Source], Sequence[Entry]]
    parse: Callable[[Source, Sequence[Entry]], list[Export]]

    def read(self, source: Source, entries: Sequence[Entry], notes: list[str]) -> list[Export]:
        return self.parse(source, without_strays(entries, notes))

    def layout(self, exports: Sequence[Export]) -> str:
        keys = [printable(export.entry.key) for export in exports]
        return f"{self.title}: " + ", ".join([*keys[:_NAMED_EXPORTS], *["..."] * (len(keys) > _NAMED_EXPORTS)])


def read_json(source: Source, entry: Entry) -> Any:
    return parse_json(read_text(source, entry, MAX_EXPORT_BYTES))


def unreadable(source: Source, entry: Entry, cause: object, remedy: str = "Export it again") -> InputError:
    said = f"In {printable(source.store.uri_of(entry.key))}, {cause}. {remedy}"
    if entry == source.label_file:
        return InputError(f"{said}.")
    return InputError(f"{said}, or leave it out: {excluding([entry.key])}")


def locate(source: Source, exports: Sequence[Export]) -> None:
    """Gives each item its `files`. Names such as frame_000000 recur, so a neighbouring export's files never count."""
    names, keys = NearestNames(source), {entry.key for entry in source.entries}
    for export in exports:
        own, file_name = set(folders_above(export.entry.key)), posixpath.basename(export.entry.key)
        found = names.find_each([(item.name, item.split) for item in export.items], export.entry, have_moved=True)
        for item, files in zip(export.items, found, strict=True):
            others = (folder for file in files for folder in folders_above(file.key) if folder not in own)
            is_a_neighbours = own and not source.root and any(f"{folder}/{file_name}" in keys for folder in others)
            item.files = () if is_a_neighbours else files


def label_items(
    exports: Sequence[Export],
    found: Found,
    label_of: Callable[[Answer], Label | None],
    agree: Callable[[Label, Label], bool],
) -> list[tuple[str, LabelledFile]]:
    """The labelled files, each after its export's key, ready to be joined. `found` is told of all the others.

    `label_of` gives None for an answer that leaves the question open, and raises `Malformed` for a faulty one.
    """
    parts, passed = [], defaultdict[str, set[str]](set)
    for export in exports:
        for item in export.items:
            origin = (item.origin or export.entry).key
            path = item.files[0].key if len(item.files) == 1 else item.name
            try:
                labels = [label for label in map(label_of, item.answers) if label is not None]
                if labels and len(item.files) != 1:
                    absent = f"the file is not there. {export.if_absent}"
                    raise Malformed("its name does not tell which file is meant" if item.files else absent)
            except Malformed as error:
                found.missing[printable(path)] = printable(f"in {origin}, {error}")
                continue
            label = next((one for one in labels if 2 * sum(agree(one, two) for two in labels) > len(labels)), None)
            if label is not None:
                parts.append((origin, LabelledFile(item.files[0], label, item.split, item.video)))
            elif len(item.files) == 1:
                why = f"that still have the tag '{UNCHECKED}'" if item.is_unchecked else "that nobody has labelled"
                passed["files whose annotators disagree" if labels else f"files {why}"].add(path)
    labelled = {file.entry.key for _, file in parts}
    for what, keys in passed.items():
        if keys := keys - labelled:
            found.notes.append(left_out(what, keys))
            found.noted |= keys
    if not parts:
        disputed = sorted(passed["files whose annotators disagree"])
        found.missing |= dict.fromkeys(map(printable, disputed), "its annotators disagree. Delete the wrong annotation")
    return _without_lone_sides(parts, found.notes)


def _without_lone_sides(parts: list[tuple[str, LabelledFile]], notes: list[str]) -> list[tuple[str, LabelledFile]]:
    """A split or a video that holds every file would leave the other sides empty."""
    if len({file.given_split for _, file in parts}) == 1:
        parts = [(origin, file._replace(given_split=None)) for origin, file in parts]
    if len({file.group for _, file in parts}) == 1 and parts[0][1].group:
        parts = [(origin, file._replace(group=None)) for origin, file in parts]
        notes.append(
            "All images are frames of one video, so the test frames are much like the training frames, and the scores "
            "will be too high. Label more videos: each then stays on one side."
        )
    return parts
