"""Classes from CSV, TSV and JSONL files, and from ImageNet's kind of list: which files, and which of their columns."""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from kfvision.data.labels.paths import ListedNames, split_of_path
from kfvision.data.labels.reading import MAX_LIST_BYTES, read_text, text_of
from kfvision.data.labels.tables import JSON_LINES, LIST, LabelTable, Row, column_key, open_table
from kfvision.data.source.files import Found, LabelledFile, Source, read_file
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.media.images import UnreadableImage
from kfvision.storage import Entry
from kfvision.system.text import Undecodable, ascii_in

_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".list")

_HEAD_BYTES = 2**18
_LONG_HEAD_BYTES = 2**24  # where the first rows are very long
_MOST_IN_A_FOLDER = 30  # more are notes on single images
_NEVER = re.compile(r"licen[cs]e|readme|credit|attribution|submission|predict|result|^~\$", re.IGNORECASE)
_SAYS_LABELS = re.compile(r"label|annot|truth", re.IGNORECASE)
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".json", ".mat", ".parquet")
_KINDS = {"\t": "TSV", LIST: "list", JSON_LINES: "JSONL"}

_LABEL_NAMES = [
    f"{word}{end}"
    for word in ("label", "class", "category", "target")
    for end in ("", "s", "es", "name", "names", "id", "idx", "index")
]
_SPLIT_NAMES = ("split", "set", "subset", "partition", "isvalid")
_MAYBE_SPLIT_NAMES = ("dataset", "phase", "usage", "mode", "stage", "fold")
_NO_VALUE = ("", "#N/A", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#REF!", "#VALUE!", "#NAME?")
_MAX_NAME_LENGTH = 1000
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}

_CLASS_LISTS = ("classes.txt", "class_names.txt", "classnames.txt", "labels.txt", "synsets.txt")


class TableFile(NamedTuple):
    """A file whose first rows name images, so that it may hold their labels."""

    entry: Entry
    split: str | None  # by its name or its folder's
    is_sure: bool  # else class folders come first
    is_so_named: bool = False


class _LabelRow(NamedTuple):
    line: int
    name: str
    label: str  # empty if it has none
    split: str | None
    group: str | None


