"""Parses CSV, TSV, JSON and plain lists into rows of cells."""

import csv
import io
import json
import re
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from kfvision.errors import InputError

LIST, JSON_LINES = " ", "{"  # in place of a delimiter
DELIMITERS = ("\t", ",", ";", "|", LIST)

_LONGEST_CELL = 2**31 - 1
_CHANGING_CSV_LIMIT = threading.Lock()
_MAX_JSON_DEPTH = 32
_ALWAYS_ALLOWED_CELLS = 10_000_000
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_BLANKS = " \t\r\n\xa0\u200b\u3000\ufeff\x1a\0"


class Row(NamedTuple):
    line: int
    cells: list[str]  # without empty ones at the end

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def read_rows(text: str, delimiter: str, where: str, name_end: Callable[[str], int | None]) -> Iterator[Row]:
    """The rows that hold anything. In a list file, `name_end` finds the end of a name that has an extension."""
    if delimiter == JSON_LINES:
        yield from _json_rows(text, where, name_end)
        return
    lines = io.StringIO(text, newline=None)
    rows: Iterator[tuple[int, list[str]]]
    if delimiter == LIST:
        rows = enumerate((_list_cells(line.strip(_BLANKS), name_end) for line in lines), 1)
    else:
        rows = _csv_rows(lines, delimiter, where)
    for line, cells in rows:
        cells = [_bare(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)


def column_key(name: str) -> str:
    """`File Name`, `file-name` and `# file_name` are one."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _csv_rows(lines: io.StringIO, delimiter: str, where: str) -> Iterator[tuple[int, list[str]]]:
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True

    reader, line = csv.reader(watched(), delimiter=delimiter, skipinitialspace=True), 1
    for cells in iter(partial(_next_cells, reader), None):
        if ended:
            raise InputError(f"{where}, line {line}, opens a quote that is never closed. Close it, or remove it.")
        yield line, cells
        line = reader.line_num + 1


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """A cell can be long, as a mask is. The limit on that is the whole process's, so it is put back."""
    with _CHANGING_CSV_LIMIT:
        callers_limit = csv.field_size_limit(_LONGEST_CELL)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(callers_limit)


def _list_cells(line: str, name_end: Callable[[str], int | None]) -> list[str]:
    end = name_end(line)
    cells = line.rsplit(None, 1) if end is None else [line[:end], line[end:]]
    words = line[end or 0 :].split()
    if len(words) > 1 and all(map(_NUMBER.fullmatch, words[0 if end else 1 :])):
        cells = [line[:end], *words] if end else words  # several numbers are columns, and no class's name
    return [cell.strip(_BLANKS).strip('"') for cell in cells]


def _bare(cell: str) -> str:
    cell = cell.strip(_BLANKS)
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell  # how text is forced on Excel


def _json_rows(text: str, where: str, name_end: Callable[[str], int | None]) -> Iterator[Row]:
    """The first row names the keys. One JSON list of such objects is read too, and one object from files to classes."""
    records = []
    decoder, at, line = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str), 0, 1
    between = re.compile(rf"[{_BLANKS},\[\]]*")
    while True:
        gap = between.match(text, at)
        if gap is None or gap.end() == len(text):
            break
        line += gap[0].count("\n")
        try:
            record, at = decoder.raw_decode(text, gap.end())
        except RecursionError:
            raise _too_deep(where, line) from None
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{where}, line {line}, is no whole JSON object. Write one on each line.")
        files = {
            name: one if isinstance(one, dict) else {"label": one} for name, one in record.items() if name_end(name)
        }
        objects = [one | {"file": name} for name, one in files.items()] if 2 * len(files) > len(record) else [record]
        records += [(line, {key.strip().lower(): value for key, value in one.items()}) for one in objects]
        line += text.count("\n", gap.end(), at)
    keys = list({key: None for _, record in records for key in record})
    if len(keys) * len(records) > max(_ALWAYS_ALLOWED_CELLS, 10 * len(text)):
        raise InputError(f"{where} has {len(keys):,} different keys. Give all its lines the same keys.")
    yield Row(0, keys)
    for line, record in records:
        yield Row(line, [_json_cell(record.get(key), where, line) for key in keys])


def _json_cell(value: object, where: str, line: int, depth: int = 0) -> str:
    """Several values give several lines, which no label may have."""
    if depth > _MAX_JSON_DEPTH:
        raise _too_deep(where, line)
    if isinstance(value, list):
        return "\n".join(_json_cell(item, where, line, depth + 1) for item in value)
    if isinstance(value, dict):
        return "{\n}"
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else _bare(str(value))


def _too_deep(where: str, line: int) -> InputError:
    return InputError(f"{where}, line {line}, nests more than {_MAX_JSON_DEPTH} levels deep. Write plain values.")
