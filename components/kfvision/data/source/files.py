"""The user's data: which files it has, how one is read, and what a task finds among them.

A folder of frames counts as one video file. Its entry stands for its images, and its content is a zip of them.
"""

import errno
import io
import posixpath
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import compress
from typing import Any, NamedTuple, Protocol

from kfvision.data.source.archives import Archive, is_archive
from kfvision.data.source.gifs import are_animated, is_gif, video_gifs
from kfvision.errors import InputError, ShortListing, SourceChanged, printable
from kfvision.identity import content_id
from kfvision.media import IMAGES, VIDEOS, Medium
from kfvision.media.images import SNIFF_BYTES, UnreadableImage, check_file_size
from kfvision.media.videos import in_frame_order, is_frame
from kfvision.storage import Entry, Store, open_store
from kfvision.storage.listing import check_are_gone
from kfvision.storage.parallel import read_each
from kfvision.storage.store import folders_above
from kfvision.system.text import decode
from kfvision.workspace import MARKER

_FRAME_FOLDER = "frames:"

Label = Any  # a JSON value whose meaning is the task's

_JUNK_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "__pycache__", "$recycle.bin"})
_FILE_FAULTS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.EBADMSG)
LABEL_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".list", ".json", ".xml", ".yaml", ".yml", ".names")
_REMEDY = "Give a folder of labelled files, a zip or tar of one, or a label file."


class Files(Protocol):
    """A folder, a bucket or an archive."""

    is_local: bool

    @property
    def uri(self) -> str: ...

    def uri_of(self, key: str) -> str: ...

    def exists(self, key: str) -> bool: ...

    def read(self, key: str) -> bytes: ...

    def read_listed(self, entry: Entry) -> bytes | None: ...

    def read_range(self, key: str, offset: int, length: int) -> bytearray: ...


class LabelledFile(NamedTuple):
    entry: Entry
    label: Label
    given_split: str | None  # train, val or test
    group: str | None = None  # the files of a group are carved into one split


@dataclass
class Found:
    files: list[LabelledFile]
    layout: str
    notes: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)  # labelled paths that name no one file, with the reason
    defined: dict[str, Any] = field(default_factory=dict)  # keys of the recipe's `data` that the labels give a value
    noted: set[str] = field(default_factory=set)  # the keys of files that were left out, and that a note has counted


@dataclass(frozen=True)
class Source:
    store: Files
    entries: list[Entry]  # sorted by key, without hidden files
    hidden: int
    folders: list[str]
    label_file: Entry | None = None  # if the user named one
    medium: Medium = IMAGES
    passed_over: frozenset[str] = frozenset()  # folders that are hidden, or are workspaces
    text_encoding: str | None = None  # the recipe's
    format: str = "auto"  # the recipe's
    root: str = ""  # the folder that the names in label files start at, if the recipe gives one
    known_classes: frozenset[str] = frozenset()  # a folder with such a name is a class, even as the only one
    lists_gifs: bool = False  # a label file names GIFs that would else be taken for previews of the videos

    @cached_property
    def media(self) -> list[Entry]:
        """The images or the videos among the files: by their names, or else by their first bytes."""
        others = [one for one in self.entries if not (self.medium.is_told_by_name(one.key) or is_frame_folder(one))]
        gifs = [one for one in others if is_gif(one.key)]  # of videos only, since a GIF is an image by its name
        unknown = [one for one in others if not (one.key.endswith(LABEL_SUFFIXES) or is_gif(one.key))]
        not_media = set(others).difference(_starting_like(self.medium, self.store, unknown))
        if gifs:
            videos = [entry.key for entry in self.entries if entry not in not_media]
            not_media.difference_update(gifs if self.lists_gifs else video_gifs(gifs, videos, self.store.read_range))
        return [entry for entry in self.entries if entry not in not_media]

    def less(self, entries: Collection[Entry]) -> "Source":
        """Without these files, and without the folders that held them."""
        gone = set(entries)
        emptied = {folder for entry in gone for folder in folders_above(entry.key)}
        kept = [entry for entry in self.entries if entry not in gone]
        return replace(self, entries=kept, folders=[one for one in self.folders if one not in emptied])

    def check_are_gone(self, paths: Collection[str]) -> None:
        """An earlier listing or a label file names these paths. Any that this listing lacks must really be gone."""
        if isinstance(self.store, Archive) or not paths:
            return
        store, listed = open_store(self.store.uri), {entry.key for entry in self.entries}
        not_looked_into = self.passed_over | {entry.key for entry in self.entries if is_frame_folder(entry)}
        unlisted = [
            path
            for path in paths
            if path not in listed and _is_listable(path) and not_looked_into.isdisjoint(folders_above(path))
        ]
        check_are_gone(store, unlisted, listed)
        if self.medium is VIDEOS:  # a path may stand for a folder of frames
            folders = sorted(
                {path for path in unlisted if not VIDEOS.has_suffix(path)} - set(self.folders) - self.passed_over
            )
            frames = [frame.key for found in read_each(store, partial(frames_in, store), folders) for frame in found]
            if frames:
                raise ShortListing(store.uri, frames)

    def read_text(self, key: str) -> str:
        return decode(self.store.read(key), printable(self.store.uri_of(key)), self.text_encoding, "data.text_encoding")

    def check_is_unchanged(self, found: Found) -> None:
        """A listing takes time. One whose files are all as they were in a second listing is of a single moment.

        Other kinds of file, such as a log, may change. New images wait for the next run.
        """
        if not self.store.is_local:
            self.check_are_gone(found.missing)
        if not isinstance(self.store, Archive):
            now = set(_as_medium(_list_folder(open_store(self.store.uri)), self.medium).entries)
            labelled = {file.entry for file in found.files}
            for entry in self.entries:
                if entry not in now and (entry in labelled or entry.key.lower().endswith(LABEL_SUFFIXES)):
                    raise SourceChanged(self.store.uri_of(entry.key))


