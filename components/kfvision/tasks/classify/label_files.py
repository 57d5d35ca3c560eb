"""Classes from CSV, TSV and JSONL files, and from ImageNet's kind of list."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from kfvision.datasets.label_table import LabelTable, open_table
from kfvision.datasets.label_text import JSON_LINES, LIST, decode
from kfvision.datasets.listed_names import ListedNames
from kfvision.datasets.source import Found, LabelledFile, Source, read_file
from kfvision.datasets.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.images import UnreadableImage, end_of_image_name, has_image_suffix
from kfvision.storage import Entry
from kfvision.tasks.classify.columns import LABEL_NAMES, Listed, read_listed

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".list")

_HEAD_BYTES = 2**18
_MOST_IN_A_FOLDER = 30  # more are notes on single images
_NEVER = re.compile(r"licen[cs]e|readme|credit|attribution|submission|^~\$", re.IGNORECASE)
_SAYS_LABELS = re.compile(r"label|annot|truth", re.IGNORECASE)
_CLASS_LISTS = ("classes.txt", "class_names.txt", "classnames.txt", "labels.txt", "synsets.txt")
_KINDS = {"\t": "TSV", LIST: "list", JSON_LINES: "JSONL"}


class Candidate(NamedTuple):
    entry: Entry
    split: str | None  # by its name or its folder's
    is_sure: bool  # else class folders come first


class LabelFiles:
    def __init__(self, source: Source, images: Sequence[Entry], root: str, column: str | int | None) -> None:
        self._source, self._images, self._root, self._column = source, images, root, column

    @cached_property
    def _names(self) -> ListedNames:
        return ListedNames(self._images, has_image_suffix)

    def named(self, entry: Entry) -> Candidate:
        return Candidate(entry, self._split_by_name(entry), True)

    def candidates(self) -> list[Candidate]:
        """Text files near the top whose first rows name images."""
        near = [
            e
            for e in self._source.entries
            if e.key.lower().endswith(SUFFIXES) and e.key[len(self._root) :].count("/") < 3
        ]
        crowd, found = Counter(posixpath.dirname(entry.key) for entry in near), []
        for entry in near:
            folder, name = posixpath.split(entry.key)
            split = self._split_by_name(entry)
            is_so_named = bool(split_named(name) or _SAYS_LABELS.search(name))
            if _NEVER.search(name) or (
                crowd[folder] > _MOST_IN_A_FOLDER and name.endswith(".txt") and not split_named(name)
            ):
                continue
            with suppress(OSError):
                head = decode(bytes(self._source.store.read_range(entry.key, 0, _HEAD_BYTES)), "", is_whole=False)
                if table := self._open(entry, head[: head.rfind("\n")] if entry.size > _HEAD_BYTES else head):
                    has_labels = table.columns_named(LABEL_NAMES) or self._column is not None
                    found.append(Candidate(entry, split, bool(has_labels) or (is_so_named and not table.header)))
        return found

    def read(self, files: Sequence[Candidate]) -> Found:
        tables = {file: self._read_whole(file.entry) for file in files}
        listed = {file: list(read_listed(table, self._column)) for file, table in tables.items()}
        by_folder = not any(row.label for rows in listed.values() for row in rows)
        names = ", ".join(printable(file.entry.key) for file in files)
        kind = _KINDS.get(tables[files[0]].delimiter, "CSV")
        found = Found([], f"the {kind} file{'s' * (len(files) > 1)} {names}")
        for file, rows in listed.items():
            self._add(found, file, rows, by_folder)
        if by_folder and len({file.label for file in found.files}) < 2:
            raise InputError(f"{tables[files[0]].where} names images, but no classes. Add a column of labels.")
        found.files = self._with_class_names(list(dict.fromkeys(found.files)), files[0].entry, found.notes)
        spellings = defaultdict(list)
        for label in sorted({file.label for file in found.files}):
            spellings[" ".join(label.casefold().split())].append(f"'{label}'")
        for same in [same for same in spellings.values() if len(same) > 1][:5]:
            found.notes.append(f"{' and '.join(same)} count as different classes. Spell them alike if they are one.")
        return found

    def _add(self, found: Found, file: Candidate, rows: list[Listed], by_folder: bool) -> None:
        base, name, unlabelled = posixpath.dirname(file.entry.key), printable(file.entry.key), []
        for row in rows:
            if not (row.label or by_folder) or not row.name:
                unlabelled.append(row.line)
                continue
            matches = self._names.find(row.name, base, row.split or file.split, row.label)
            if len(matches) == 1:
                label = row.label or printable(posixpath.basename(posixpath.dirname(matches[0].key)))
                split = row.split or (None if self._source.label_file else file.split)
                found.files.append(LabelledFile(matches[0], label, split, row.group))
            else:
                both = " and ".join(printable(entry.key) for entry in matches[:2])
                cause = f"it fits both {both}" if matches else "there is no such image"
                found.missing[row.name] = f"{name} lists it in line {row.line}, but {cause}"
        if unlabelled:
            found.notes.append(
                f"Ignored rows of {name} without a label or a file: {len(unlabelled):,}, such as line {unlabelled[0]}."
            )

    def _with_class_names(self, files: list[LabelledFile], beside: Entry, notes: list[str]) -> list[LabelledFile]:
        """Numbers become the lines of classes.txt, if there is no doubt whether they count from 0 or 1."""
        labels = {file.label for file in files}
        keys = (posixpath.join(posixpath.dirname(beside.key), name) for name in _CLASS_LISTS)
        key = next((key for key in keys if key != beside.key and self._source.store.exists(key)), None)
        if key is None or not labels or not all(label.isdecimal() and len(label) < 9 for label in labels):
            return files
        lines = [
            line.strip()
            for line in decode(self._source.store.read(key), self._source.store.uri_of(key)).strip().splitlines()
        ]
        numbers = set(map(int, labels))
        firsts = [first for first in (0, 1) if numbers <= set(range(first, first + len(lines)))]
        if len(firsts) != 1 or len(set(lines) - {""}) != len(lines):
            notes.append(
                f"The classes stay numbers: they do not fit the {len(lines):,} lines of {key} in just one way."
            )
            return files
        notes.append(f"The classes are named by the lines of {key}, counted from {firsts[0]}.")
        return [file._replace(label=lines[int(file.label) - firsts[0]]) for file in files]

    def _read_whole(self, entry: Entry) -> LabelTable:
        where, content = printable(self._source.store.uri_of(entry.key)), read_file(self._source.store, entry)
        if isinstance(content, UnreadableImage):
            raise InputError(f"{where} cannot be read: {content}. Repair it, or split it.")
        if table := self._open(entry, decode(content, where)):
            return table
        raise InputError(
            f"The first rows of {where} name none of the {len(self._images):,} images in its folder and below. "
            "Write each image's path and label, and give a folder that holds both this file and the images."
        )

    def _open(self, entry: Entry, text: str) -> LabelTable | None:
        base, where = posixpath.dirname(entry.key), printable(self._source.store.uri_of(entry.key))
        return open_table(text, where, lambda cell: bool(self._names.find(cell, base)), end_of_image_name)

    def _split_by_name(self, entry: Entry) -> str | None:
        return next(filter(None, map(split_named, reversed(entry.key[len(self._root) :].split("/")))), None)
