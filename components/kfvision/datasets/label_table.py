"""A label file as a table: its delimiter, its header, and the column that names files are found by trying."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from kfvision.datasets.label_text import DELIMITERS, JSON_LINES, Row, read_rows
from kfvision.errors import InputError

_SAMPLED_ROWS = 300
_NAME_OF_PATHS = re.compile(r"(image|img|file|photo|picture|video|clip)?s?_?(path|name|file|filename|id|url|uri)?s?")


def column_key(name: str) -> str:
    """`File Name`, `file-name` and `# file_name` are one."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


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
    text: str, where: str, is_file: Callable[[str], bool], name_end: Callable[[str], int | None]
) -> LabelTable | None:
    """None if its first rows name no file."""
    is_json = re.match(r"[\s\ufeff\[]*\{", text) and re.search(r'\{\s*"', text[:1000])
    tables = (_read_as(text, one, where, is_file, name_end) for one in ((JSON_LINES,) if is_json else DELIMITERS))
    return max(filter(None, tables), key=lambda scored: scored[0], default=(0, None))[1]


def _read_as(
    text: str, delimiter: str, where: str, is_file: Callable[[str], bool], name_end: Callable[[str], int | None]
) -> tuple[tuple[int, int], LabelTable] | None:
    sample: list[Row] = []
    with suppress(*(() if delimiter == JSON_LINES else (InputError,))):  # perhaps the fault of this delimiter
        sample.extend(islice(read_rows(text, delimiter, where, name_end), _SAMPLED_ROWS))
    hits = [{at for at, cell in enumerate(row.cells) if cell and is_file(cell)} for row in sample]
    counts = {at: sum(at in row for row in hits) for at in sorted(set().union(*hits))}
    if not counts:
        return None
    # A title is no header, and a row whose file is missing is none either.
    leading = sample[: next(number for number, row in enumerate(hits) if row)]
    width = max(len(row.cells) for row in sample[len(leading) :])
    above = [row for row in leading if len(row.cells) >= min(2, width) and not any(map(name_end, row.cells))]
    named = [row for row in above if any(_names_paths(cell) for cell in row.cells)]
    header = sample[0] if delimiter == JSON_LINES else (named or above or [Row(0, [])])[-1]

    def fitness(at: int) -> tuple[bool, bool, int]:
        """A column of numbers can seem to name 1.jpg and 2.jpg."""
        cells = [row.cells[at] for row, found in zip(sample, hits, strict=True) if at in found]
        return any(map(name_end, cells)), at < len(header.cells) and _names_paths(header.cells[at]), len(set(cells))

    path_column = max(counts, key=fitness)

    def is_data(row: Row) -> bool:
        is_remark = row.cells[0].startswith(("#", "sep=")) and not is_file(row.cells[0])
        is_title = not header.cells and row in leading and not any(map(name_end, row.cells))
        return row.line > header.line and row.cells != header.cells and not is_remark and not is_title

    def rows() -> Iterator[Row]:
        return filter(is_data, read_rows(text, delimiter, where, name_end))

    data = list(filter(is_data, sample))
    lengths = [len(row.cells) for row in data]
    width = len(header.cells) or max(set(lengths), key=lengths.count, default=1)
    score = counts[path_column], sum(len(row.cells) > 1 for row, found in zip(sample, hits, strict=True) if found)
    return score, LabelTable(where, header.cells, width, path_column, delimiter, data, rows)


def _names_paths(name: str) -> bool:
    return bool((key := column_key(name)) and _NAME_OF_PATHS.fullmatch(key.replace("file_name", "filename")))