def list_source(
    uri: str, scratch: Callable[[str], Store], medium: Medium = IMAGES, text_encoding: str | None = None
) -> Source:
    """`scratch` gives the place, by an id, where an archive's index is kept."""
    return replace(_as_medium(_list(uri, scratch, medium), medium), text_encoding=text_encoding)


def media_files(source: Source) -> list[Entry]:
    """Refuses data that has none."""
    if source.media:
        return source.media
    medium = source.medium
    raise InputError(
        f"{printable(source.store.uri)} holds {len(source.entries)} files, but no {medium.noun}. Give a folder that "
        f"holds both the {medium.plural} and their labels, or say where the {medium.plural} lie: -o data.root=FOLDER"
    )


def read_file(store: Files, entry: Entry) -> bytes | UnreadableImage:
    """A source file's content as it was listed, or the fault of that file. A fault of the storage is raised."""
    try:
        check_file_size(entry.size)
        content = _read_frame_folder(store, entry) if is_frame_folder(entry) else store.read_listed(entry)
    except UnreadableImage as error:
        return error
    except OSError as error:
        if error.errno not in _FILE_FAULTS:
            raise
        return UnreadableImage(f"the file cannot be opened: {error.strerror}")
    if content is None:
        raise SourceChanged(store.uri_of(entry.key))
    return content


def is_frame_folder(entry: Entry) -> bool:
    return entry.signature.startswith(_FRAME_FOLDER)


def folder_entry(folder: str, frames: Sequence[Entry]) -> Entry:
    states = sorted((posixpath.basename(frame.key), frame.signature) for frame in frames)
    return Entry(folder, sum(frame.size for frame in frames), _FRAME_FOLDER + content_id(states))


def frames_in(store: Files, folder: str) -> list[Entry]:
    if isinstance(store, Archive):
        return [entry for entry in store.entries_in(folder) if is_frame(entry.key)]
    listed = open_store(store.uri).child(folder).walk(lambda *_: True)
    return [one._replace(key=f"{folder}/{one.key}") for one in listed if "/" not in one.key and is_frame(one.key)]


def _starting_like(medium: Medium, store: Files, entries: Sequence[Entry]) -> list[Entry]:
    def starts_right(entry: Entry) -> bool:
        try:
            return medium.starts_like(bytes(store.read_range(entry.key, 0, SNIFF_BYTES)))
        except OSError:
            return False

    return list(compress(entries, read_each(store, starts_right, entries)))


def _as_medium(source: Source, medium: Medium) -> Source:
    return replace(source, medium=medium, entries=_gather_frames(source)) if medium is VIDEOS else source


def _list(uri: str, scratch: Callable[[str], Store], medium: Medium) -> Source:
    store = open_store(uri)
    if store.is_folder():
        return _list_folder(store)
    parent = store.parent()
    if not parent.exists(store.name):
        raise InputError(f"The data {store.uri} does not exist. {_REMEDY}")
    entry = parent.entry(store.name)
    try:
        head = bytes(parent.read_range(entry.key, 0, 512))
    except OSError as error:
        raise InputError(f"The data {store.uri} cannot be read: {error.strerror}. Allow reading.") from None
    if entry.key.lower().endswith((".xls", ".xlsx", ".ods", ".numbers")):
        raise InputError(f"The data {store.uri} is a workbook. Save its sheet as CSV, and give that.")
    if entry.key.lower().endswith((".7z", ".rar", ".zst")):
        raise InputError(
            f"The data {store.uri} is an archive that cannot be read. Unpack it, or pack it as zip or tar."
        )
    if medium.has_suffix(entry.key):
        raise InputError(f"The data {store.uri} is a single {medium.noun}. {_REMEDY}")
    if is_archive(head) or entry.key.lower().endswith((".zip", ".tar", ".gz", ".tgz")):
        return _list_archive(Archive.index(parent, entry, scratch(content_id(store.uri, entry.signature))))
    source = _list_folder(parent, entry)
    if entry.key.lower().endswith((".json", ".xml")) and not any(medium.has_suffix(one.key) for one in source.entries):
        # COCO keeps its annotations in a folder beside the images.
        return _list_folder(parent.parent(), parent.parent().entry(f"{parent.name}/{entry.key}"))
    return source


