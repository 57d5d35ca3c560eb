"""Kinetics' CSV, which names a clip by its YouTube id, with or without its seconds. Ids differ by case."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kfvision.data.labels.joining import join
from kfvision.data.labels.nearby import no_one_image, settle_ties
from kfvision.data.labels.paths import closest_to, split_of_folder, split_of_path
from kfvision.data.labels.reading import MAX_LIST_BYTES, Malformed, ascii_head, number, read_text, with_suffix
from kfvision.data.labels.strays import stray_words
from kfvision.data.labels.table_shape import column_named
from kfvision.data.labels.tables import column_key, read_rows
from kfvision.data.labels.validation import class_name
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.data.source.splits import split_named
from kfvision.errors import InputError, printable
from kfvision.media import VIDEOS
from kfvision.storage import Entry
from kfvision.tasks.classify.folders import folders_if_classes
from kfvision.tasks.video.recordings import clip_name

if TYPE_CHECKING:
    from kfvision.tasks.video.task import VideoData

_SECONDS = ("time_start", "time_end")
_HEADING = re.compile(r"^(?=.*youtube[\W_]+id)(?=.*time[\W_]+start)(?=.*time[\W_]+end)[^{\n]*$", re.I | re.M)


class _Clip(NamedTuple):
    youtube_id: str
    name: str  # with its seconds
    label: str
    split: str | None
    group: str | None
    where: str


def kinetics_files(source: Source, keys: VideoData) -> list[Entry]:
    """With another column for the files, it is a table like any other."""
    if keys.path_column is not None and column_key(str(keys.path_column)) != "youtube_id":
        return []
    entries = [source.label_file] if source.label_file else with_suffix(source, ".csv", ".tsv")
    return [entry for entry in entries if _heading(source, entry)]


def read_kinetics(source: Source, tables: Sequence[Entry], keys: VideoData) -> Found:
    tables = [one for one in tables if not stray_words(one.key)] or tables
    found = Found([], "Kinetics' CSV: " + ", ".join(printable(entry.key) for entry in tables))
    by_name = defaultdict(list)
    for video in source.media:
        by_name[clip_name(clip_name(video.key))].append(video)  # a downloader may write ID.mp4.webm
    parts = []
    for table in tables:
        clips = list(_clips(source, table, keys, found))
        for clip, videos in settle_ties({clip: _videos_of(clip, table, by_name) for clip in clips}).items():
            if len(videos) == 1:
                parts.append((table.key, LabelledFile(videos[0], clip.label, clip.split, clip.group)))
            else:
                found.missing[clip.name] = printable(f"{clip.where}, but {no_one_image(videos, 'video')}")
    found.files = join(parts, printable(source.store.uri), lambda one, other: None if one == other else (one, other))
    splits = {file.given_split for file in found.files}
    if source.label_file and len(splits) == 1:
        found.files = [file._replace(given_split=None) for file in found.files]
    elif splits and splits <= {"val", "test"} and (in_folders := folders_if_classes(source)):
        listed = {file.entry for file in found.files}
        found.files += [one for one in in_folders.files if one.given_split == "train" and one.entry not in listed]
    return found


def _heading(source: Source, table: Entry) -> str:
    line = _HEADING.search(ascii_head(source, table, 2**12).replace("\r", "\n"))
    return line[0] if line else ""


def _videos_of(clip: _Clip, table: Entry, by_name: Mapping[str, list[Entry]]) -> Sequence[Entry]:
    videos = by_name.get(clip.name) or by_name.get(clip.youtube_id, [])
    return closest_to(table.key, [one for one in videos if split_of_folder(one) == clip.split] or videos)


def _clips(source: Source, table: Entry, keys: VideoData, found: Found) -> Iterator[_Clip]:
    shown, delimiter = printable(table.key), keys.delimiter or max(",;\t|", key=_heading(source, table).count)
    rows = read_rows(read_text(source, table, MAX_LIST_BYTES), delimiter, shown, VIDEOS.end_of_name)
    header = next((row.cells for row in rows if {"youtube_id", *_SECONDS} <= set(map(column_key, row.cells))), [])
    headings = list(map(column_key, header))
    if "label" not in headings and (keys.label_column is None or split_of_path(table.key) == "test" or not header):
        return  # the test set's has no labels

    def column(key: str, wanted: str | int | None, usual: str) -> str | None:
        if wanted is None or str(wanted).lower() == "none":
            return usual if wanted is None else None
        return headings[column_named(header, len(header), key, wanted, shown)]

    labels = column("data.label_column", keys.label_column, "label")
    splits = column("data.split_column", keys.split_column, "split")
    groups = column("data.group_column", keys.group_column, "youtube_id")
    for row in rows:
        cells: dict[str | None, str] = dict(zip(headings, row.cells, strict=False))
        where, youtube_id = f"{shown} lists it in line {row.line}", cells.get("youtube_id", "")
        label = class_name(cells.get(labels, ""))
        if not label or row.cells == header or len(row.cells) == 1:
            continue
        if len(row.cells) > len(headings):
            raise InputError(f"{shown}, line {row.line}, has too many cells. Quote its label.")
        try:
            name = "_".join([youtube_id, *(f"{int(number(cells.get(end), end)):06}" for end in _SECONDS)])
        except Malformed as error:
            found.missing[youtube_id] = f"{where}, but {error}"
            continue
        stated = cells.get(splits, "").lower().replace("validate", "val")
        split = split_named(stated) or split_of_path(table.key.replace("validate", "val"))
        yield _Clip(youtube_id, name, label, split, cells.get(groups) or None, where)
