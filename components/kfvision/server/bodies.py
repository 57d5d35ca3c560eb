"""The files in a request's body: one file, a form, or MLflow's JSON."""

import json
from collections.abc import AsyncGenerator, Sequence
from http import HTTPStatus
from itertools import chain, repeat
from typing import Any, NamedTuple

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from kfvision.media.images import UnreadableImage
from kfvision.release.cells import file_in
from kfvision.server.room import MIB, Refusal, too_many_files

FORMS = "dataframe_records", "dataframe_split", "instances", "inputs"

_MOST_VALUES = 200_000


class Columns(NamedTuple):
    """What a model takes, and how many rows of it a request may have."""

    file: str  # `image` or `video`
    extra: str | None  # the name of its task's extra input
    most_rows: int


class Row(NamedTuple):
    content: bytes | UnreadableImage
    extra: bytes = b""  # JSON. It waits unparsed, since its size is then known

    @property
    def size(self) -> int:
        return len(self.extra) + (len(self.content) if isinstance(self.content, bytes) else 0)


def parse_json(content: bytes) -> Any:
    """Parsed, a text of many small values takes twenty times its size. Base64 has none of the marks that count here."""
    if sum(map(content.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        raise Refusal(
            f"The JSON has more than {_MOST_VALUES:,} values. Send each file in base64, and fewer at once.",
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        )
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"This is not JSON that can be read: {error}.") from None


def rows_of(files: Sequence[Any], extras: Sequence[Any], columns: Columns) -> list[Row]:
    """From the cells of two columns. The second may be empty."""
    _check_counts(len(files), len(extras), columns)
    pairs = zip(files, chain(extras, repeat(None)), strict=False)
    return [Row(file_in(file), as_json(extra)) for file, extra in pairs]


def as_json(cell: object) -> bytes:
    """MLflow takes an extra input only as JSON inside a text."""
    if cell is None or isinstance(cell, bytes):
        return cell or b""
    try:
        return (cell if isinstance(cell, str) else json.dumps(cell)).encode(errors="replace")
    except RecursionError:
        raise Refusal("The JSON is nested too deeply.") from None


async def rows_in_form(headers: Headers, body: AsyncGenerator[bytes, None], columns: Columns) -> list[Row]:
    """Every uploaded file, whatever its field is called."""
    parser = MultiPartParser(headers, body, max_files=max(1000, columns.most_rows + 1))
    parser.spool_max_size = columns.most_rows * MIB  # the room bounds it, so nothing need go to a disk
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise Refusal(f"The form cannot be read: {error}") from None
    files, extras = list[bytes](), list[bytes]()
    for name, value in form.multi_items():
        if isinstance(value, UploadFile):
            (extras if name == columns.extra else files).append(await value.read())
            await value.close()
        elif name == columns.extra:
            extras.append(as_json(value))
        elif name == columns.file:
            raise Refusal(f"The field '{name}' is text. Upload a file in it, as with curl -F {name}=@FILE.")
    _check_counts(len(files), len(extras), columns)
    return list(map(Row, files, chain(extras, repeat(b""))))


def rows_in_json(body: bytes, columns: Columns) -> list[Row]:
    """The forms that MLflow's server takes at /invocations."""
    request = parse_json(body)
    forms = [form for form in FORMS if form in request] if isinstance(request, dict) else []
    example = f'{{"dataframe_records": [{{"{columns.file}": "BASE64"}}]}}'
    if len(forms) != 1:
        raise Refusal(f"The JSON must have exactly one of the keys {', '.join(FORMS)}. Send {example}.")
    table = _records_in_split(request[forms[0]], columns) if forms == ["dataframe_split"] else request[forms[0]]
    if isinstance(table, dict) and isinstance(table.get(columns.file), list):
        extras = table.get(columns.extra) or []
        return rows_of(table[columns.file], extras if isinstance(extras, list) else [extras], columns)
    listed = table if isinstance(table, list) else [table]
    records: list[dict[Any, Any]] = [one if isinstance(one, dict) else {columns.file: one} for one in listed]
    if not any(columns.file in record for record in records):
        raise Refusal(f"The request has no column '{columns.file}'. Send {example}.")
    return rows_of([one.get(columns.file) for one in records], [one.get(columns.extra) for one in records], columns)


def _records_in_split(table: Any, columns: Columns) -> list[dict[str, Any]]:
    match table:
        case {"data": list(rows)} if isinstance(names := table.get("columns", [columns.file]), list):
            are_named = all(isinstance(name, str) for name in names)
            if are_named and all(isinstance(row, list) and len(row) == len(names) for row in rows):
                return [dict(zip(names, row, strict=True)) for row in rows]
    raise Refusal(f'dataframe_split must be like {{"columns": ["{columns.file}"], "data": [["BASE64"]]}}.')


def _check_counts(files: int, extras: int, columns: Columns) -> None:
    if not files:
        raise Refusal(f"The request holds no {columns.file}. Send at least one.")
    if files > columns.most_rows:
        raise too_many_files(columns.most_rows)
    if extras not in (0, files):
        raise Refusal(f"'{columns.file}' has {files} values, and '{columns.extra}' has {extras}. Send one for each.")