class LabelFiles:
    def __init__(self, source: Source, images: Sequence[Entry], root: str, column: str | int | None) -> None:
        self._source, self._images, self._root, self._column = source, images, root, column
        self._noun = source.medium.noun
        self.unusable: list[str] = []  # the files whose names promise labels, with what is wrong
        self.failed: list[Entry] = []  # those that are surely label files, and label nothing

    @cached_property
    def _names(self) -> ListedNames:
        return ListedNames(self._images, self._source.medium.has_suffix)

    @cached_property
    def _image_folders(self) -> set[str]:
        return {posixpath.dirname(image.key) for image in self._images}

    def named(self, entry: Entry) -> TableFile:
        return TableFile(entry, self._split_by_name(entry), True)

    def candidates(self) -> list[TableFile]:
        """Text files near the top whose first rows name images."""
        near = [entry for entry in self._source.entries if entry.key[len(self._root) :].count("/") < 3]
        crowd = Counter(posixpath.dirname(e.key) for e in near if e.key.lower().endswith(_SUFFIXES + _OTHER_TABLES))
        found = []
        for entry in near:
            name = posixpath.basename(entry.key).lower()
            is_crowded = crowd[posixpath.dirname(entry.key)] > _MOST_IN_A_FOLDER and not split_named(name)
            if _NEVER.search(name) or (is_crowded and name.endswith((".txt", *_OTHER_TABLES))):
                continue
            is_so_named = bool(split_named(name) or _SAYS_LABELS.search(name))
            if name.endswith(_SUFFIXES) and (candidate := self._candidate(entry, is_so_named)):
                found.append(candidate)
            elif name.endswith(_OTHER_TABLES) and _SAYS_LABELS.search(name):
                self.unusable.append(f"{printable(entry.key)} is not read. Save its table as CSV UTF-8.")
        return found

    def refusal_of(self, entry: Entry) -> InputError:
        """For one that has `failed`."""
        where = printable(self._source.store.uri_of(entry.key))
        try:
            text = read_text(self._source, entry, MAX_LIST_BYTES)
        except Undecodable as error:
            return InputError(f"{error} If it gives no labels, move it away.")
        cause = (
            f"has no rows. Write each {self._noun}'s path and label"
            if len(_filled_lines(text[:_LONG_HEAD_BYTES])) <= 1
            else f"has rows that name none of the {len(self._images):,} {self._noun}s. Correct their paths"
        )
        return InputError(f"{where} {cause}, or move it away if the folders are the classes.")

    def read(self, files: Sequence[TableFile]) -> Found:
        tables = {file: self._read_whole(file.entry) for file in files}
        listed = {file: self._labelled_rows(file, tables) for file in files}
        by_folder = not any(row.label for rows in listed.values() for row in rows)
        names = ", ".join(printable(file.entry.key) for file in files)
        kind = _KINDS.get(max(tables.values(), key=lambda table: table.width).delimiter, "CSV")
        found = Found([], f"the {kind} file{'s' * (len(files) > 1)} {names}")
        for file, rows in listed.items():
            self._add(found, file, rows, by_folder)
        if by_folder and len({file.label for file in found.files}) < 2:
            raise InputError(f"{tables[files[0]].where} names {self._noun}s, but no classes. Add a column of labels.")
        found.files = self._with_splits_of_folders(list(dict.fromkeys(found.files)))
        _name_classes(found, self._source, files[0].entry.key)
        spellings = defaultdict(list)
        for label in sorted({file.label for file in found.files}):
            spellings["".join(label.casefold().split())].append(f"'{label}'")
        for same in [same for same in spellings.values() if len(same) > 1][:5]:
            found.notes.append(f"{' and '.join(same)} count as different classes. Spell them alike if they are one.")
        return found

    def _candidate(self, entry: Entry, is_so_named: bool) -> TableFile | None:
        name = posixpath.basename(entry.key).lower()
        try:
            head = self._head(entry)
        except OSError:
            head = b""
        try:
            table = self._open_head(entry, head)
        except Undecodable as error:
            candidate = self._undecodable_candidate(entry, is_so_named, ascii_in(head), error)
            if candidate is None and self._is_surely_for_labels(entry, ascii_in(head)):
                self.failed.append(entry)
            return candidate
        except InputError:  # all of it is read before it is refused, since its head may end anywhere
            text = ascii_in(head)
            has_labels = _has_label_heading(text) and self._source.medium.end_of_name(re.sub(r"[,}\]]", " ", text))
            is_meant = _SAYS_LABELS.search(name) or name.startswith("train.") or has_labels
            table = self._read_whole(entry) if is_meant else None
        if table is None:
            if self._is_surely_for_labels(entry, ascii_in(head)):
                self.failed.append(entry)
            if _SAYS_LABELS.search(name) and name not in _CLASS_LISTS:
                self.unusable.append(
                    f"The first rows of {printable(entry.key)} name no {self._noun}. Check its paths and quotes."
                )
            return None
        return self._judged(entry, is_so_named, table)

    def _is_surely_for_labels(self, entry: Entry, text: str) -> bool:
        """Of a file that names no image. It may also be a list of the classes, a guide, or a note on one image."""
        folder, name = posixpath.split(entry.key)
        if self._split_by_name(entry) in ("val", "test"):
            return False  # it gives no classes to train on
        name, lines = name.lower(), _filled_lines(text)
        name_says_so = bool(_SAYS_LABELS.search(name)) or name.startswith("train.")
        naming_files = sum(bool(self._source.medium.end_of_name(re.sub(r"[,;|}]", " ", line))) for line in lines)
        if len(lines) > 1:
            is_meant = (name_says_so or _has_label_heading(text)) and 2 * naming_files >= len(lines)
        else:  # one line of a table is its heading
            is_meant = name_says_so and not (lines and name.endswith(".txt"))
        return is_meant and (folder == self._root.rstrip("/") or folder not in self._image_folders)

    def _head(self, entry: Entry) -> bytes:
        head = bytes(self._source.store.read_range(entry.key, 0, _HEAD_BYTES))
        if entry.size > len(head) and max(head.count(b"\n"), head.count(b"\r")) < 10:
            return bytes(self._source.store.read_range(entry.key, 0, min(entry.size, _LONG_HEAD_BYTES)))
        return head

    def _open_head(self, entry: Entry, head: bytes) -> LabelTable | None:
        is_whole = len(head) >= entry.size
        text = text_of(self._source, entry.key, head, is_whole=is_whole)
        return self._open(entry, text if is_whole else text[: text.rfind("\n")])

    def _undecodable_candidate(
        self, entry: Entry, is_so_named: bool, text: str, error: Undecodable
    ) -> TableFile | None:
        """Its ASCII says whether it may hold labels. If it is then chosen, reading it stops the run."""
        name, has_heading = posixpath.basename(entry.key).lower(), _has_label_heading(text, self._column)
        sure = TableFile(entry, self._split_by_name(entry), True, is_so_named)

        def files_named(cell: str) -> Sequence[Entry]:
            """Without the folders, whose names may have lost letters."""
            return self._names.find(re.split(r"[/\\]", cell)[-1], "")

        try:
            if table := open_table(text, name, files_named, self._source.medium.end_of_name):
                return self._judged(entry, is_so_named, table)
        except InputError:  # bytes of other letters may pass for ASCII, and break a JSON text
            if has_heading:
                return sure
        is_labels_table = _SAYS_LABELS.search(name) and not name.endswith(".txt")
        may_name_files = not all(posixpath.basename(image.key).isascii() for image in self._images)
        if is_labels_table or (may_name_files and (is_so_named or has_heading)):
            return sure
        if may_name_files or (_SAYS_LABELS.search(name) and name not in _CLASS_LISTS):
            self.unusable.append(str(error))
        return None

    def _judged(self, entry: Entry, is_so_named: bool, table: LabelTable) -> TableFile:
        has_labels = table.columns_named(_LABEL_NAMES) or self._column is not None
        is_sure = bool(has_labels) or (is_so_named and (table.width > 1 or not table.header))
        return TableFile(entry, self._split_by_name(entry), is_sure, is_so_named)

    def _labelled_rows(self, file: TableFile, tables: dict[TableFile, LabelTable]) -> list[_LabelRow]:
        """A contest's test file lacks train's column of labels, or fills it with one value."""
        table, train = tables[file], next((table for one, table in tables.items() if one.split == "train"), None)
        if file.split != "test" or train is None:
            return list(_label_rows(table, self._column))
        has_column = not table.header or _label_headings(train, self._column) <= set(map(column_key, table.header))
        if not has_column and not table.columns_named(_LABEL_NAMES):
            return []
        rows = list(_label_rows(table, self._column))
        return [] if len(rows) > 1 and {row.label for row in rows} in ({"0"}, {"-1"}, {"?"}, {"unknown"}) else rows

    def _add(self, found: Found, file: TableFile, rows: list[_LabelRow], by_folder: bool) -> None:
        base, name, unlabelled = posixpath.dirname(file.entry.key), printable(file.entry.key), []
        for row in rows:
            if not (row.label or by_folder) or not row.name:
                unlabelled.append(row.line)
                continue
            matches = self._names.find(row.name, base, row.split or file.split, row.label)
            if len(matches) == 1:
                label = row.label or class_name(posixpath.basename(posixpath.dirname(matches[0].key)))
                split = row.split or (None if self._source.label_file else file.split)
                found.files.append(LabelledFile(matches[0], label, split, row.group))
            else:
                both = " and ".join(printable(entry.key) for entry in matches[:2])
                cause = f"it fits both {both}" if matches else f"there is no such {self._noun}"
                found.missing[row.name] = f"{name} lists it in line {row.line}, but {cause}"
        if unlabelled:
            found.notes.append(
                f"Ignored rows of {name} without a label or a file: {len(unlabelled):,}, such as line {unlabelled[0]}."
            )

    def _with_splits_of_folders(self, files: list[LabelledFile]) -> list[LabelledFile]:
        """Where the table gives none, and its images lie in a train folder and in a val or test folder."""
        if any(file.given_split for file in files):
            return files
        folders = (file.entry.key[len(self._root) :].split("/")[:-1] for file in files)
        splits = [
            next(filter(None, (split_named(name) for name in names if name != file.label)), None)
            for file, names in zip(files, folders, strict=True)
        ]
        if "train" not in splits or not {"val", "test"} & set(splits):
            return files
        return [file._replace(given_split=split) for file, split in zip(files, splits, strict=True)]

    def _read_whole(self, entry: Entry) -> LabelTable:
        where, content = printable(self._source.store.uri_of(entry.key)), read_file(self._source.store, entry)
        if isinstance(content, UnreadableImage):
            raise InputError(f"{where} cannot be read: {content}. Repair it, or split it.")
        if table := self._open(entry, text_of(self._source, entry.key, content)):
            return table
        raise InputError(
            f"The first rows of {where} name none of the {len(self._images):,} {self._noun}s in its folder and below. "
            f"Write each one's path and label, and give a folder that holds both this file and the {self._noun}s."
        )

    def _open(self, entry: Entry, text: str) -> LabelTable | None:
        base, where = posixpath.dirname(entry.key), printable(self._source.store.uri_of(entry.key))
        return open_table(text, where, lambda cell: self._names.find(cell, base), self._source.medium.end_of_name)

    def _split_by_name(self, entry: Entry) -> str | None:
        return split_of_path(entry.key[len(self._root) :])


