"""Which columns of a table hold the class, the split and the group, and its rows as read by them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from kfvision.data.labels.table_shape import Table, column_named
from kfvision.data.labels.tables import Row
from kfvision.data.labels.validation import class_name
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, option

if TYPE_CHECKING:
    from kfvision.tasks.classify.task import ClassifyData

LABEL_HEADING = re.compile(r"(label|class|category|target)(s|es|names?|id|idx|index)?|choice")

_SPLIT_HEADING = re.compile(r"split|set|subset|partition|is(valid|val|test|train(ing)?)")
_MAYBE_SPLIT_HEADINGS = ("dataset", "phase", "usage", "mode", "stage", "fold")
_SPLIT_WORDS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_NO_VALUE = ("", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#REF!", "#VALUE!", "#NAME?")
_MAX_NAME_LENGTH = 1000
_OFFERED_COLUMNS = 12


class LabelRow(NamedTuple):
    line: int
    name: str
    label: str  # empty if it has none
    split: str | None
    group: str | None


class Columns(NamedTuple):
    labels: list[int]  # none for a plain list, and several if each class has a column of 0 and 1
    split: int | None
    group: int | None


def find_columns(table: Table, keys: ClassifyData, has_labels: bool = True, classes: Set[str] = frozenset()) -> Columns:
    """`classes` are those of the class folders, if there are any."""

    def given(key: str, wanted: str | int | None) -> int | None:
        if wanted is None or table.width == 1 or (str(wanted).lower() == "none" and "none" not in table.headings()):
            return None
        return column_named(table.header, table.width, key, wanted, table.where)

    label = given("data.label_column", keys.label_column) if has_labels else None
    split, group = given("data.split_column", keys.split_column), given("data.group_column", keys.group_column)
    free = [at for at in range(table.width) if at not in (table.path_column, label, split, group)]
    if keys.split_column is None:
        split = _split_column(table, free)
    if keys.group_column is None:
        group = next(
            (at for at, name in enumerate(table.headings()) if name in ("group", "groupid") and at in free), None
        )
    free = [at for at in free if at not in (split, group) and (not table.header or table.header[at])]
    if has_labels and label is None and group is not None and not free and keys.group_column is None:
        raise InputError(f"{table.where} has groups, but no classes. If they are, give -o data.label_column=group")
    return Columns(
        [label] if label is not None else _label_columns(table, free, classes) if has_labels else [], split, group
    )


def label_rows(table: Table, columns: Columns) -> Iterator[LabelRow]:
    for row in table.rows():
        where, name = f"{table.where}, line {row.line},", row.cell(table.path_column)
        if len(row.cells) > table.width:
            raise InputError(
                f"{where} has {len(row.cells)} cells, not {table.width}. "
                "Quote text that holds a delimiter, and give each column a heading."
            )
        if len(columns.labels) == 1:
            label = _value(row, columns.labels[0])
        else:
            label = "\n".join(table.header[at] for at in columns.labels if _is_marked(row, at, table))
        if "\n" in label or "\n" in name:
            raise InputError(
                f"{where} has several labels or lines in one cell. Give each file one class, or use a multilabel "
                "recipe."
            )
        if len(label) > _MAX_NAME_LENGTH:
            raise InputError(
                f"{where} has a class of {len(label):,} characters, and the limit is {_MAX_NAME_LENGTH:,}. "
                "Shorten it, or name the column of classes: -o data.label_column=NAME"
            )
        split = _split_in(table, row, columns.split)
        if split is None and _value(row, columns.split) and (label or not columns.labels):
            raise InputError(
                f"{where} has the split '{row.cell(columns.split)}'. Write train, val or test, or nothing. "
                f"If that column holds no splits, give {option('data.split_column', 'none')}"
            )
        yield LabelRow(row.line, name, class_name(label), split, _value(row, columns.group) or None)


def _label_columns(table: Table, free: list[int], classes: Set[str]) -> list[int]:
    named = [at for at, name in enumerate(table.headings()) if LABEL_HEADING.fullmatch(name) and at in free]
    if marked := _columns_of_marks(table, free, bool(named)):
        return marked
    if len(named) > 1:  # a name beside its number
        pairs = {tuple(row.cell(at) for at in named) for row in table.rows()}
        words = [at for at in named if not all(row.cell(at).isdigit() for row in table.sample)]
        if len(words) == 1 and all(len(set(column)) == len(pairs) for column in zip(*pairs, strict=True)):
            return words
    if len(named or free) <= 1:
        return named or free
    if len(like_folders := [at for at in named or free if all(row.cell(at) in classes for row in table.sample)]) == 1:
        return like_folders
    values = {at: list(dict.fromkeys(row.cell(at) for row in table.sample)) for at in free}
    likely = sorted(free, key=lambda at: (at not in named, len(values[at]) < 2, len(values[at])))[:_OFFERED_COLUMNS]
    choices = (
        f"\n  {', '.join(values[at][:3])!r:.60}: {option('data.label_column', table.name_of(at))}" for at in likely
    )
    raise InputError(f"Several columns of {table.where} could hold the class. Say which:{''.join(choices)}")


def _columns_of_marks(table: Table, free: list[int], has_label_heading: bool) -> list[int]:
    """Those of a table with a column of 0 and 1 for each class. Any other column may only hold remarks."""
    values = {at: [value for row in table.sample if (value := _value(row, at))] for at in free}
    marked = [at for at in free if 2 * sum(value in ("0", "1") for value in values[at]) > len(values[at])]
    has_others = any(len(set(values[at])) < len(values[at]) for at in free if at not in marked)
    is_one_hot = all([_value(row, at) for at in marked].count("1") == 1 for row in table.sample)
    if len(marked) < 2 or has_others or not table.header:
        return []
    if has_label_heading:
        return marked if marked == free and len(marked) > 2 and is_one_hot else []
    return marked if marked == free or is_one_hot else []


def _is_marked(row: Row, column: int, table: Table) -> bool:
    if _value(row, column) not in ("0", "1", ""):
        raise InputError(
            f"{table.where}, line {row.line}, has {row.cell(column)!r:.40} under '{table.header[column]}'. "
            "Write 0 or 1 in the column of each class."
        )
    return _value(row, column) == "1"


def _split_column(table: Table, free: list[int]) -> int | None:
    """By its heading, or else by its values. A table may be sorted, so its first rows do not tell."""
    rows = cache(table.rows)
    headings = table.headings() or [""] * table.width
    for at in (at for at in free if _SPLIT_HEADING.fullmatch(headings[at])):
        if headings[at] == "split" or any(_split_in(table, row, at) for row in rows()):
            return at
    for at in (at for at in free if table.width > 2 and not LABEL_HEADING.fullmatch(headings[at])):
        is_so_headed = headings[at] in _MAYBE_SPLIT_HEADINGS
        if is_so_headed or {row.cell(at).lower() for row in table.sample} <= {"", *_SPLIT_WORDS}:
            values = {row.cell(at).lower() for row in rows()} - {""}
            splits = values & _SPLIT_WORDS
            if splits and (is_so_headed or splits == values or len(splits) > 1):  # `train` beside `car` is a class
                return at
    return None


def _split_in(table: Table, row: Row, column: int | None) -> str | None:
    """A column such as is_valid or is_train says yes or no to the split that its heading names."""
    cell = _value(row, column)
    if column is not None and cell.lower() in _TRUTHS and table.header and table.headings()[column].startswith("is"):
        named = split_named(table.headings()[column][2:])
        return named if _TRUTHS[cell.lower()] else "test" if named == "train" else "train"
    return split_named(cell)


def _value(row: Row, column: int | None) -> str:
    cell = row.cell(column)
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", cell)  # pandas, once a column has a gap
    return whole[1] if whole else "" if cell in _NO_VALUE else cell