def _list_folder(store: Store, label_file: Entry | None = None) -> Source:
    hidden, folders, passed_over = 0, [], set()

    def skip_folder(key: str, holds: Callable[[str], bool]) -> bool:
        nonlocal hidden
        hidden += _is_hidden(key)
        if _is_hidden(key) or holds(MARKER):
            passed_over.add(key)
            return True
        folders.append(key)
        return False

    if store.exists(MARKER):
        raise InputError(f"The data folder {store.uri} is also a workspace. Give --workspace another folder.")
    everything = list(store.walk(skip_folder))
    entries = _visible(store, everything)
    hidden += len(everything) - len(entries)
    return Source(store, entries, hidden, sorted(folders), label_file, passed_over=frozenset(passed_over))


def _list_archive(archive: Archive) -> Source:
    @cache
    def is_shown(folder: str) -> bool:
        return not any(map(_is_hidden, folder.split("/")))

    everything = list(archive.entries())
    entries = _visible(archive, (entry for entry in everything if is_shown(entry.key.rpartition("/")[0])))
    return Source(archive, entries, len(everything) - len(entries), [])


def _visible(store: Files, entries: Iterable[Entry]) -> list[Entry]:
    visible = sorted(entry for entry in entries if not _is_hidden(entry.key))
    if not visible:
        raise InputError(f"The data {store.uri} is empty. {_REMEDY}")
    return visible


def _is_listable(path: str) -> bool:
    return "\0" not in path and all(name and not _is_hidden(name) for name in path.split("/"))


def _is_hidden(key: str) -> bool:
    name = key.rpartition("/")[2]
    return name.startswith(".") or name.lower() in _JUNK_NAMES


def _gather_frames(source: Source) -> list[Entry]:
    """Beside video files, images are posters or thumbnails, and are left as they are."""
    entries, store = source.entries, source.store
    named = [entry for entry in entries if VIDEOS.has_suffix(entry.key) and not is_gif(entry.key)]
    if any(VIDEOS.is_told_by_name(one.key) for one in named) or any(
        _starting_like(VIDEOS, store, [one]) for one in named
    ):
        return entries
    folders = defaultdict[str, list[Entry]](list)
    for entry in entries:
        if "/" in entry.key and is_frame(entry.key):
            folders[posixpath.dirname(entry.key)].append(entry)
    of_gifs = [folder for folder, frames in folders.items() if all(is_gif(frame.key) for frame in frames)]
    if are_animated([frame for folder in of_gifs for frame in folders[folder]], store.read_range):
        for folder in of_gifs:
            del folders[folder]
    gifs = [entry for entry in entries if is_gif(entry.key)]
    if len(gifs) > 2 * len(folders) and are_animated(gifs, store.read_range):
        return entries
    others = (entry for entry in entries if not (posixpath.dirname(entry.key) in folders and is_frame(entry.key)))
    return sorted([*others, *(folder_entry(folder, frames) for folder, frames in folders.items())])


def _zipped(frames: Iterable[Entry], read: Callable[[list[Entry]], Iterable[bytes]]) -> bytes:
    """The bytes follow from the frames and their order alone, so a renamed folder keeps its key."""
    by_name = {posixpath.basename(frame.key): frame for frame in frames}
    names, file = in_frame_order(by_name), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for number, content in enumerate(read([by_name[name] for name in names])):
            archive.writestr(zipfile.ZipInfo(f"{number}.jpg"), content)
    return file.getvalue()


def _read_frame_folder(store: Files, entry: Entry) -> bytes | None:
    def read(frame: Entry) -> bytes:
        content = store.read_listed(frame)
        if content is None:
            raise SourceChanged(store.uri_of(frame.key))
        return content

    frames = frames_in(store, entry.key)
    is_as_listed = folder_entry(entry.key, frames) == entry
    return _zipped(frames, lambda in_order: read_each(store, read, in_order)) if is_as_listed else None
