"""The user's data: which files it has, and what a task finds among them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kfvision.errors import InputError, printable
from kfvision.images import UnreadableImage, check_file_size
from kfvision.storage import Entry, Store, open_store
from kfvision.workspace import MARKER

Label = Any  # a JSON value whose meaning is the task's

_JUNK_NAMES = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "lost+found", "__pycache__"})


class LabelledFile(NamedTuple):
    entry: Entry
    label: Label
    given_split: str | None  # train, val or test


@dataclass
class Found:
    files: list[LabelledFile]
    layout: str
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Source:
    store: Store
    entries: list[Entry]  # sorted by key, without hidden files
    hidden: int
    folders: list[str]


def list_source(uri: str) -> Source:
    store = open_store(uri)
    if not store.is_folder():
        cause = "is a file, not a folder" if store.parent().exists(store.name) else "does not exist"
        raise InputError(f"The data {store.uri} {cause}. Give the folder that holds the labelled files.")
    hidden, folders = 0, []

    def skip_folder(key: str, holds: Callable[[str], bool]) -> bool:
        nonlocal hidden
        hidden += _is_hidden(key)
        if _is_hidden(key) or holds(MARKER):
            return True
        folders.append(key)
        return False

    if store.exists(MARKER):
        raise InputError(f"The data folder {store.uri} is also a workspace. Give --workspace another folder.")
    everything = list(store.walk(skip_folder))
    entries = sorted(entry for entry in everything if not _is_hidden(entry.key))
    if not entries:
        raise InputError(f"The data folder {store.uri} is empty. Give the folder that holds the labelled files.")
    return Source(store, entries, hidden + len(everything) - len(entries), sorted(folders))


def read_file(store: Store, entry: Entry) -> bytes | UnreadableImage:
    """A source file's content, or the fault of that file. A fault of the storage is raised."""
    try:
        check_file_size(entry.size)
        return store.read(entry.key)
    except UnreadableImage as error:
        return error
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        return UnreadableImage(f"the file cannot be opened: {error.strerror}")


def check_bad_share(quarantined: list[dict[str, str]], total: int, max_bad: float, source_uri: str) -> None:
    if len(quarantined) / total <= max_bad and len(quarantined) < total:
        return
    examples = "".join(f"\n  {bad['path']}: {bad['reason']}" for bad in quarantined[:5])
    more = f"\n  and {len(quarantined) - 5} more" if len(quarantined) > 5 else ""
    remedy = "Repair or remove them" + (", or raise data.max_bad" if len(quarantined) < total else "")
    raise InputError(
        f"{len(quarantined)} of the {total} images in {printable(source_uri)} cannot be read "
        f"({len(quarantined) / total:.1%}; data.max_bad is {max_bad:g}). {remedy}.{examples}{more}"
    )


def _is_hidden(key: str) -> bool:
    name = key.rpartition("/")[2]
    return name.startswith(".") or name in _JUNK_NAMES
