"""Which columns of a table hold an image's classes: cells of names, or a column of marks for each class."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kfvision.data.labels.table_shape import Table, column_named
from kfvision.data.labels.tables import Row
from kfvision.errors import InputError, option
from kfvision.tasks.classify.columns import LABEL_HEADING, Columns, find_columns

if TYPE_CHECKING:
    from kfvision.tasks.multilabel.task import MultilabelData

YES, NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n"}
UNKNOWN = {"#n/a", "n/a", "nan", "null", "#ref!", "#value!", "#name?"}

HEADING = re.compile(rf"{LABEL_HEADING.pattern}|categories|choices|(tag|genre|attribute|keyword)(s|ids)?|\w+labels")
_OFFERED_COLUMNS = 12


def value_of(row: Row, column: int) -> str:
    """pandas writes 1.0 once a column has a gap."""
    whole = re.fullmatch(r"(-?\d+)\.0+", row.cell(column))
    return whole[1] if whole else row.cell(column)


def mark_of(row: Row, column: int) -> str:
    """A spreadsheet may write 1 as 1,00 or 1.0E+00."""
    return re.sub(r"(?<=\d)([.,]0+)?(e\+?0+)?$", "", row.cell(column).lower())


def holds_marks(rows: Sequence[Row], column: int) -> bool:
    """Mostly, so that a slip is reported by its line. An empty column is a class that no image has."""
    values = [value for row in rows if (value := mark_of(row, column)) and value not in UNKNOWN]
    return 2 * sum(value in YES or value in NO or value == "-1" for value in values) >= len(values)


def find_label_columns(table: Table, keys: MultilabelData, has_labels: bool) -> Columns:
    columns, rows = find_columns(table, keys, has_labels=False), table.rows()
    if keys.group_column is None and columns.group is not None and holds_marks(rows, columns.group):
        columns = columns._replace(group=None)  # a class that is called group
    width = table.width if table.header else max(len(row.cells) for row in rows)
    if not has_labels or width == 1:
        return columns
    if keys.label_columns and keys.label_column is not None:
        raise InputError("data.label_column and data.label_columns are both set. Remove one.")
    key, wanted = "data.label_columns", keys.label_columns
    if keys.label_column is not None:
        key, wanted = "data.label_column", (keys.label_column,)
    if wanted:
        return columns._replace(labels=[column_named(table.header, width, key, one, table.where) for one in wanted])
    taken = table.path_column, columns.split, columns.group
    free = [at for at in range(width) if at not in taken and (not table.header or table.header[at])]
    return columns._replace(labels=_by_headings(table, rows, free) if table.header else _by_cells(table, rows, free))


def _by_headings(table: Table, rows: list[Row], free: list[int]) -> list[int]:
    headings = table.headings()
    free = [at for at in free if not re.fullmatch(r"unnamed\d+", headings[at])]
    marked = [at for at in free if holds_marks(rows, at)]
    named = [at for at in free if HEADING.fullmatch(headings[at])]
    numbered = [at for at in free if HEADING.fullmatch(headings[at].rstrip("0123456789")) and at not in named]
    if len(free) <= 1 or marked == free:
        return free
    if len(named) == 1 and not numbered:
        return named
    if numbered and len(named) <= 1:  # label1, label2 and so on
        return sorted(named + numbered)
    others = [at for at in free if at not in marked]
    values = {at: [row.cell(at) for row in rows if row.cell(at)] for at in others}
    if len(marked) > 1 and not named and all(len(set(own)) == len(own) for own in values.values()):
        return marked  # the others hold ids or remarks
    raise _which(table, named or others, marked)


def _by_cells(table: Table, rows: list[Row], free: list[int]) -> list[int]:
    """With no headings, the cells are all classes if they are marks, or if the columns share their values."""
    values = [{row.cell(at) for row in rows} - {""} for at in free]
    if len(free) <= 1 or all(holds_marks(rows, at) for at in free):
        return free
    if all(own & set().union(*values[:at], *values[at + 1 :]) for at, own in enumerate(values)):
        return free
    raise _which(table, free, free)


def _which(table: Table, single: list[int], together: list[int]) -> InputError:
    offers = ""
    if len(together) > 1:
        offers = f"\n  all of these: {option('data.label_columns', [str(table.name_of(at)) for at in together])}"
    for at in single[:_OFFERED_COLUMNS]:
        examples = ", ".join(list(dict.fromkeys(row.cell(at) for row in table.sample))[:3])
        offers += f"\n  {examples!r:.60}: {option('data.label_column', table.name_of(at))}"
    return InputError(f"Several columns of {table.where} could hold the classes. Say which:{offers}")
