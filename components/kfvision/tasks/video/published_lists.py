"""The label files of Kinetics and of UCF101, which the reader of any table would get wrong."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from kfvision.datasets.label_table import column_key
from kfvision.datasets.label_text import LIST, Row, decode, read_rows
from kfvision.datasets.listed_names import ListedNames
from kfvision.datasets.source import Found, LabelledFile, Source
from kfvision.datasets.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.media import VIDEOS
from kfvision.storage import Entry
from kfvision.tasks.classify.columns import class_name
from kfvision.tasks.objects.annotations import read_text, split_of_path, with_suffix

_MAX_BYTES = 256 * 2**20
_UCF_LIST = re.compile(r"(train|test)list(\d+)\.txt", re.IGNORECASE)
_UCF_GROUP = re.compile(r"(.*_g\d+)_c\d+")


def read_kinetics(source: Source, videos: Sequence[Entry]) -> Found | None:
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
    for entry, (heading, *rows) in tables.items():
        for row in rows:
            cells = dict(zip(map(column_key, heading.cells), row.cells, strict=False))
            where, youtube_id = f"{printable(entry.key)} lists it in line {row.line}", cells.get("youtube_id", "")
            if not (label := class_name(cells.get("label", ""))):
                continue
            if len(row.cells) > len(heading.cells):
                raise InputError(f"{printable(entry.key)}, line {row.line}, has too many cells. Quote its label.")
            seconds = [re.match(r"\d{0,9}", cells.get(end, ""))[0].zfill(6) for end in ("time_start", "time_end")]  # type: ignore[index]
            name = "_".join([youtube_id, *seconds])
            stated = cells.get("split", "").lower().replace("validate", "val")
            split = split_named(stated) or split_of_path(entry.key.replace("validate", "val"))
            fitting = by_name.get(name) or by_name.get(youtube_id, [])
            fitting = [one for one in fitting if split_of_path(posixpath.dirname(one.key)) == split] or fitting
            if len(fitting) == 1:
                given = None if source.label_file and not stated else split
                found.files.append(LabelledFile(fitting[0], label, given, youtube_id))
            else:
                found.missing[name] = (
                    f"{where}, but {'several videos have that name' if fitting else 'there is no such video'}"
                )
    found.files = list(dict.fromkeys(found.files))
    if len({file.given_split for file in found.files}) == 1:
        found.files = [file._replace(given_split=None) for file in found.files]
    return found


def _kinetics_rows(source: Source, entry: Entry) -> list[Row] | None:
    head = decode(bytes(source.store.read_range(entry.key, 0, 2**12)), "", is_whole=False)
    if not re.search("youtube.id", head, re.IGNORECASE):
        return None
    text, where = read_text(source, entry, _MAX_BYTES), printable(source.store.uri_of(entry.key))
    rows = list(read_rows(text, max(",;\t|", key=head.count), where, VIDEOS.end_of_name))
    for at, row in enumerate(rows[:5]):
        if {"label", "youtube_id", "time_start", "time_end"} <= set(map(column_key, row.cells)):
            return [row, *(other for other in rows[at:] if other.cells != row.cells and other.cells[1:])]
    return None


def read_ucf101(source: Source, videos: Sequence[Entry], fold: int) -> Found | None:
    """The class is the folder that a line names: the test lists have no numbers. Clips of one group share a scene."""
    named = ((entry, _UCF_LIST.fullmatch(posixpath.basename(entry.key))) for entry in source.entries)
    every = {entry: name for entry, name in named if name}
    if not every or source.label_file:
        return None
    lists = {entry: name[1].lower() for entry, name in every.items() if int(name[2]) == fold}
    if "train" not in lists.values():
        folds = ", ".join(sorted({name[2] for name in every.values()}))
        raise InputError(
            f"{printable(source.store.uri)} has no trainlist{fold:02}.txt. Set data.fold to one of: {folds}."
        )
    found = Found([], "UCF101's lists: " + ", ".join(printable(entry.key) for entry in lists))
    names = ListedNames(videos, VIDEOS.has_suffix)
    for entry, split in lists.items():
        for line, (path, *_) in read_rows(read_text(source, entry, _MAX_BYTES), LIST, entry.key, VIDEOS.end_of_name):
            if path.startswith("#"):
                continue
            folder, name = posixpath.split(path.replace("\\", "/"))
            fitting, group = names.find(path, ""), _UCF_GROUP.match(name)
            if folder and len(fitting) == 1:
                label = class_name(posixpath.basename(folder))
                found.files.append(LabelledFile(fitting[0], label, split, group[1] if group else None))
            else:
                cause = "it names no class folder" if not folder else f"{len(fitting) or 'no'} videos have that name"
                found.missing[path] = f"{printable(entry.key)} lists it in line {line}, but {cause}"
    found.files = list(dict.fromkeys(found.files))
    return found
