"""Which files a task is shown: the recipe may leave some out, and may have the images elsewhere than their labels."""

import fnmatch
import posixpath
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from kfvision.data.source.files import LABEL_SUFFIXES, Files, Source, is_frame_folder, list_source
from kfvision.errors import InputError, option, printable
from kfvision.media import Medium
from kfvision.storage import Entry, Store, open_file, open_store
from kfvision.storage.store import folders_above

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".list")
_MAX_TABLE_BYTES = 256 * 2**20
_TRIED_PATHS = 20


def list_with_root(data: str, root: str, scratch: Callable[[str], Store], medium: Medium) -> tuple[Source, Source]:
    """The listing of the place that holds the images, and the files that the task is shown.

    `root` is `data.root`. Unless it is absolute, it starts at the data's folder, or at its label file's.
    """
    given = open_store(data)
    is_label_file = given.name.lower().endswith(LABEL_SUFFIXES) and given.parent().exists(given.name)
    folder = given.parent() if is_label_file else given
    is_relative = "://" not in root and not root.startswith(("/", "~"))
    if root:
        images = (folder.child(root) if is_relative else open_store(root)).uri
    else:
        images = _root_of_paths(folder, given.name, medium) if is_label_file else ""
    if not images:
        listed = list_source(data, scratch, medium)
        return listed, listed

    inside = images.removeprefix(folder.uri.rstrip("/") + "/") if images != folder.uri else ""
    if inside != images and not folder.exists(inside):  # else it is elsewhere, or is an archive
        listed = list_source(data, scratch, medium)
        shown = [one for one in listed.entries if not _is_media(one, medium) or _lies_in(one.key, inside)]
        if any(_is_media(entry, medium) for entry in shown):
            return listed, replace(listed, entries=shown, root=inside)
        raise _no_images(root, images, medium)

    parent, name = open_file(images)
    if not open_store(images).is_folder() and not parent.exists(name):
        raise _no_images(root, images, medium)
    listed = list_source(images, scratch, medium)
    labels = _label_files(folder, given.name, medium) if is_label_file else list_source(data, scratch, medium)
    own = {entry.key: entry for entry in labels.entries if entry.key.lower().endswith(LABEL_SUFFIXES)}
    entries = sorted([*own.values(), *(entry for entry in listed.entries if entry.key not in own)])
    both = _TwoPlaces(listed.store, labels.store, frozenset(own), listed.store.is_local and labels.store.is_local)
    return listed, replace(listed, store=both, entries=entries, label_file=labels.label_file)


def without(source: Source, patterns: Sequence[str]) -> tuple[Source, dict[str, list[Entry]]]:
    """The source less the files that the patterns match, and those files by pattern."""
    excluded: dict[str, list[Entry]] = {}
    entries = source.entries
    for pattern in patterns:
        matches = cache(_matcher(pattern, source.store.uri))
        kept, excluded[pattern] = list[Entry](), []
        for entry in entries:
            is_excluded = matches(entry.key) or any(map(matches, folders_above(entry.key)))
            (excluded[pattern] if is_excluded and entry != source.label_file else kept).append(entry)
        entries = kept
    return source.less([entry for entries in excluded.values() for entry in entries]), excluded


def _matcher(pattern: str, uri: str) -> Callable[[str], bool]:
    """As in .gitignore, a pattern with no slash in it matches at any depth. A path may itself look like a pattern."""
    text = _nfc(pattern.replace("\\", "/")).removeprefix(uri.rstrip("/")).rstrip("/")
    at_any_depth = "/" not in text or text.startswith("**/")
    text = text.removeprefix("**/").removeprefix("./").lstrip("/")
    expression = re.compile(f"{'(?s:.*/)?' * at_any_depth}({fnmatch.translate(text)}|{re.escape(text)}$)")
    return lambda key: expression.match(_nfc(key)) is not None


def _root_of_paths(folder: Store, name: str, medium: Medium) -> str:
    """The folder that a table's paths lead to, if that is on its disk or in its bucket, and not below it."""
    if not name.lower().endswith(_TABLE_SUFFIXES) or folder.entry(name).size > _MAX_TABLE_BYTES:
        return ""
    try:
        cells = re.split(r'[,;|\t"\r\n]', folder.read(name).decode(errors="replace").replace("\\", "/"))
    except OSError:  # the listing says why
        return ""
    paths = [cell[:end].strip(" \ufeff") for cell in cells if (end := medium.end_of_name(cell))]
    top = re.match(r"(\w+://[^/]+)?/", f"{folder.uri}/")
    assert top

    def place(path: str, base: Store) -> str:
        """From the top of the disk or bucket."""
        if path.startswith(top[0]):
            return posixpath.normpath(path.removeprefix(top[0]))
        return posixpath.normpath(posixpath.join(f"{base.uri}/".removeprefix(top[0]), path))

    own, whole = place(".", folder), open_store(top[0])
    for base in (folder, folder.parent()):  # labels/train.csv often names images/1.jpg
        tried = (place(path, base) for path in paths[:_TRIED_PATHS])
        if any(not one.startswith(("/", "..")) and whole.exists(one) for one in tried):
            folders = {posixpath.dirname(path) for path in paths}
            root = "/".join(posixpath.commonprefix([place(one, base).split("/") for one in folders]))
            return "" if root in ("", ".") or own == "." or _lies_in(f"{root}/", own) else whole.child(root).uri
    return ""


def _label_files(folder: Store, name: str, medium: Medium) -> Source:
    """The one that was given, and those right beside it, such as a list of the classes."""
    entries = sorted(entry for entry in folder.walk(lambda *_: True) if "/" not in entry.key)
    return Source(folder, entries, 0, [], next((one for one in entries if one.key == name), folder.entry(name)), medium)


def _no_images(root: str, images: str, medium: Medium) -> InputError:
    from_here = Path(root).resolve()
    remedy = "Give their folder, as a path from the data's folder or as a whole path."
    if "://" not in root and from_here.is_dir() and str(from_here) != images:
        remedy = f"A relative path starts at the data's folder. Give {option('data.root', str(from_here))}"
    return InputError(f"data.root is '{root}', but {printable(images)} holds no {medium.noun}. {remedy}")


def _is_media(entry: Entry, medium: Medium) -> bool:
    return medium.has_suffix(entry.key) or is_frame_folder(entry)


def _lies_in(key: str, folder: str) -> bool:
    return not folder or key.startswith(f"{folder}/")


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


@dataclass
class _TwoPlaces:
    """Images in one place and their label files in another, shown as one folder."""

    images: Files
    labels: Files
    label_keys: frozenset[str]
    is_local: bool

    @property
    def uri(self) -> str:
        return self.images.uri

    def uri_of(self, key: str) -> str:
        return self._place_of(key).uri_of(key)

    def exists(self, key: str) -> bool:
        return self._place_of(key).exists(key)

    def read(self, key: str) -> bytes:
        return self._place_of(key).read(key)

    def read_listed(self, entry: Entry) -> bytes | None:
        return self._place_of(entry.key).read_listed(entry)

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        return self._place_of(key).read_range(key, offset, length)

    def _place_of(self, key: str) -> Files:
        return self.labels if key in self.label_keys else self.images
