"""A label file's bytes as rows of cells, however it was saved."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kfvision.errors import InputError

LIST, JSON_LINES = " ", "{"  # in place of a delimiter
DELIMITERS = ("\t", ",", ";", "|", LIST)

_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_BLANKS = " \t\r\n\xa0\u200b\u3000\ufeff\x1a\0"


class Row(NamedTuple):
    line: int
    cells: list[str]  # without empty ones at the end


def decode(content: bytes, where: str, is_whole: bool = True) -> str:
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and content[:64].count(0) > 8:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    if not is_whole:
        return content.decode(encoding, "replace")
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
    # Excel's plain CSV. In Western text, letters past ASCII stand beside plain ones; elsewhere they come in runs.
    is_western = not re.search(
        rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]|[\x81\x8d\x8f\x90\x9d]|\W[\x80-\xff]{2}\W", content
    )
    if encoding == "utf-8-sig" and is_western and not content.startswith(codecs.BOM_UTF8):
        return content.decode("cp1252")
    raise InputError(f"{where}, line {line}, is in an encoding that cannot be told. Save it as CSV UTF-8.")


def read_rows(text: str, delimiter: str, where: str, name_end: Callable[[str], int | None]) -> Iterator[Row]:
    """Those that hold anything. In a list file, `name_end` finds the end of a name that has an extension."""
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


def _csv_rows(lines: io.StringIO, delimiter: str, where: str) -> Iterator[tuple[int, list[str]]]:
    ended = False

    def watched() -> Iterator[str]:
        nonlocal ended
        yield from lines
        ended = True

    reader, line = csv.reader(watched(), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if ended:
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(f"{where}, line {line}, opens a quote that is never closed. Close it, or remove it.") from None


def _list_cells(line: str, name_end: Callable[[str], int | None]) -> list[str]:
    end = name_end(line)
    cells = line.rsplit(None, 1) if end is None else [line[:end], line[end:]]
    if (words := line[end or 0 :].split())[1:] and all(map(_NUMBER.fullmatch, words[0 if end else 1 :])):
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
    while (gap := between.match(text, at)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            record, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{where}, line {line}, is no whole JSON object. Write one on each line.")
        records.append((line, {key.strip().lower(): value for key, value in record.items()}))
        line += text.count("\n", gap.end(), at)
    keys = list({key: None for _, record in records for key in record})
    yield Row(0, keys)
    for line, record in records:
        yield Row(line, [_json_cell(record.get(key)) for key in keys])


def _json_cell(value: object) -> str:
    """Several values give several lines, which no label may have."""
    if isinstance(value, list | dict):
        return "\n".join(map(_json_cell, value if isinstance(value, list) else ["{", "}"]))
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else _bare(str(value))
