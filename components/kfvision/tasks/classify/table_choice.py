"""Which tables give the labels, which only give splits or groups, and whether class folders come first."""

from __future__ import annotations

import posixpath
import re
from typing import TYPE_CHECKING, NamedTuple

from kfvision.data.labels.nearby import excluding
from kfvision.data.source.beside import is_plain_name
from kfvision.data.source.files import Found, Source
from kfvision.errors import InputError, option, printable
from kfvision.storage import Entry
from kfvision.tasks.classify.columns import LABEL_HEADING, find_columns
from kfvision.tasks.classify.folders import folders_if_classes, read_folders
from kfvision.tasks.classify.table_files import TableFile
from kfvision.tasks.classify.tools import classes_in_exports

if TYPE_CHECKING:
    from kfvision.tasks.classify.task import ClassifyData

_NUMBERED_PART = re.compile(r"(.*[\W_])?(part|batch|k?fold|chunk|shard|images?|imgs?)[\W_]*\d+", re.IGNORECASE)


class Choice(NamedTuple):
    labelling: list[TableFile]
    lists: list[TableFile]  # of splits or groups. Their other columns do not count
    in_folders: Found | None  # the class folders, if the data has any


def choose_tables(source: Source, tables: list[TableFile], keys: ClassifyData) -> Choice:
    """A table that does not say that it holds labels comes after a labelling tool's export, and after class folders."""
    in_folders = None
    if tables and source.format == "auto" and not source.label_file:
        if not any(one.says_labels for one in tables) and (exported := classes_in_exports(source)):
            tables = [one for one in tables if not one.is_a_models and not exported.isdisjoint(one.table.values())]
        in_folders = folders_if_classes(source)
        if not in_folders and tables and not any(one.says_labels or _follows_folders(one) for one in tables):
            _check_folders_are_no_question(source, tables[0])
    if in_folders:
        folder_of = {file.entry: file.label for file in in_folders.files}
        class_count = len(set(folder_of.values()))
        labelling = [one for one in tables if _comes_before_folders(one, folder_of, class_count)]
        if not labelling:
            _check_tables_are_no_rivals(source, tables, in_folders, keys)
    else:
        labelling = [one for one in tables if not one.is_a_models] or tables
    labelling = _parts_of_one_whole(labelling, source) if labelling else []
    lists = [one for one in all_but(labelling, tables) if (in_folders or labelling) and _is_list(one, keys)]
    return Choice(labelling, lists, in_folders)


def all_but(some: list[TableFile], tables: list[TableFile]) -> list[TableFile]:
    """There may be a table in each of thousands of folders."""
    entries = {one.entry for one in some}
    return [one for one in tables if one.entry not in entries]


def claim_of(one: TableFile) -> tuple[bool, ...]:
    """The larger, the likelier it is the table of the labels."""
    return one.says_labels, one.has_label_heading, one.is_so_named, one.table.has_categories()


def stands_beside(found: Found, in_folders: Found, chosen: list[TableFile], where: str) -> bool:
    """Whether the tables count beside these class folders. If they hold val or test alone, the folders are the rest."""
    listed, splits = {file.entry: file.label for file in found.files}, {file.given_split for file in found.files}
    if splits <= {"val", "test"}:
        found.files += [one for one in in_folders.files if one.entry not in listed and one.given_split not in splits]
        found.layout += ", with class folders for the rest"
        return True
    classes, folders = set(listed.values()), {one.label for one in in_folders.files if one.entry in listed}
    is_a_few = 2 * len(listed) < len(in_folders.files) and not any(one.is_so_named or one.split for one in chosen)
    if is_a_few and not all(map(is_plain_name, folders)):
        if len(classes) < 2 or classes & {one.label for one in in_folders.files}:
            return False
        cause = f"{found.layout} labels only {len(listed):,} of the {len(in_folders.files):,} files in the folders"
        raise _table_or_folders(where, cause)
    names = {(listed[one.entry], one.label) for one in in_folders.files if one.entry in listed}
    if all(one.entry.key.endswith(".json") for one in chosen) and len(names) == len(classes) == len(folders) > 1:
        renamed = {number: name for number, name in names if number.isdecimal()}  # programs write JSON, with numbers
        found.files = [file._replace(label=renamed.get(file.label, file.label)) for file in found.files]
    if other := [
        one for one in in_folders.files if one.label in classes and listed.get(one.entry, one.label) != one.label
    ]:
        example = printable(other[0].entry.key)
        found.notes.append(f"The table overrules the class folder of {len(other):,} files, such as {example}.")
    return True


def _follows_folders(one: TableFile) -> bool:
    """Whether it has only names, or says of its files what their folders say."""
    folders = {name for files in one.table.files.values() for file in files for name in file.key.split("/")[:-1]}
    return one.table.width == 1 or not folders.isdisjoint(one.table.values())


