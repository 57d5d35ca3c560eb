"""Classes from CSV, TSV and JSONL files, and from ImageNet's kind of list."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from kfvision.data.labels.paths import ListedNames, split_of_path
from kfvision.data.labels.reading import MAX_LIST_BYTES, read_text, text_of
from kfvision.data.labels.tables import JSON_LINES, LIST, LabelTable, column_key, open_table
from kfvision.data.source.files import Found, LabelledFile, Source, read_file
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.media.images import UnreadableImage
from kfvision.storage import Entry
from kfvision.system.text import Undecodable, ascii_in
from kfvision.tasks.classify.columns import (
    CLASS_LISTS,
    LABEL_NAMES,
    Listed,
    class_name,
    label_headings,
    name_classes,
    read_listed,
)

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".list")

_HEAD_BYTES = 2**18
_LONG_HEAD_BYTES = 2**24  # where the first rows are very long
_MOST_IN_A_FOLDER = 30  # more are notes on single images
_NEVER = re.compile(r"licen[cs]e|readme|credit|attribution|submission|predict|result|^~\$", re.IGNORECASE)
_SAYS_LABELS = re.compile(r"label|annot|truth", re.IGNORECASE)
_OTHER_TABLES = (".xlsx", ".xls", ".ods", ".json", ".mat", ".parquet")
_KINDS = {"\t": "TSV", LIST: "list", JSON_LINES: "JSONL"}


class Candidate(NamedTuple):
    entry: Entry
    split: str | None  # by its name or its folder's
    is_sure: bool  # else class folders come first
    is_so_named: bool = False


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

    def named(self, entry: Entry) -> Candidate:
        return Candidate(entry, self._split_by_name(entry), True)

    def candidates(self) -> list[Candidate]:
        """Text files near the top whose first rows name images."""
        near = [entry for entry in self._source.entries if entry.key[len(self._root) :].count("/") < 3]
        crowd = Counter(posixpath.dirname(e.key) for e in near if e.key.lower().endswith(SUFFIXES + _OTHER_TABLES))
        found = []
        for entry in near:
            name = posixpath.basename(entry.key).lower()
            is_crowded = crowd[posixpath.dirname(entry.key)] > _MOST_IN_A_FOLDER and not split_named(name)
            if _NEVER.search(name) or (is_crowded and name.endswith((".txt", *_OTHER_TABLES))):
                continue
            is_so_named = bool(split_named(name) or _SAYS_LABELS.search(name))
            if name.endswith(SUFFIXES) and (candidate := self._candidate(entry, is_so_named)):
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

    def read(self, files: Sequence[Candidate]) -> Found:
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
        name_classes(found, self._source, files[0].entry.key)
        spellings = defaultdict(list)
        for label in sorted({file.label for file in found.files}):
            spellings["".join(label.casefold().split())].append(f"'{label}'")
        for same in [same for same in spellings.values() if len(same) > 1][:5]:
            found.notes.append(f"{' and '.join(same)} count as different classes. Spell them alike if they are one.")
        return found

    def _candidate(self, entry: Entry, is_so_named: bool) -> Candidate | None:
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
            if _SAYS_LABELS.search(name) and name not in CLASS_LISTS:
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
    ) -> Candidate | None:
        """Its ASCII says whether it may hold labels. If it is then chosen, reading it stops the run."""
        name, has_heading = posixpath.basename(entry.key).lower(), _has_label_heading(text, self._column)
        sure = Candidate(entry, self._split_by_name(entry), True, is_so_named)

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
        if may_name_files or (_SAYS_LABELS.search(name) and name not in CLASS_LISTS):
            self.unusable.append(str(error))
        return None

    def _judged(self, entry: Entry, is_so_named: bool, table: LabelTable) -> Candidate:
        has_labels = table.columns_named(LABEL_NAMES) or self._column is not None
        is_sure = bool(has_labels) or (is_so_named and (table.width > 1 or not table.header))
        return Candidate(entry, self._split_by_name(entry), is_sure, is_so_named)

    def _labelled_rows(self, file: Candidate, tables: dict[Candidate, LabelTable]) -> list[Listed]:
        """A contest's test file lacks train's column of labels, or fills it with one value."""
        table, train = tables[file], next((table for one, table in tables.items() if one.split == "train"), None)
        if file.split != "test" or train is None:
            return list(read_listed(table, self._column))
        has_column = not table.header or label_headings(train, self._column) <= set(map(column_key, table.header))
        if not has_column and not table.columns_named(LABEL_NAMES):
            return []
        rows = list(read_listed(table, self._column))
        return [] if len(rows) > 1 and {row.label for row in rows} in ({"0"}, {"-1"}, {"?"}, {"unknown"}) else rows

    def _add(self, found: Found, file: Candidate, rows: list[Listed], by_folder: bool) -> None:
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


def _filled_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if re.search(r"\w", line)]


def _has_label_heading(text: str, column: str | int | None = None) -> bool:
    """Among the first cells or JSON keys, whatever parts them."""
    cells = re.split(r"[,;:|\t\r\n{]", text[:2000])
    headings = {*LABEL_NAMES, column_key(str(column or "label")).replace("_", "")}
    return any(column_key(cell).replace("_", "") in headings for cell in cells)
