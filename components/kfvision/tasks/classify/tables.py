"""Reads classes from tables: one, or several that are parts of a whole, with lists of the splits and class folders."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from kfvision.data.labels.folds import check_are_no_folds
from kfvision.data.labels.joining import join
from kfvision.data.labels.paths import Mention
from kfvision.data.labels.table_shape import Table
from kfvision.data.labels.tables import JSON_LINES, LIST
from kfvision.data.labels.validation import class_name
from kfvision.data.source.beside import left_out
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.storage import Entry
from kfvision.tasks.classify.class_lists import class_list_of, with_class_names
from kfvision.tasks.classify.columns import Columns, LabelRow, find_columns, label_rows
from kfvision.tasks.classify.table_choice import Choice, all_but, choose_tables, claim_of, stands_beside
from kfvision.tasks.classify.table_files import TableFile, Tables

if TYPE_CHECKING:
    from kfvision.tasks.classify.task import ClassifyData

_KINDS = {"\t": "TSV", LIST: "list", JSON_LINES: "JSON"}
_PLACEHOLDERS = ({"0"}, {"-1"}, {"?"}, {"unknown"})
_NOTED_FILES = 5

_Parts = dict[str, list[LabelledFile]]  # by the key of their table. A row with no class has an empty label


class Cells(NamedTuple):
    """How one table gives its labels. A task with other labels than one class has its own."""

    columns: Callable[[Table, ClassifyData, bool, Set[str]], Columns]
    rows: Callable[[Table, Columns], Iterable[LabelRow]]


def read_tables(
    source: Source, entries: Sequence[Entry], keys: ClassifyData, notes: list[str], cells: Cells | None = None
) -> Found | None:
    """None if the tables give neither labels nor splits. `notes` gets those that were not used, even then."""
    finder = Tables(source, keys)
    tables = finder.among(entries)
    if finder.broken and not any(one.says_labels and one.split in (None, "train") for one in tables):
        raise finder.broken[0]  # its images may lie in folders that are no classes
    choice = choose_tables(source, tables, keys)
    used = [*choice.labelling, *choice.lists]
    found = _read(source, finder, used, choice, keys, cells or Cells(find_columns, label_rows)) if used else None
    unused = all_but(used if found else [], tables)
    notes += [
        f"{printable(one.entry.key)} names files too, and is not used. To use it, give it as the data."
        for one in unused[:_NOTED_FILES]
    ]
    notes += finder.unusable[:_NOTED_FILES]
    return found


def _read(
    source: Source, finder: Tables, chosen: list[TableFile], choice: Choice, keys: ClassifyData, cells: Cells
) -> Found | None:
    """A table that turns out to be about something else is taken off `chosen`."""
    (labelling, _, in_folders), where = choice, printable(source.store.uri)
    found, parts, layouts = Found([], ""), _Parts(), {}
    classes = {file.label for file in in_folders.files} if in_folders else set()
    for at, one in enumerate(chosen):  # those that give labels come first
        table = finder.read_whole(one.entry)
        # A contest's test file lacks train's column of labels, or fills it with one value.
        is_for_contest = one.split == "test" and len(labelling) > 1
        is_unlabelled = (
            is_for_contest and table.header and not one.has_label_heading and not _has_columns_of(table, chosen)
        )
        columns = cells.columns(table, keys, at < len(labelling) and not is_unlabelled, classes)
        files = _files_of(one, list(cells.rows(table, columns)), finder, source, found)
        if is_for_contest and len(files) > 1 and {file.label for file in files} in _PLACEHOLDERS:
            files = []
        parts[one.entry.key] = files
        layouts[one.entry.key] = table, columns
    _name_numbers(parts, source, found.notes)
    for one in _about_something_else(parts, labelling):
        chosen.remove(one)
        del parts[one.entry.key]
    found.layout = _describe(chosen, *layouts[chosen[0].entry.key])
    _fill_in_labels(parts, in_folders, chosen[0].table.where)
    _check_are_one_fold(parts, where)
    _leave_out_unlisted(parts, chosen, found)
    found.files = join(((key, file) for key in parts for file in parts[key]), where, _difference)
    return found if not in_folders or stands_beside(found, in_folders, chosen, where) else None


def _about_something_else(parts: _Parts, labelling: list[TableFile]) -> list[TableFile]:
    """As a log or a list of checksums is: it has no heading, and has neither a new file nor a known class."""
    best = max(map(claim_of, labelling), default=())
    known = {file.entry: file.label for one in labelling if claim_of(one) == best for file in parts[one.entry.key]}
    classes = set(known.values())

    def is_foreign(file: LabelledFile) -> bool:
        return bool(file.label and known.get(file.entry)) and file.label not in classes and not file.label.isdecimal()

    doubtful = [one for one in labelling if claim_of(one) < best and not one.table.header and parts[one.entry.key]]
    return [one for one in doubtful if all(map(is_foreign, parts[one.entry.key]))]


def _has_columns_of(table: Table, chosen: list[TableFile]) -> bool:
    train = next((one.table for one in chosen if one.split == "train"), table)
    return set(train.headings()) <= set(table.headings())


def _files_of(
    one: TableFile, every: list[LabelRow], finder: Tables, source: Source, found: Found
) -> list[LabelledFile]:
    shown, files = printable(one.entry.key), []
    has_labels = any(row.label for row in every)
    rows = [row for row in every if row.name and (row.label or not has_labels)]
    if len(rows) < len(every):
        line = min({row.line for row in every} - {row.line for row in rows}, default=0)
        found.notes.append(
            f"Left out rows of {shown} without a label or a file: {len(every) - len(rows):,}, such as line {line}."
        )
    mentions = [Mention(row.name, row.split or one.split, row.label) for row in rows]
    for row, matches in zip(rows, finder.names.find_each(mentions, posixpath.dirname(one.entry.key)), strict=True):
        if len(matches) == 1:
            split = row.split or (None if source.label_file else one.split)
            files.append(LabelledFile(matches[0], row.label, split, row.group))
        elif has_labels or one.split != "test":
            both = " and ".join(printable(entry.key) for entry in matches[:2])
            cause = f"it fits both {both}" if matches else f"there is no such {source.medium.noun}"
            found.missing[row.name] = f"{shown} lists it in line {row.line}, but {cause}"
    return files


def _describe(chosen: list[TableFile], table: Table, columns: Columns) -> str:
    names = ", ".join(printable(one.entry.key) for one in chosen[:_NOTED_FILES])
    more = f" and {len(chosen) - _NOTED_FILES:,} more" if len(chosen) > _NOTED_FILES else ""
    label = columns.labels[0] if len(columns.labels) == 1 else None
    roles = {"file": table.path_column, "class": label, "split": columns.split, "group": columns.group}
    used = ", ".join(f"{role}: {table.name_of(at)}" for role, at in roles.items() if at is not None)
    said = f" (columns of {used})" if table.header else ""
    return f"the {_KINDS.get(table.delimiter, 'CSV')} file{'s' * (len(chosen) > 1)} {names}{more}{said}"


def _name_numbers(parts: _Parts, source: Source, notes: list[str]) -> None:
    """Each table's classes by the list beside it. Lists that go with the same one are named together."""
    others = {entry.key for entry in source.entries if entry.key.endswith(".txt")} - parts.keys()
    by_list = defaultdict(list)
    for key in parts:
        by_list[class_list_of(key, others)].append(key)
    for list_key, keys in by_list.items():
        if list_key:
            named = iter(with_class_names([file for key in keys for file in parts[key]], source, list_key, notes))
            parts.update({key: [next(named) for _ in parts[key]] for key in keys})


