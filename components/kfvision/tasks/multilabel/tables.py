"""Reads several classes for each image from tables.

Classification's reader finds the tables and their files, and takes a label for text. So here a label is first a line
for each cell or class. The cells are parted last, since all tables must be read with one separator.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kfvision.data.labels.table_shape import Table
from kfvision.data.labels.tables import JSON_LINES, Row
from kfvision.data.labels.validation import class_name
from kfvision.data.source.beside import left_out
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry
from kfvision.tasks.classify.class_lists import CLASS_LISTS, with_class_names
from kfvision.tasks.classify.columns import Columns, LabelRow, label_rows
from kfvision.tasks.classify.tables import Cells, read_tables
from kfvision.tasks.multilabel import separators
from kfvision.tasks.multilabel.columns import (
    HEADING,
    NO,
    UNKNOWN,
    YES,
    find_label_columns,
    holds_marks,
    mark_of,
    value_of,
)

if TYPE_CHECKING:
    from kfvision.tasks.multilabel.task import MultilabelData

NO_CLASS = "\n"  # the label of an image that shows none. An empty one means that nobody has said

_VERDICT_HEADINGS = ("confidence", "present", "ispresent", "value")
_MAX_NAME_LENGTH = 1000


def read_multilabel_tables(
    source: Source, entries: Sequence[Entry], keys: MultilabelData, notes: list[str]
) -> Found | None:
    """Each label is a line for each class."""
    reader = _Reader()
    cells = Cells(lambda table, _, has_labels, __: find_label_columns(table, keys, has_labels), reader.rows)
    found = read_tables(source, entries, keys, notes, cells)
    if found is None:
        return None
    separator, where = keys.label_separator, printable(source.store.uri)
    if separator is None:
        separator = separators.find_separator(reader.texts, reader.has_several_cells, where)
        if separator in (" ", ","):  # a class's name may well hold these
            found.notes.append(
                f"The classes in a cell are parted at each '{separator}'. If a cell is one class, give "
                f"{option('data.label_separator', 'none')}"
            )
    if separator != "none":
        found.layout += f", with '{separator}' between classes"
    parted = _by_places({text: separators.split(text, separator) for text in reader.texts} | reader.lists)
    labels = {
        label: _tidy((name for line in label.split("\n") for name in parted.get(line, [line])), where)
        for label in {file.label for file in found.files}
    }
    names = _names_of_numbers({name for label in labels.values() for name in label}, source, found)
    found.files = [
        file._replace(label="\n".join(names.get(name, name) for name in labels[file.label])) for file in found.files
    ]
    _leave_out_blank_test(found)
    return found


class _Reader:
    def __init__(self) -> None:
        self.texts: set[str] = set()  # the cells that may have a separator
        self.lists: dict[str, list[str]] = {}  # those that are lists, with their items
        self.has_several_cells = False

    def rows(self, table: Table, columns: Columns) -> Iterator[LabelRow]:
        """Each row has the labels of all the rows of its file."""
        rows = table.rows()
        if not table.header:
            table = replace(table, width=max(len(row.cells) for row in rows))
        plain = list(label_rows(table, columns._replace(labels=[])))
        if not columns.labels:
            yield from plain
            return
        has_marks = _are_marks(table, rows, columns.labels)
        said = _marked(table, rows, columns.labels) if has_marks else self._named(table, rows, columns.labels)
        lines = defaultdict[str, set[str]](set)
        for row, own in zip(plain, said, strict=True):
            if own is not None:
                lines[row.name].update(own)
        self.has_several_cells |= any(len(own & self.texts) > 1 for name, own in lines.items() if name)
        for row in plain:
            yield row._replace(label=("\n".join(sorted(lines[row.name])) or NO_CLASS) if row.name in lines else "")

    def _named(self, table: Table, rows: list[Row], columns: list[int]) -> list[list[str] | None]:
        """None for a row that says nothing. Open Images' tables also list the classes that were found to be absent."""
        verdicts = [at for at, name in enumerate(table.headings()) if name in _VERDICT_HEADINGS]
        verdicts = [at for at in verdicts if all(mark_of(row, at) in YES | NO for row in rows)]
        has_lists = table.delimiter == JSON_LINES and any("\n" in row.cell(at) for row in rows for at in columns)
        said: list[list[str] | None] = []
        for row in rows:
            cells, where = [cell for at in columns if (cell := value_of(row, at))], f"{table.where}, line {row.line},"
            known = [cell for cell in cells if cell.lower() not in UNKNOWN]
            if any(mark_of(row, at) in NO for at in verdicts):
                said.append([])
            elif cells and not known:
                said.append(None)
            else:
                said.append([line for cell in known for line in self._lines(cell, has_lists, where)])
        return said

    def _lines(self, cell: str, has_lists: bool, where: str) -> list[str]:
        if "{\n}" in cell:
            raise InputError(f'{where} has an object for its classes. Write a list, such as ["cat", "dog"].')
        if has_lists:
            line = repr(cell.split("\n"))
            self.lists[line] = cell.split("\n")
            return [line]
        if separators.is_list(cell):
            line = cell.replace("\n", " ")
            self.lists[line] = separators.items_of_list(line, where)
            return [line]
        self.texts.update(cell.split("\n"))
        return cell.split("\n")