def class_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.replace("\xa0", " "))


def _filled_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if re.search(r"\w", line)]


def _has_label_heading(text: str, column: str | int | None = None) -> bool:
    """Among the first cells or JSON keys, whatever parts them."""
    cells = re.split(r"[,;:|\t\r\n{]", text[:2000])
    headings = {*_LABEL_NAMES, column_key(str(column or "label")).replace("_", "")}
    return any(column_key(cell).replace("_", "") in headings for cell in cells)


def _label_headings(table: LabelTable, wanted: str | int | None) -> set[str]:
    return {column_key(table.header[at]) for at in _columns(table, wanted)[0]} if table.header else set()


def _label_rows(table: LabelTable, wanted: str | int | None) -> Iterator[_LabelRow]:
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
        yield _LabelRow(row.line, _cell(row, table.path_column), class_name(label), side, _value(row, group) or None)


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
    named = table.columns_named(_LABEL_NAMES)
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
    if table.width <= 2:
        return None
    for at in range(table.width):
        values = {_cell(row, at).lower() for row in table.sample} - {""}
        is_likely = at in table.columns_named(_MAYBE_SPLIT_NAMES) and values & words
        if at not in (label, *table.columns_named(_LABEL_NAMES)) and (is_likely or (values and values <= words)):
            return at
    return None


def _split_in(table: LabelTable, row: Row, column: int | None) -> str | None:
    if column is not None and table.header and column_key(table.header[column]) == "is_valid":
        return _IS_VALID.get(_cell(row, column).lower())
    return split_named(_cell(row, column))


def _value(row: Row, column: int | None) -> str:
    cell = _cell(row, column)
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", cell)  # pandas, once a column has a gap
    if whole:
        return whole[1]
    return "" if cell in _NO_VALUE else cell


def _cell(row: Row, column: int | None) -> str:
    return row.cells[column] if column is not None and column < len(row.cells) else ""


def _name_classes(found: Found, source: Source, label_file: str) -> None:
    """Numbered classes get the names in a classes.txt, if there is no doubt which line a number means."""
    labels = {file.label for file in found.files}
    keys = (posixpath.join(posixpath.dirname(label_file), name) for name in _CLASS_LISTS)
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
