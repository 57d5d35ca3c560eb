"""A label file as a table: its delimiter, its header, and the column that names files are found by trying."""

import csv
import io
import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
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

FilesNamed = Callable[[str], Sequence[object]]

_SAMPLED_ROWS = 300
_NAME_OF_PATHS = re.compile(r"(image|img|file|photo|picture|video|clip)?s?_?(path|name|file|filename|id|url|uri)?s?")
# Past any comment or Markdown fence, which is then refused by its line.
_STARTS_LIKE_JSON = re.compile(r"((#|//|```).*\n)*[\s\ufeff\[]*\{")
_SAYS_FILES = re.compile(r"image|img|file|photo|pic|path|video|clip")


class Row(NamedTuple):
    line: int
    cells: list[str]  # without empty ones at the end


@dataclass(frozen=True)
class LabelTable:
    where: str
    header: list[str]  # empty if there is none
    width: int
    path_column: int
    delimiter: str
    sample: list[Row]
    rows: Callable[[], Iterator[Row]]

    def columns_named(self, names: Sequence[str]) -> list[int]:
        keys = [column_key(name).replace("_", "") for name in self.header]
        return [at for at, key in enumerate(keys) if key in names and at != self.path_column]


def open_table(
    text: str, where: str, files_named: FilesNamed, name_end: Callable[[str], int | None]
) -> LabelTable | None:
    """None if its first rows name no file."""
    is_json = _STARTS_LIKE_JSON.match(text) and re.search(r'\{\s*"', text[:1000])
    tables = (_read_as(text, one, where, files_named, name_end) for one in ((JSON_LINES,) if is_json else DELIMITERS))
    return max(filter(None, tables), key=lambda scored: scored[0], default=(0, None))[1]


def read_rows(text: str, delimiter: str, where: str, name_end: Callable[[str], int | None]) -> Iterator[Row]:
    """The rows that hold anything. In a list file, `name_end` finds the end of a name that has an extension."""
    if delimiter == JSON_LINES:
        yield from _json_rows(text, where)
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


def _read_as(
    text: str, delimiter: str, where: str, files_named: FilesNamed, name_end: Callable[[str], int | None]
) -> tuple[tuple[int, int], LabelTable] | None:
    sample: list[Row] = []
    try:
        sample.extend(islice(read_rows(text, delimiter, where, name_end), _SAMPLED_ROWS))
    except InputError:
        if delimiter == JSON_LINES:  # any other delimiter is only being tried, and may be the wrong one
            raise
    hits = [{at for at, cell in enumerate(row.cells) if cell and files_named(cell)} for row in sample]
    counts = {at: sum(at in row for row in hits) for at in sorted(set().union(*hits))}
    if not counts:
        return None
    # A title is no header, and a row whose file is missing is none either.
    leading = sample[: next(number for number, row in enumerate(hits) if row)]
    width = max(len(row.cells) for row in sample[len(leading) :])
    above = [row for row in leading if len(row.cells) >= min(2, width) and not any(map(name_end, row.cells))]
    named = [row for row in above if any(_names_paths(cell) for cell in row.cells)]
    values = {cell for row in sample[len(leading) :] for cell in row.cells[1:]}
    lost = [row for row in above if row not in named and not values.isdisjoint(row.cells[1:])]
    if lost:
        above = above[: above.index(lost[0])]  # it has a label of later rows
    header = sample[0] if delimiter == JSON_LINES else (named or above or [Row(0, [])])[-1]

    path_column = _path_column(sample, hits, header.cells, files_named, name_end, where)

    def is_data(row: Row) -> bool:
        has_file = any(map(name_end, row.cells[1:])) and len(row.cells) == width and path_column > 0
        is_remark = row.cells[0].startswith(("#", "sep=")) and not has_file and not files_named(row.cells[0])
        is_title = not header.cells and row in leading and row not in lost and not any(map(name_end, row.cells))
        return row.line > header.line and row.cells != header.cells and not is_remark and not is_title

    def rows() -> Iterator[Row]:
        return filter(is_data, read_rows(text, delimiter, where, name_end))

    data = list(filter(is_data, sample))
    lengths = [len(row.cells) for row in data]
    width = len(header.cells) or max(set(lengths), key=lengths.count, default=1)
    score = counts[path_column], sum(len(row.cells) > 1 for row, found in zip(sample, hits, strict=True) if found)
    return score, LabelTable(where, header.cells, width, path_column, delimiter, data, rows)


def _path_column(
    sample: list[Row],
    hits: list[set[int]],
    header: list[str],
    files_named: FilesNamed,
    name_end: Callable[[str], int | None],
    where: str,
) -> int:
    """Any column of numbers can seem to name 1.jpg and 2.jpg: a label, or the row number that pandas adds."""
    cells = {
        at: {row.line: row.cells[at] for row, found in zip(sample, hits, strict=True) if at in found}
        for at in sorted(set().union(*hits))
    }
    most = max(len(set(column.values())) for column in cells.values())

    def fitness(at: int) -> tuple[bool, ...]:
        name = header[at] if at < len(header) else ""
        is_named = bool(name) and not re.match(r"unnamed|index$|idx$|row|no$|nr$", column_key(name))
        says_files, is_varied = bool(_SAYS_FILES.search(column_key(name))), 2 * len(set(cells[at].values())) > most
        return any(map(name_end, cells[at].values())), is_varied, says_files, is_named, is_named and _names_paths(name)

    best, *rivals = sorted(cells, key=fitness, reverse=True)
    for at in rivals:
        is_as_good = fitness(at)[:4] == fitness(best)[:4] and len(set(cells[at].values())) == len(cells[at]) > 3
        if not is_as_good or fitness(at)[0]:
            continue
        shared = cells[at].keys() & cells[best].keys()
        if any(files_named(cells[at][line]) != files_named(cells[best][line]) for line in shared):
            raise InputError(
                f"In {where}, columns {best + 1} and {at + 1} could both name the files. Head the right one 'file'."
            )
    return best


def _names_paths(name: str) -> bool:
    key = column_key(name)
    return bool(key and _NAME_OF_PATHS.fullmatch(key.replace("file_name", "filename")))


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


def _json_rows(text: str, where: str) -> Iterator[Row]:
    """The first row names the keys. A file that is one JSON list of such objects is read too."""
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
        records.append((line, {key.strip().lower(): value for key, value in record.items()}))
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
