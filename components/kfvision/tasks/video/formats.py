"""Video's label formats: classification's, and those of Kinetics and UCF101, which a table's reader would get wrong.

To add a format, write a function that gives a `Found`, or None for data of another kind, and try it in `find_videos`.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kfvision.data.labels.paths import ListedNames, split_of_folder, split_of_path
from kfvision.data.labels.reading import MAX_LIST_BYTES, Malformed, ascii_head, number, read_text, with_suffix
from kfvision.data.labels.tables import LIST, Row, column_key, read_rows
from kfvision.data.source.files import Found, LabelledFile, Source, media_files, note_unlabelled
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.media import VIDEOS
from kfvision.media.videos import is_frame
from kfvision.storage import Entry
from kfvision.tasks.classify.formats import find_class_folders, find_files
from kfvision.tasks.classify.label_files import class_name

_UCF_LIST = re.compile(r"(train|val|test)list(\d+)\.txt", re.IGNORECASE)
_UCF_GROUP = re.compile(r"(v_.*_g\d+)_c\d+")


def find_videos(source: Source, label_column: str | int | None, fold: int) -> Found:
    videos = media_files(source)
    listed = _read_kinetics(source, videos, label_column) or _read_ucf101(source, videos, fold)
    if listed and {file.given_split for file in listed.files} <= {"val", "test"}:
        listed.files += _trained_in_class_folders(source, sorted(set(videos) - {file.entry for file in listed.files}))
    found = note_unlabelled(listed, videos) if listed else find_files(source, label_column)
    found.files = list(map(_with_ucf_group, found.files))
    if frames := [entry.key for entry in source.entries if is_frame(entry.key)]:
        found.notes.append(
            f"Ignored images: {len(frames):,}, such as {printable(frames[0])}. "
            "Folders of frames are read only where the data has no video file."
        )
    return found


def _read_kinetics(source: Source, videos: Sequence[Entry], column: str | int | None) -> Found | None:
    """A clip is named by its YouTube id, with or without its seconds. Ids differ by case."""
    entries = [source.label_file] if source.label_file else with_suffix(source, ".csv", ".tsv")
    tables = {entry: rows for entry in entries if (rows := _kinetics_rows(source, entry))}
    if not tables:
        return None
    found = Found([], "Kinetics' CSV: " + ", ".join(printable(entry.key) for entry in tables))
    by_name = defaultdict(list)
    for video in videos:
        name = posixpath.basename(video.key)
        by_name[posixpath.splitext(name)[0] if VIDEOS.has_suffix(name) else name].append(video)
    for entry, rows in tables.items():
        _add_clips(found, entry, rows, by_name, column)
    found.files = list(dict.fromkeys(found.files))
    if source.label_file and len({file.given_split for file in found.files}) == 1:
        found.files = [file._replace(given_split=None) for file in found.files]
    return found


def _add_clips(
    found: Found, table: Entry, rows: list[Row], by_name: Mapping[str, list[Entry]], column: str | int | None
) -> None:
    """The first row is the heading."""
    shown, headings = printable(table.key), [column_key(name) for name in rows[0].cells]
    by_number = {str(at): name for at, name in enumerate(headings, 1)}
    wanted = by_number.get(str(column), column_key(str(column or "label")))
    if wanted not in headings:
        raise InputError(f"data.label_column is '{column}', and {shown} has no such column. Name one.")
    for row in rows[1:]:
        cells = dict(zip(headings, row.cells, strict=False))
        where, youtube_id = f"{shown} lists it in line {row.line}", cells.get("youtube_id", "")
        label = class_name(cells.get(wanted, ""))
        if not label:
            continue
        if len(row.cells) > len(headings):
            raise InputError(f"{shown}, line {row.line}, has too many cells. Quote its label.")
        try:
            seconds = [f"{int(number(cells.get(end), end)):06}" for end in ("time_start", "time_end")]
        except Malformed as error:
            found.missing[youtube_id] = f"{where}, but {error}"
            continue
        name = "_".join([youtube_id, *seconds])
        stated = cells.get("split", "").lower().replace("validate", "val")
        split = split_named(stated) or split_of_path(table.key.replace("validate", "val"))
        fitting = by_name.get(name) or by_name.get(youtube_id, [])
        fitting = [one for one in fitting if split_of_folder(one) == split] or fitting
        if len(fitting) == 1:
            found.files.append(LabelledFile(fitting[0], label, split, youtube_id))
        else:
            cause = "several videos have that name" if fitting else "there is no such video"
            found.missing[name] = f"{where}, but {cause}"


def _kinetics_rows(source: Source, entry: Entry) -> list[Row] | None:
    head = ascii_head(source, entry, 2**12)
    if not all(re.search(heading, head, re.IGNORECASE) for heading in (r"youtube[\W_]+id", r"time[\W_]+start")):
        return None
    text, where = read_text(source, entry, MAX_LIST_BYTES), printable(source.store.uri_of(entry.key))
    rows = list(read_rows(text, max(",;\t|", key=head.count), where, VIDEOS.end_of_name))
    for at, row in enumerate(rows[:5]):
        if {"label", "youtube_id", "time_start", "time_end"} <= set(map(column_key, row.cells)):
            return [row, *(other for other in rows[at:] if other.cells != row.cells and other.cells[1:])]
    return None


def _read_ucf101(source: Source, videos: Sequence[Entry], fold: int) -> Found | None:
    """The class is the folder that a line names: the test lists have no numbers."""
    named = ((entry, _UCF_LIST.fullmatch(posixpath.basename(entry.key))) for entry in source.entries)
    every = {entry: name for entry, name in named if name}
    if not every or (source.label_file and source.label_file not in every):
        return None
    fold = int(every[source.label_file][2]) if source.label_file else fold
    lists = {entry: name[1].lower() for entry, name in every.items() if int(name[2]) == fold}
    if "train" not in lists.values():
        folds = ", ".join(sorted({name[2] for name in every.values()}))
        raise InputError(
            f"{printable(source.store.uri)} has no trainlist{fold:02}.txt. Set data.fold to one of: {folds}."
        )
    found = Found([], "UCF101's lists: " + ", ".join(printable(entry.key) for entry in lists))
    names, numbered = ListedNames(videos, VIDEOS.has_suffix), set()
    for entry, split in lists.items():
        text = read_text(source, entry, MAX_LIST_BYTES)
        for line, (path, *rest) in read_rows(text, LIST, entry.key, VIDEOS.end_of_name):
            if path.startswith("#"):
                continue
            folder, name = posixpath.split(path.replace("\\", "/"))
            stem, label = posixpath.splitext(name)[0], class_name(posixpath.basename(folder))
            fitting = names.find(path, "") or names.find(f"{folder}/{stem}", "")  # it may have been converted
            fitting = fitting or (names.find(stem, "") if _UCF_GROUP.match(stem) else [])
            if folder and len(fitting) == 1:
                found.files.append(LabelledFile(fitting[0], label, split))
                if rest:
                    numbered.add((label, rest[-1]))
            else:
                cause = "it names no class folder" if not folder else f"{len(fitting) or 'no'} videos have that name"
                found.missing[path] = f"{printable(entry.key)} lists it in line {line}, but {cause}"
    if any(len(set(side)) < len(numbered) for side in zip(*numbered, strict=True)):
        raise InputError(
            f"In {found.layout}, the folders are not the numbered classes. Rename the lists to train.txt and test.txt, "
            "with a number in every line."
        )
    found.files = list(dict.fromkeys(found.files))
    return found


def _with_ucf_group(file: LabelledFile) -> LabelledFile:
    """The clips of a group were cut from one video."""
    group = _UCF_GROUP.match(posixpath.basename(file.entry.key))
    return file._replace(group=group[1]) if group and not file.group else file


def _trained_in_class_folders(source: Source, videos: list[Entry]) -> list[LabelledFile]:
    if not videos:
        return []
    try:
        return [one for one in find_class_folders(source, videos, "").files if one.given_split == "train"]
    except InputError:  # the snapshot says that there is nothing to train on
        return []
