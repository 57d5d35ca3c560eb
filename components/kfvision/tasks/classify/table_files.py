"""Finds the tables that lie beside the images, and notes what their names and first rows say of them."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kfvision.data.labels.nearby import excluding
from kfvision.data.labels.paths import ListedNames, Mention, split_of_path, stem_of
from kfvision.data.labels.reading import MAX_LIST_BYTES, read_text, text_of, with_suffix
from kfvision.data.labels.strays import is_second_best
from kfvision.data.labels.table_shape import Table, open_table
from kfvision.data.labels.tables import LIST, column_key
from kfvision.data.labels.tools import TOOLS
from kfvision.data.source.files import Source
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.storage.parallel import read_each
from kfvision.system.text import Undecodable, ascii_in
from kfvision.tasks.classify.class_lists import CLASS_LISTS
from kfvision.tasks.classify.columns import LABEL_HEADING

if TYPE_CHECKING:
    from kfvision.tasks.classify.task import ClassifyData

_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".list")
_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".mat", ".parquet")
_HEAD_BYTES, _LONG_HEAD_BYTES = 2**18, 2**24  # the second is for very long rows
_MOST_SIDE_FILES = 30  # in a folder. If it has more, those that are named after an image are notes on it
_NEVER = re.compile(
    r"licen[cs]e(?![\W_]?plate)|readme|credit(?![\W_]?card)|attribution|submission|predict|(?<![a-z])preds?\b|^~\$"
)
_SAYS_LABELS = re.compile(r"label|annot|truth")
_PLAIN_STEM = re.compile(r"labels?|train|val|valid|test")
_FLAGS = re.compile(r"train[\W_]test[\W_]split")  # its 0 and 1 are no classes
_BOTH_SPLITS = re.compile(r"train[\W_]?(and[\W_])?(val|test)", re.IGNORECASE)
_MODELS_HEADING = re.compile(r"pred(?!ator).*|score|conf(idence)?|prob(?!lem|e$).*|logits?|loss")
_TOOLS_JSON = re.compile(r'"(from_name|annotation_id|annotations|images)"\s*:')


class TableFile(NamedTuple):
    entry: Entry
    table: Table  # of its first rows
    split: str | None  # by its name or its folder's
    is_so_named: bool  # for labels, or for a split
    has_label_heading: bool
    is_a_models: bool = False  # or an earlier state of the labels, which was put aside

    @property
    def says_labels(self) -> bool:
        return not self.is_a_models and (self.has_label_heading or (self.is_so_named and self.table.width > 1))


def table_files(source: Source) -> list[Entry]:
    """The files that may be tables, by their names alone."""
    if source.label_file:
        return [] if any(tool.recognise(source) for tool in TOOLS) else [source.label_file]
    entries = with_suffix(source, *_SUFFIXES, ".json", *_UNREAD_SUFFIXES)
    in_folder = Counter(posixpath.dirname(entry.key) for entry in entries)
    stems = {stem_of(image.key) for image in source.media} if len(entries) > _MOST_SIDE_FILES else set()

    def may_be_one(key: str) -> bool:
        folder, name = posixpath.split(key.lower())
        is_note = in_folder[posixpath.dirname(key)] > _MOST_SIDE_FILES and stem_of(name) in stems
        is_named = _SAYS_LABELS.search(name) or _PLAIN_STEM.fullmatch(stem_of(name)) or name == "metadata.json"
        is_wanted = name.endswith(_SUFFIXES) or is_named
        return bool(is_wanted and not is_note and not _NEVER.search(name) and folder.count("/") < 5)

    return [entry for entry in entries if may_be_one(entry.key)]


class Tables:
    def __init__(self, source: Source, keys: ClassifyData) -> None:
        self._source, self._keys = source, keys
        shared = posixpath.commonprefix([source.entries[0].key, source.entries[-1].key])
        self._wrapper = shared.rfind("/") + 1  # an archive mostly holds the one folder that was packed
        self.unusable: list[str] = []  # the files whose names promise labels, with what is wrong
        self.broken: list[InputError] = []  # for those that are surely label files, and label nothing

    @cached_property
    def names(self) -> ListedNames:
        return ListedNames(self._source.media, self._source.medium.has_suffix, self._source.root)

    def among(self, entries: Sequence[Entry]) -> list[TableFile]:
        """Those whose first rows name images."""
        if self._source.label_file:
            return [TableFile(entries[0], self.read_whole(entries[0]), self._split_of(entries[0]), True, True)]
        results = [entry for entry in entries if "result" in posixpath.basename(entry.key).lower()]
        self.unusable += [
            f"{printable(entry.key)} is named like a model's output, and is not read. To use it, give it as the data."
            for entry in results
        ]
        entries = [entry for entry in entries if entry not in results]
        heads = read_each(self._source.store, self._head, entries)
        tables = list(filter(None, map(self._table_file, entries, heads)))
        if self._keys.label_column is None or any(one.says_labels for one in tables):
            return tables
        if str(self._keys.label_column).isdecimal():
            return [one._replace(has_label_heading=one.table.width > 1) for one in tables]
        return [one._replace(is_a_models=False) if one.has_label_heading else one for one in tables]

    def read_whole(self, entry: Entry) -> Table:
        if table := self._open(entry, read_text(self._source, entry, 2 * MAX_LIST_BYTES)):
            return table
        raise InputError(
            f"The first rows of {self._where(entry)} name none of the {len(self._source.media):,} "
            f"{self._source.medium.plural} in {printable(self._source.store.uri)}. Correct their paths, or say where "
            "those files lie: -o data.root=FOLDER"
        )

    def _table_file(self, entry: Entry, head: bytes) -> TableFile | None:
        name, is_whole = posixpath.basename(entry.key).lower(), len(head) >= entry.size
        is_so_named = bool(_SAYS_LABELS.search(name) or split_of_path(name) or name.startswith("trainval"))
        text, table, error = ascii_in(head), None, None
        if name.endswith(".json") and _TOOLS_JSON.search(text):
            return None
        try:
            text = text_of(self._source, entry.key, head, is_whole=is_whole)
        except Undecodable as undecodable:  # its ASCII tells what it is. If it is then chosen, reading it stops the run
            error = undecodable
        has_heading = any(map(_is_label_heading, re.split(r"[,;:|\t\r\n{]", text[:2000])))
        try:
            table = self._open(entry, text if is_whole else text[: text.rfind("\n")])
        except InputError:  # all of it is read before it is refused, since its head may end anywhere
            if (is_so_named and not name.endswith(".json")) or (has_heading and self._count_names(text)):
                table = self.read_whole(entry)
        if table:
            return self._described(entry, table, is_so_named and not _FLAGS.match(name))
        if error and (self._has_other_letters or split_of_path(name) or (has_heading and "file" in text[:200])):
            self.unusable.append(str(error))  # the letters that were lost may be those of its files' names
            if (is_so_named or has_heading) and name not in CLASS_LISTS:
                raise InputError(f"{error} {_or_exclude(entry)}")
        self._note_unusable(entry, text, has_heading, error)
        return None

    def _described(self, entry: Entry, table: Table, is_so_named: bool) -> TableFile | None:
        """None for a person's notes, in which other words follow each name."""
        stem, wanted, values = stem_of(entry.key), self._keys.label_column, table.values()
        is_plain = bool(_PLAIN_STEM.fullmatch(stem))
        is_prose = 0 < len(values) == len({value for value in values if " " in value})
        if table.delimiter == LIST and is_prose and not is_plain:
            return None
        has_wanted = wanted is not None and column_key(str(wanted)) in map(column_key, table.header)
        has_heading = has_wanted or any(map(LABEL_HEADING.fullmatch, table.headings()))
        has_scores = any(map(_MODELS_HEADING.fullmatch, table.headings()))
        is_put_aside = is_second_best(posixpath.dirname(entry.key[self._wrapper :]))
        is_a_models = is_put_aside or (has_scores and not is_plain and not _SAYS_LABELS.search(stem))
        return TableFile(entry, table, self._split_of(entry), is_so_named, has_heading, is_a_models)

    def _note_unusable(self, entry: Entry, text: str, has_heading: bool, error: Undecodable | None) -> None:
        """Of a file that names no image. It may also be a list of the classes, a guide, or a note on one image."""
        name, shown, medium = posixpath.basename(entry.key).lower(), printable(entry.key), self._source.medium
        if name.endswith((*_UNREAD_SUFFIXES, ".json")):
            self.unusable.append(f"{shown} is not read. Save its table as CSV UTF-8.")
            return
        if _SAYS_LABELS.search(name) and name not in CLASS_LISTS:
            self.unusable.append(f"The first rows of {shown} name no {medium.noun}. Check its paths and quotes.")
        lines = sum(bool(re.search(r"\w", line)) for line in text.splitlines())
        is_promised = bool(_SAYS_LABELS.search(name)) or name.startswith("train.")
        if lines > 1:
            is_broken = (is_promised or has_heading) and 2 * self._count_names(text) >= lines
            cause = f"has rows that name none of the {len(self._source.media):,} {medium.plural}. Correct their paths"
        else:  # one line of a table is its heading
            is_broken = is_promised and not (lines and name.endswith(".txt"))
            cause = f"has no rows. Write each {medium.noun}'s path and label"
        if is_broken and self._split_of(entry) in (None, "train") and not self._lies_among_images(entry):
            self.broken.append(InputError(f"{error or f'{self._where(entry)} {cause}.'} {_or_exclude(entry)}"))

    def _count_names(self, text: str) -> int:
        return sum(bool(self._source.medium.end_of_name(line)) for line in re.sub(r"[,;|}\]]", " ", text).splitlines())

    @cached_property
    def _has_other_letters(self) -> bool:
        return not all(posixpath.basename(image.key).isascii() for image in self._source.media)

    @cached_property
    def _image_folders(self) -> set[str]:
        return {posixpath.dirname(image.key) for image in self._source.media}

    def _lies_among_images(self, entry: Entry) -> bool:
        return "/" in entry.key[self._wrapper :] and posixpath.dirname(entry.key) in self._image_folders

    def _head(self, entry: Entry) -> bytes:
        try:
            head = b"" if entry.key.lower().endswith(_UNREAD_SUFFIXES) else self._first(entry, _HEAD_BYTES)
            is_enough = entry.size <= _HEAD_BYTES or not head or max(head.count(b"\n"), head.count(b"\r")) >= 10
            return head if is_enough and not entry.key.endswith(".json") else self._first(entry, _LONG_HEAD_BYTES)
        except OSError:
            return b""

    def _first(self, entry: Entry, length: int) -> bytes:
        return bytes(self._source.store.read_range(entry.key, 0, min(length, entry.size)))

    def _open(self, entry: Entry, text: str) -> Table | None:
        def files_named(cells: list[str]) -> list[Sequence[Entry]]:
            return self.names.find_each(list(map(Mention, cells)), posixpath.dirname(entry.key))

        keys = self._keys
        return open_table(text, self._where(entry), files_named, self._source.medium, keys.delimiter, keys.path_column)

    def _split_of(self, entry: Entry) -> str | None:
        path = entry.key[self._wrapper :]
        return None if _BOTH_SPLITS.search(posixpath.basename(path)) else split_of_path(path)

    def _where(self, entry: Entry) -> str:
        return printable(self._source.store.uri_of(entry.key))


def _is_label_heading(cell: str) -> bool:
    return LABEL_HEADING.fullmatch(column_key(cell).replace("_", "")) is not None


def _or_exclude(entry: Entry) -> str:
    return f"If it gives no labels, give {excluding([entry.key])}"
