"""Which columns of a label file hold the class, the split and the group."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from kfvision.datasets.label_table import LabelTable, column_key
from kfvision.datasets.label_text import Row
from kfvision.datasets.splits import split_named
from kfvision.errors import InputError

LABEL_NAMES = [
    f"{word}{end}"
    for word in ("label", "class", "category", "target")
    for end in ("", "s", "es", "name", "names", "id", "idx", "index")
]
_SPLIT_NAMES = ("split", "set", "subset", "partition", "dataset", "isvalid")
_NO_VALUE = ("", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL", "null")
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}


class Listed(NamedTuple):
    line: int
    name: str
    label: str  # empty if it has none
    split: str | None
    group: str | None


def read_listed(table: LabelTable, wanted: str | int | None) -> Iterator[Listed]:
    split, group = _split_column(table), next(iter(table.columns_named(("group", "groupid"))), None)
    others = [at for at in range(table.width) if at not in (table.path_column, split, group)]
    labels = _label_columns(table, wanted, [at for at in others if not table.header or table.header[at]])
    for row in table.rows():
        where = f"{table.where}, line {row.line},"
        if len(row.cells) > table.width:
            raise InputError(
                f"{where} has {len(row.cells)} cells, not {table.width}. Quote text that holds a delimiter."
            )
        marked = [table.header[at] for at in labels if _cell(row, at) == "1"] if len(labels) > 1 else None
        label = "\n".join(_cell(row, at) for at in labels) if marked is None else "\n".join(marked)
        if "\n" in label or "\n" in _cell(row, table.path_column):
            raise InputError(f"{where} has several labels or lines in one cell. Give each image one class.")
        label = "" if label in _NO_VALUE else unicodedata.normalize("NFC", label.replace("\xa0", " "))
        side = _split_in(table, row, split)
        if side is None and _cell(row, split) and label:
            raise InputError(f"{where} has the split '{_cell(row, split)}'. Write train, val or test, or nothing.")
        whole = re.fullmatch(r"(-?\d+)[.,]0+", label)  # pandas, once a column has a gap
        yield Listed(
            row.line, _cell(row, table.path_column), whole[1] if whole else label, side, _cell(row, group) or None
        )


def _label_columns(table: LabelTable, wanted: str | int | None, others: list[int]) -> list[int]:
    """None for a file without labels, and several if each class has a column of 0 and 1."""
    names = ", ".join(table.header) or f"1 to {table.width}"
    if wanted is not None and others:
        found = [at for at, name in enumerate(table.header) if column_key(name) == column_key(str(wanted))]
        found = found or [at for at in range(table.width) if str(at + 1) == str(wanted)]
        if len(found) != 1:
            raise InputError(f"data.label_column is '{wanted}', and {table.where} has the columns {names}. Name one.")
        return found
    named = table.columns_named(LABEL_NAMES)
    if not named and len(others) > 1 and table.header and all(_is_one_hot(row, others) for row in table.sample):
        return others
    found = named or others
    if len(found) > 1 and named:  # a name beside its number
        pairs = {tuple(_cell(row, at) for at in found) for row in table.rows()}
        words = [at for at in found if not all(_cell(row, at).isdigit() for row in table.sample)]
        if len(words) == 1 and all(len(set(column)) == len(pairs) for column in zip(*pairs, strict=True)):
            return words
    if len(found) > 1:
        raise InputError(f"{table.where} has the columns {names}. Say which has the class: -o data.label_column=NAME")
    return found


def _is_one_hot(row: Row, columns: list[int]) -> bool:
    return all(_cell(row, at) in ("0", "1") for at in columns)


def _split_column(table: LabelTable) -> int | None:
    """By its name, or else by its values. `train` alone may be a class."""
    for at in table.columns_named(_SPLIT_NAMES):
        if column_key(table.header[at]) == "split" or any(_split_in(table, row, at) for row in table.sample):
            return at
    unnamed = (at for at in range(table.width) if table.width > 2 and at not in table.columns_named(LABEL_NAMES))
    words = {"train", "training", "val", "valid", "validation", "test", "testing"}
    return next((at for at in unnamed if all(_cell(row, at).lower() in words for row in table.sample)), None)


def _split_in(table: LabelTable, row: Row, column: int | None) -> str | None:
    if column is not None and table.header and column_key(table.header[column]) == "is_valid":
        return _IS_VALID.get(_cell(row, column).lower())
    return split_named(_cell(row, column))


def _cell(row: Row, column: int | None) -> str:
    return row.cells[column] if column is not None and column < len(row.cells) else ""