def _fill_in_labels(parts: _Parts, in_folders: Found | None, where: str) -> None:
    """For lists of names: from another table, else from their folders, else from the names of the lists themselves."""
    every = [(key, file) for key in parts for file in parts[key]]
    labels = {file.entry: file.label for _, file in reversed(every) if file.label}
    if not labels or (in_folders and {file.given_split for _, file in every if file.label} <= {"val", "test"}):
        parents = {file.entry: class_name(posixpath.basename(posixpath.dirname(file.entry.key))) for _, file in every}
        by_folder = {file.entry: file.label for file in in_folders.files} if in_folders else {}
        by_list = {file.entry: class_name(posixpath.splitext(posixpath.basename(key))[0]) for key, file in every}
        ways = [way for way in (parents, by_folder, by_list) if _are_classes(set(way.values()))]
        if every and not ways:
            raise InputError(
                f"{where} names files, but no classes. Add a column of labels, or name it: -o data.label_column=NAME"
            )
        labels = (ways[0] if ways else {}) | labels
    for key, files in parts.items():
        parts[key] = [file._replace(label=file.label or labels[file.entry]) for file in files if file.entry in labels]
    _translate(parts)


def _are_classes(names: set[str]) -> bool:
    return len(names) > 1 and not all(map(split_named, names))


def _translate(parts: _Parts) -> None:
    """One table may give as numbers what another gives as names. The earlier one's words count."""
    known: dict[Entry, str] = {}
    for key, files in parts.items():
        pairs = {(file.label, known[file.entry]) for file in files if file.entry in known}
        words, is_one_to_one = (
            dict(pairs),
            len({old for old, _ in pairs}) == len({new for _, new in pairs}) == len(pairs),
        )
        if is_one_to_one and all(old.isdecimal() != new.isdecimal() for old, new in pairs):
            parts[key] = [file._replace(label=words.get(file.label, file.label)) for file in files]
        known.update({file.entry: file.label for file in parts[key] if file.entry not in known})


def _check_are_one_fold(parts: _Parts, where: str) -> None:
    sides = defaultdict(set)
    for key, files in parts.items():
        for file in files:
            if file.given_split:
                sides[key, file.given_split].add(file.entry)
    check_are_no_folds(sides, where)


def _leave_out_unlisted(parts: _Parts, chosen: list[TableFile], found: Found) -> None:
    """Beside the list of the training files, a table of all files adds none. A table of further files does."""
    if not any(one.split == "train" for one in chosen):
        return
    listed = {file.entry for one in chosen if one.split for file in parts[one.entry.key]}
    unlisted = set()
    for key in (one.entry.key for one in chosen if not one.split):
        if any(file.entry in listed for file in parts[key]):
            unlisted |= {file.entry.key for file in parts[key] if file.entry not in listed and not file.given_split}
            parts[key] = [file for file in parts[key] if file.entry in listed or file.given_split]
    if unlisted:
        found.notes.append(left_out("files that the lists of the splits lack", unlisted))
        found.noted |= unlisted


def _difference(first: str, other: str) -> tuple[str, str] | None:
    return None if first == other else (f"'{first}'", f"'{other}'")