def _check_folders_are_no_question(source: Source, table: TableFile) -> None:
    """Folders that can be read in two ways do not make labels of a table of photographers."""
    try:
        read_folders(source, source.media)
    except InputError as question:
        shown = printable(table.entry.key)
        raise InputError(f"{question}\nIf {shown} gives the classes, give {option('data.format', 'table')}") from None


def _check_tables_are_no_rivals(source: Source, tables: list[TableFile], in_folders: Found, keys: ClassifyData) -> None:
    """For tables that do not come before the class folders."""
    classes = {file.label for file in in_folders.files}
    home = posixpath.commonpath({posixpath.dirname(file.entry.key) for file in in_folders.files})
    where, are_parts = printable(source.store.uri), all(map(_NUMBERED_PART.fullmatch, classes))
    for one in tables:
        shown = printable(one.entry.key)
        if are_parts and one.table.has_categories() and not one.is_a_models:
            raise _table_or_folders(
                where, f"the folders look like parts of one download, and {shown} names their files"
            )
        lies_outside = bool(home) and not one.entry.key.startswith(f"{home}/")
        if lies_outside and not one.is_a_models and not _follows_folders(one) and _could_give_classes(one, keys):
            raise _table_or_folders(where, f"{shown} sorts the files otherwise than the folders in {printable(home)}")
        columns = [at for at, name in enumerate(one.table.headings()) if LABEL_HEADING.fullmatch(name)]
        labels = {row.cell(at) for row in one.table.sample for at in columns}
        # A model that was trained on the folders would give their names, or numbers.
        if one.is_a_models and labels.isdisjoint(classes) and any(label[:1].isalpha() for label in labels):
            raise _table_or_folders(where, f"{shown} has other classes than the folders")


def _could_give_classes(one: TableFile, keys: ClassifyData) -> bool:
    try:
        return one.table.has_categories() and bool(find_columns(one.table, keys).labels)
    except InputError:
        return False


def _table_or_folders(where: str, cause: str) -> InputError:
    return InputError(
        f"In {where}, {cause}. Say which gives the classes:"
        f"\n  the table: {option('data.format', 'table')}\n  the folders: {option('data.format', 'folders')}"
    )


def _comes_before_folders(one: TableFile, folder_of: dict[Entry, str], class_count: int) -> bool:
    table, named = one.table, {entry for entries in one.table.files.values() for entry in entries}
    if not one.says_labels:  # images/ beside to_label/ are no two classes
        folders = {folder_of[entry] for entry in named if entry in folder_of}
        has_repeats = len(set(table.values())) < len(table.values())
        return bool(folders) and all(map(is_plain_name, folders)) and has_repeats and not one.is_a_models
    # The numbers in a list of the classes seem to name 0.jpg and 1.jpg.
    is_short = len(table.sample) == class_count < len(folder_of)
    return not (is_short and all(row.cell(table.path_column).isdecimal() for row in table.sample))


def _parts_of_one_whole(tables: list[TableFile], source: Source) -> list[TableFile]:
    """The likeliest table of labels, and those that go with it: by their columns, or as those of another split."""
    main = max(tables, key=lambda one: (one.says_labels, one.split in (None, "train"), claim_of(one)))

    def is_alike(one: TableFile) -> bool:
        has_columns = sorted(one.table.headings()) == sorted(main.table.headings())
        is_named = one.is_so_named or not main.is_so_named
        is_same_kind = has_columns and one.table.width == main.table.width and (is_named or bool(one.table.header))
        return is_same_kind or (is_named and one.has_label_heading)

    parts = list(filter(is_alike, tables))
    covered = {None, *(one.split for one in parts)}
    parts += [one for one in tables if one.split not in covered]
    rivals = [one for one in all_but(parts, tables) if claim_of(one) == claim_of(main)]
    if rivals and not main.says_labels and main.table.width > 1:
        first, others = [one.entry.key for one in parts], [one.entry.key for one in rivals]
        raise InputError(
            printable(
                f"In {source.store.uri}, tables with different columns could give the classes. Say which:"
                f"\n  {first[0]}: {excluding(others)}\n  {others[0]}: {excluding([*first, *others[1:]])}"
            )
        )
    return sorted(parts, key=lambda one: not one.split)


def _is_list(one: TableFile, keys: ClassifyData) -> bool:
    if one.has_label_heading or one.is_a_models:
        return False
    try:
        columns = find_columns(one.table, keys, has_labels=False)
    except InputError:  # the recipe's keys are for another table
        return False
    is_of_a_split = one.is_so_named and one.table.width == 1 and (one.split or "train" in one.entry.key.lower())
    return bool(is_of_a_split) or columns.split is not None or columns.group is not None
