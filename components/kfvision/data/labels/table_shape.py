"""Finds a table's delimiter, its header and its column of files, by trying its cells as the names of files."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from kfvision.data.labels.tables import DELIMITERS, JSON_LINES, LIST, Row, column_key, read_rows
from kfvision.errors import InputError, option
from kfvision.media import Medium
from kfvision.storage import Entry

FilesNamed = Callable[[list[str]], Sequence[Sequence[Entry]]]  # the files that each cell of a column may mean

_SAMPLED_ROWS = 300
# Past any comment or Markdown fence, which is then refused by its line.
_STARTS_LIKE_JSON = re.compile(r'((#|//|```).*\n)*[\s\ufeff\[]*\{(?=(?s:.{0,1000})")')
_NAME_OF_PATHS = re.compile(r"(image|img|file|photo|picture|video|clip)?s?_?(path|name|file|file_?name|id|url|uri)?s?")
_SAYS_FILES = re.compile(r"image|img|file|photo|pic|path|video|clip")
_SAYS_ROW_NUMBER = re.compile(r"$|unnamed|index$|idx$|row|no$|nr$")


@dataclass(frozen=True)
class Table:
    where: str
    header: list[str]  # empty if there is none
    width: int
    path_column: int
    delimiter: str
    sample: list[Row]
    files: dict[int, Sequence[Entry]]  # those that the sample's rows name, by line
    rows: Callable[[], list[Row]]

    def values(self) -> list[str]:
        """What the sample says of its files."""
        rows = (row for row in self.sample if row.line in self.files)
        return [cell for row in rows for at, cell in enumerate(row.cells) if cell and at != self.path_column]

    def has_categories(self) -> bool:
        """Whether a column of the sample sorts its files into a few kinds, as checksums and names do not."""
        columns = ({row.cell(at) for row in self.sample} for at in range(self.width) if at != self.path_column)
        fewest = 1 if 2 * len(self.sample) > _SAMPLED_ROWS else 2  # a long table may be sorted by that column
        return any(fewest <= len(values) < len(self.sample) for values in columns)

    def headings(self) -> list[str]:
        """In one spelling, with none for the column of files."""
        return [column_key(name).replace("_", "") * (at != self.path_column) for at, name in enumerate(self.header)]

    def name_of(self, column: int) -> str | int:
        """As a recipe's key would give it."""
        name = self.header[column] if column < len(self.header) else ""
        return name if column_key(name) and self.header.count(name) == 1 else column + 1


def open_table(
    text: str, where: str, files_named: FilesNamed, medium: Medium, delimiter: str | None, path_column: str | int | None
) -> Table | None:
    """None if its first rows name no file. The last two are the recipe's keys."""
    likely = [one for one in DELIMITERS if one in text or one in ("\t", LIST)]  # those two also read a bare list
    tried = [JSON_LINES] if _STARTS_LIKE_JSON.match(text) else [delimiter] if delimiter else likely
    samples = {one: _sample(text, one, where, medium) for one in tried}
    named = {one: _files_by_column(sample, files_named) for one, sample in samples.items()}

    def fitness(one: str) -> tuple[int, int]:
        files = max((set(map(tuple, column.values())) for column in named[one].values()), key=len, default=set())
        lines = set().union(*named[one].values())
        return len(files), sum(len(row.cells) > 1 for row in samples[one] if row.line in lines)

    delimiter = max(tried, key=fitness)
    sample, files = samples[delimiter], named[delimiter]
    if not files:
        return None
    header, first_line = _header(sample, min(map(min, files.values())), delimiter, medium)
    column = _path_column(sample, files, header, medium, where, path_column)

    def is_data(row: Row) -> bool:
        names_a_file = row.line in files[column] or any(map(medium.end_of_name, row.cells[column : column + 1]))
        is_remark = row.cells[0].startswith(("#", "sep=")) and not (names_a_file and (column or row.line in files[0]))
        return row.line >= first_line and row.cells != header and not is_remark

    def rows() -> list[Row]:
        return list(filter(is_data, read_rows(text, delimiter, where, medium.end_of_name)))

    sample = list(filter(is_data, sample))
    width = len(header) or Counter(len(row.cells) for row in sample).most_common(1)[0][0]
    return Table(where, header, width, column, delimiter, sample, files[column], rows)


