"""The lists of UCF101 and of HMDB51. Both split the same videos in three ways, of which `data.fold` picks one."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from kfvision.data.labels.nearby import excluding
from kfvision.data.labels.paths import ListedNames
from kfvision.data.labels.reading import MAX_LIST_BYTES, read_text, with_suffix
from kfvision.data.labels.tables import LIST, read_rows
from kfvision.data.labels.validation import class_name
from kfvision.data.source.beside import left_out
from kfvision.data.source.files import Found, LabelledFile, Source
from kfvision.errors import InputError, option, printable
from kfvision.media import VIDEOS
from kfvision.storage import Entry
from kfvision.tasks.video.recordings import UCF101_CLIP, clip_name

if TYPE_CHECKING:
    from kfvision.tasks.video.task import VideoData

_UCF101_LIST = re.compile(r"(train|val|test)list(\d+)\.txt", re.IGNORECASE)
_HMDB51_LIST = re.compile(r"(.+)_test_split(\d+)\.txt", re.IGNORECASE)
_HMDB51_SPLITS = {"1": "train", "2": "test", "0": None}


def ucf101_files(source: Source) -> list[Entry]:
    return _lists(source, _UCF101_LIST)


def hmdb51_files(source: Source) -> list[Entry]:
    return _lists(source, _HMDB51_LIST)


def read_ucf101(source: Source, entries: Sequence[Entry], keys: VideoData) -> Found:
    """The class is the folder that a line names: the test lists have no numbers."""
    lists = _of_one_fold(source, entries, _UCF101_LIST, keys)
    found = Found([], "UCF101's lists: " + ", ".join(printable(entry.key) for entry in lists))
    names, numbered = ListedNames(source.media, VIDEOS.has_suffix, source.root), set()
    for entry, split in lists.items():
        for where, path, rest in _lines(source, entry):
            label = class_name(posixpath.basename(posixpath.dirname(path)))
            if not label:
                found.missing[path] = f"{where}, but it names no class folder"
            elif video := _video(names, path, bool(UCF101_CLIP.match(clip_name(path))), found, where):
                found.files.append(LabelledFile(video, label, split.lower()))
                numbered |= {(label, number) for number in rest[-1:]}
    if any(len(set(side)) < len(numbered) for side in zip(*numbered, strict=True)):
        raise InputError(
            f"In {found.layout}, the folders are not the numbered classes. Rename the lists to train.txt and test.txt, "
            "with a number in every line."
        )
    found.files = list(dict.fromkeys(found.files))
    return found


def read_hmdb51(source: Source, entries: Sequence[Entry], keys: VideoData) -> Found:
    """Each class has a list, in which a video's number is its split."""
    lists = _of_one_fold(source, entries, _HMDB51_LIST, keys)
    found = Found([], f"HMDB51's lists, such as {printable(min(lists).key)}")
    names = ListedNames(source.media, VIDEOS.has_suffix, source.root)
    folders = {name for video in source.media for name in video.key.split("/")[:-1]}
    for entry, label in lists.items():
        for where, name, rest in _lines(source, entry):
            if len(rest) != 1 or rest[0] not in _HMDB51_SPLITS:
                found.missing[name] = f"{where}, but not with 1 for train, 2 for test or 0 for neither"
            elif split := _HMDB51_SPLITS[rest[0]]:
                video = _video(names, f"{label}/{name}", label not in folders, found, where)
                found.files += [LabelledFile(video, class_name(label), split)] if video else []
            else:
                found.noted |= {unused.key for unused in _fitting(names, f"{label}/{name}", label not in folders)}
    found.files = list(dict.fromkeys(found.files))
    found.noted -= {file.entry.key for file in found.files}
    if found.noted:
        found.notes.append(left_out("videos that HMDB51's lists mark 0, for neither split", found.noted))
    return found


def _lists(source: Source, pattern: re.Pattern[str]) -> list[Entry]:
    lists = [entry for entry in with_suffix(source, ".txt") if pattern.fullmatch(posixpath.basename(entry.key))]
    return lists if source.label_file in (None, *lists) else []


def _of_one_fold(
    source: Source, entries: Sequence[Entry], pattern: re.Pattern[str], keys: VideoData
) -> dict[Entry, str]:
    """Each list with the start of its name."""
    columns = ("label_column", "path_column", "split_column", "group_column")
    if given := [f"data.{name}" for name in columns if getattr(keys, name) not in (None, "none")]:
        lists_pattern = "*list[0-9]*.txt" if pattern is _UCF101_LIST else "*_test_split*.txt"
        raise InputError(
            f"{given[0]} is set, but lists such as {printable(entries[0].key)} have no columns to choose. Remove the "
            f"key. Or, to read a table of your own, give {option('data.exclude', [lists_pattern])}"
        )
    names = {entry: name for entry in entries if (name := pattern.fullmatch(posixpath.basename(entry.key)))}
    fold = int(names[source.label_file][2]) if source.label_file else keys.fold
    if lists := {entry: name[1] for entry, name in names.items() if int(name[2]) == fold}:
        return lists
    folds = sorted({int(name[2]) for name in names.values()})
    choices = "".join(f"\n  {option('data.fold', one)}" for one in folds)
    raise InputError(f"{printable(source.store.uri)} has no lists for data.fold {fold}. Give one of:{choices}")


def _lines(source: Source, entry: Entry) -> Iterator[tuple[str, str, list[str]]]:
    """Where each is, for a message, and its video and its other cells."""
    shown, text = printable(entry.key), read_text(source, entry, MAX_LIST_BYTES)
    rows = list(read_rows(text, LIST, shown, VIDEOS.end_of_name))
    if not rows:
        raise InputError(f"{shown} is empty. Write its videos into it, or do without them: {excluding([entry.key])}")
    for line, (path, *rest) in rows:
        if not path.startswith("#") or ("/" not in path and VIDEOS.has_suffix(path)):  # some of HMDB51's names do
            yield f"{shown} lists it in line {line}", path.replace("\\", "/"), rest


def _fitting(names: ListedNames, path: str, may_lie_anywhere: bool) -> Sequence[Entry]:
    """It may have been converted since the list was written."""
    folder, name = posixpath.dirname(path), clip_name(path)
    return (
        names.find(path, "") or names.find(f"{folder}/{name}", "") or (names.find(name, "") if may_lie_anywhere else [])
    )


def _video(names: ListedNames, path: str, may_lie_anywhere: bool, found: Found, where: str) -> Entry | None:
    fitting = _fitting(names, path, may_lie_anywhere)
    if len(fitting) != 1:
        found.missing[path] = f"{where}, but {len(fitting) or 'no'} videos have that name"
    return fitting[0] if len(fitting) == 1 else None