def _are_marks(table: Table, rows: list[Row], columns: list[int]) -> bool:
    """Unless a heading names a class, 0 and 1 may be classes' numbers. Those come in rows of uneven length."""
    if not all(holds_marks(rows, at) for at in columns):
        return False
    if not table.header:
        return len(columns) > 1 and all(row.cell(at) for row in rows for at in columns)
    return len(columns) > 1 or not HEADING.fullmatch(table.headings()[columns[0]])


def _marked(table: Table, rows: list[Row], columns: list[int]) -> Iterator[list[str] | None]:
    """Where there are no zeros, -1 or an empty cell means no. Beside zeros, a row with no mark at all says nothing."""
    has_zeros = any(mark_of(row, at) in NO for row in rows for at in columns)
    names = [table.header[at].replace("\n", " ") if table.header else str(place) for place, at in enumerate(columns)]
    allowed = {*YES, *NO, "", "nan", *([] if has_zeros else ["-1"])}
    for row in rows:
        marks = [mark_of(row, at) for at in columns]
        if all(mark in UNKNOWN or (has_zeros and not mark) for mark in marks):
            yield None
            continue
        for name, mark in zip(names, marks, strict=True):
            if mark not in allowed:
                raise InputError(
                    f"{table.where}, line {row.line}, has {mark!r:.40} under '{name}'. Write 0 or 1 in the column of "
                    "each class, or name those columns in data.label_columns."
                )
        yield [name for name, mark in zip(names, marks, strict=True) if mark in YES]


def _by_places(parted: dict[str, list[str]]) -> dict[str, list[str]]:
    """Cells such as [0, 1, 1] hold a mark for each class, and the classes are numbered from 0."""
    marks = {cell: [item.strip().removesuffix(".0").rstrip(".") for item in items] for cell, items in parted.items()}
    is_one_length = len(set(map(len, marks.values()))) == 1
    has_repeats = any(len(set(own)) < len(own) for own in marks.values())
    if is_one_length and has_repeats and all(set(own) <= {"0", "1"} for own in marks.values()):
        return {cell: [str(at) for at, mark in enumerate(own) if mark == "1"] for cell, own in marks.items()}
    return parted


def _tidy(names: Iterable[str], where: str) -> set[str]:
    tidy = {class_name(name).strip() for name in names} - {""}
    if len(max(tidy, key=len, default="")) > _MAX_NAME_LENGTH:
        raise InputError(
            f"{where} has a class of more than {_MAX_NAME_LENGTH:,} characters. Shorten it, or name the column of "
            "classes: -o data.label_column=NAME"
        )
    return tidy


def _names_of_numbers(classes: set[str], source: Source, found: Found) -> dict[str, str]:
    """By the data's list of classes, if it has just one."""
    lists = [one.key for one in source.entries if one.key.rpartition("/")[2] in CLASS_LISTS]
    lists = [key for key in lists if printable(key) not in found.layout]  # labels.txt may be the table itself
    if len(lists) != 1 or not found.files:
        return {}
    numbers = sorted(classes)
    named = with_class_names([found.files[0]._replace(label=one) for one in numbers], source, lists[0], found.notes)
    return {number: file.label for number, file in zip(numbers, named, strict=True)}


def _leave_out_blank_test(found: Found) -> None:
    """A contest lists its test images with empty cells, or zeros."""
    tested = [file for file in found.files if file.given_split == "test"]
    if len(tested) > 1 and not any(file.label for file in tested):
        keys = {file.entry.key for file in tested}
        found.files = [file for file in found.files if file.given_split != "test"]
        found.notes.append(left_out("test files, none of which has a class", keys))
        found.noted |= keys