def column_named(header: Sequence[str], width: int, key: str, wanted: str | int, where: str) -> int:
    """The column that a recipe's key gives, by its heading or its number."""
    found = [at for at, name in enumerate(header) if name == str(wanted)]
    found = found or [at for at, name in enumerate(header) if column_key(name) == column_key(str(wanted))]
    found = found or [at for at in range(width) if str(at + 1) == str(wanted)]
    if len(found) != 1:
        columns = ", ".join(header) or f"1 to {width}"
        raise InputError(f"{key} is '{wanted}', and {where} has the columns {columns}. Name one, or give its number.")
    return found[0]


def _sample(text: str, delimiter: str, where: str, medium: Medium) -> list[Row]:
    """The first rows, as far as they can be parsed: a delimiter is only being tried, and may be the wrong one."""
    rows: list[Row] = []
    with suppress(*[InputError] * (delimiter != JSON_LINES)):
        rows.extend(islice(read_rows(text, delimiter, where, medium.end_of_name), _SAMPLED_ROWS))
    return rows


def _files_by_column(sample: list[Row], files_named: FilesNamed) -> dict[int, dict[int, Sequence[Entry]]]:
    """For each column that names any, the files by line."""
    columns = {}
    for at in range(max((len(row.cells) for row in sample), default=0)):
        rows = [row for row in sample if at < len(row.cells)]
        named = zip(rows, files_named([row.cells[at] for row in rows]), strict=True)
        if files := {row.line: found for row, found in named if found}:
            columns[at] = files
    return columns


def _header(sample: list[Row], first_found: int, delimiter: str, medium: Medium) -> tuple[list[str], int]:
    """The headings, and the first line of data. A title is no header, and a row whose file is missing is none."""
    if delimiter == JSON_LINES:
        return sample[0].cells, 1
    later = [row for row in sample if row.line >= first_found]
    values, least_width = (
        {cell for row in later for cell in row.cells[1:]},
        min(2, max(len(one.cells) for one in later)),
    )
    header = Row(0, [])
    for row in sample[: -len(later)]:
        has_a_name = any(map(medium.end_of_name, row.cells))
        if not has_a_name and len(row.cells) >= least_width and any(map(_names_paths, row.cells)):
            return row.cells, row.line + 1
        if (has_a_name and not row.cells[0].startswith("#")) or not values.isdisjoint(row.cells[1:]):
            return header.cells, row.line
        header = row if len(row.cells) >= least_width and not has_a_name else header
    return header.cells, header.line + 1 if header.cells else first_found


def _path_column(
    sample: list[Row],
    files: dict[int, dict[int, Sequence[Entry]]],
    header: list[str],
    medium: Medium,
    where: str,
    wanted: str | int | None,
) -> int:
    """Any column of numbers can seem to name 1.jpg and 2.jpg: a label, or the row number that pandas adds."""
    if wanted is not None:
        column = column_named(header, max(len(row.cells) for row in sample), "data.path_column", wanted, where)
        if column not in files:
            raise InputError(
                f"data.path_column is '{wanted}', but that column of {where} names no {medium.noun}. "
                f"This one does: {option('data.path_column', max(files, key=lambda at: len(files[at])) + 1)}"
            )
        return column
    cells = {at: {row.cells[at] for row in sample if row.line in lines} for at, lines in files.items()}
    most = max(map(len, cells.values()))

    def fitness(at: int) -> tuple[bool, ...]:
        name = column_key(header[at]) if at < len(header) else ""
        has_suffix, is_varied = any(map(medium.end_of_name, cells[at])), 2 * len(cells[at]) > most
        return (
            has_suffix,
            is_varied,
            bool(_SAYS_FILES.search(name)),
            not _SAYS_ROW_NUMBER.match(name),
            _names_paths(name),
        )

    best, *rivals = sorted(files, key=fitness, reverse=True)
    for at in rivals:
        is_as_good = fitness(at)[:4] == fitness(best)[:4] and len(cells[at]) == len(files[at]) > 3
        if (
            is_as_good
            and not fitness(at)[0]
            and any(files[best].get(line, one) != one for line, one in files[at].items())
        ):
            choices = "".join(f"\n  {option('data.path_column', one + 1)}" for one in (best, at))
            raise InputError(
                f"In {where}, columns {best + 1} and {at + 1} could both name the files. Say which:{choices}"
            )
    return best


def _names_paths(name: str) -> bool:
    return bool(column_key(name) and _NAME_OF_PATHS.fullmatch(column_key(name)))
