"""Which columns of a label file hold the class, the split and the group."""

import posixpath
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from kfvision.data.labels.tables import LabelTable, Row, column_key
from kfvision.data.source.files import Found, Source
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError

LABEL_NAMES = [
    f"{word}{end}"
    for word in ("label", "class", "category", "target")
    for end in ("", "s", "es", "name", "names", "id", "idx", "index")
]
_SPLIT_NAMES = ("split", "set", "subset", "partition", "isvalid")
_MAYBE_SPLIT_NAMES = ("dataset", "phase", "usage", "mode", "stage", "fold")
_NO_VALUE = ("", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#REF!", "#VALUE!", "#NAME?")
_MAX_NAME_LENGTH = 1000
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}


class Listed(NamedTuple):
    line: int
    name: str
    label: str  # empty if it has none
    split: str | None
    group: str | None


def class_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.replace("\xa0", " "))


def label_headings(table: LabelTable, wanted: str | int | None) -> set[str]:
    return {column_key(table.header[at]) for at in _columns(table, wanted)[0]} if table.header else set()


def read_listed(table: LabelTable, wanted: str | int | None) -> Iterator[Listed]:
    labels, split, group = _columns(table, wanted)
    for row in table.rows():
        where = f"{table.where}, line {row.line},"
        if len(row.cells) > table.width:
            raise InputError(
                f"{where} has {len(row.cells)} cells, not {table.width}. "
                "Quote text that holds a delimiter, and give each column a heading."
            )
        marked = [table.header[at] for at in labels if _value(row, at) == "1"] if len(labels) > 1 else None
        label = "\n".join(_value(row, at) for at in labels) if marked is None else "\n".join(marked)
        if "\n" in label or "\n" in _cell(row, table.path_column):
            raise InputError(f"{where} has several labels or lines in one cell. Give each file one class.")
        if len(label) > _MAX_NAME_LENGTH:
            raise InputError(
                f"{where} has a class of {len(label):,} characters, and the limit is {_MAX_NAME_LENGTH:,}. "
                "Shorten it, or name the column of classes: -o data.label_column=NAME"
            )
        side = _split_in(table, row, split)
        if side is None and _cell(row, split) and label:
            raise InputError(f"{where} has the split '{_cell(row, split)}'. Write train, val or test, or nothing.")
        yield Listed(row.line, _cell(row, table.path_column), class_name(label), side, _value(row, group) or None)


def _columns(table: LabelTable, wanted: str | int | None) -> tuple[list[int], int | None, int | None]:
    """Those of the label, the split and the group."""
    named = _named_column(table, wanted) if wanted is not None and table.width > 1 else None
    split = _split_column(table, named)
    group = next((at for at in table.columns_named(("group", "groupid")) if at != named), None)
    others = [at for at in range(table.width) if at not in (table.path_column, split, group)]
    others = [at for at in others if not table.header or table.header[at]]
    if named is None and group is not None and not others:
        raise InputError(f"{table.where} has groups, but no classes. If they are, give -o data.label_column=group")
    return [named] if named is not None else _label_columns(table, others), split, group


def _named_column(table: LabelTable, wanted: str | int) -> int:
    found = [at for at, name in enumerate(table.header) if column_key(name) == column_key(str(wanted))]
    found = found or [at for at in range(table.width) if str(at + 1) == str(wanted)]
    if len(found) != 1:
        raise InputError(f"data.label_column is '{wanted}', and {table.where} has {_headings(table)}. Name one.")
    return found[0]


def _headings(table: LabelTable) -> str:
    return f"the columns {', '.join(table.header) or f'1 to {table.width}'}"


def _label_columns(table: LabelTable, others: list[int]) -> list[int]:
    """None for a file without labels, and several if each class has a column of 0 and 1."""
    named = table.columns_named(LABEL_NAMES)
    marks = [[_value(row, at) for at in others] for row in table.sample]
    is_one_hot = len(others) > 1 and table.header and all(set(row) <= {"0", "1"} for row in marks)
    if is_one_hot and (not named or (len(others) > 2 and all(row.count("1") == 1 for row in marks))):
        return others
    found = named or others
    if len(found) > 1 and named:  # a name beside its number
        pairs = {tuple(_cell(row, at) for at in found) for row in table.rows()}
        words = [at for at in found if not all(_cell(row, at).isdigit() for row in table.sample)]
        if len(words) == 1 and all(len(set(column)) == len(pairs) for column in zip(*pairs, strict=True)):
            return words
    if len(found) > 1:
        raise InputError(f"{table.where} has {_headings(table)}. Say which has the class: -o data.label_column=NAME")
    return found


def _split_column(table: LabelTable, label: int | None) -> int | None:
    """By its name, or else by its values. `train` alone may be a class."""
    for at in table.columns_named(_SPLIT_NAMES):
        is_used = column_key(table.header[at]) == "split" or any(_split_in(table, row, at) for row in table.sample)
        if is_used and at != label:
            return at
    words = {"train", "training", "val", "valid", "validation", "test", "testing"}
    for at in range(table.width if table.width > 2 else 0):
        values = {_cell(row, at).lower() for row in table.sample} - {""}
        is_likely = at in table.columns_named(_MAYBE_SPLIT_NAMES) and values & words
        if at not in (label, *table.columns_named(LABEL_NAMES)) and (is_likely or (values and values <= words)):
            return at
    return None


def _split_in(table: LabelTable, row: Row, column: int | None) -> str | None:
    if column is not None and table.header and column_key(table.header[column]) == "is_valid":
        return _IS_VALID.get(_cell(row, column).lower())
    return split_named(_cell(row, column))


def _value(row: Row, column: int | None) -> str:
    cell = _cell(row, column)
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", cell)  # pandas, once a column has a gap
    return "" if cell in _NO_VALUE else whole[1] if whole else cell


def _cell(row: Row, column: int | None) -> str:
    return row.cells[column] if column is not None and column < len(row.cells) else ""


# MERGED: Gives numbered classes the names in a classes.txt beside the label file.

CLASS_LISTS = ("classes.txt", "class_names.txt", "classnames.txt", "labels.txt", "synsets.txt")


def name_classes(found: Found, source: Source, label_file: str) -> None:
    """Only if there is no doubt which line a number means."""
    labels = {file.label for file in found.files}
    keys = (posixpath.join(posixpath.dirname(label_file), name) for name in CLASS_LISTS)
    key = next((key for key in keys if key != label_file and source.store.exists(key)), None)
    if key is None or not labels or not all(label.isdecimal() and len(label) < 9 for label in labels):
        return
    lines = [line.strip() for line in source.read_text(key).strip().splitlines()]
    lines = [line for line in lines if not re.match(r"#(\s|$)", line)]
    if names := _names_by_number(lines, set(map(int, labels))):
        found.notes.append(f"The classes are named by {key}: {min(names)} is '{names[min(names)]}'.")
        found.files = [file._replace(label=names[int(file.label)]) for file in found.files]
    else:
        found.notes.append(
            f"The classes stay numbers: they do not fit the {len(lines):,} lines of {key} in just one way. "
            "Put each line's number before it."
        )


def _names_by_number(lines: list[str], numbers: set[int]) -> dict[int, str]:
    numbered = [one for line in lines if (one := re.fullmatch(r"(\d{1,8})(?:\s*[,;:]\s*|\s+)(.+)", line))]
    if len(numbered) == len(lines):
        ways = [{int(one[1]): one[2] for one in numbered}]
    else:
        # With one line to spare, the first may as well be a heading.
        has_spare = numbers == set(range(len(lines) - 1))
        ways = [] if has_spare else [dict(enumerate(lines, first)) for first in (0, 1)]
    fitting = [{number: class_name(name) for number, name in way.items()} for way in ways if numbers <= way.keys()]
    return fitting[0] if len(fitting) == 1 and len(set(fitting[0].values()) - {""}) == len(lines) else {}
