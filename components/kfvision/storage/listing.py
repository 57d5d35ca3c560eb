"""Confirms that the files which a listing lacks are really gone, by asking for each one."""

import errno
import os
import stat
import unicodedata
from collections.abc import Collection, Iterable
from functools import partial

from kfvision.errors import BrokenLink, KfvisionError, ShortListing, printable
from kfvision.storage.parallel import read_each
from kfvision.storage.store import Store, folders_above

MOST_KEY_BYTES = 1024

_EMPTIED_FOLDER = "0:d41d8cd98f00b204e9800998ecf8427e-0"  # SeaweedFS answers for one as for an object of no parts
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)


def check_are_gone(store: Store, unlisted: Iterable[str], listed: Collection[str]) -> None:
    """Raises ShortListing if one of the unlisted keys is a file of the store."""
    keys = sorted(unlisted)
    if store.is_local:
        check_links_lead_somewhere(store, {above for key in keys for above in folders_above(key)})
    is_there = partial(_is_on_disk if store.is_local else _is_in_bucket, store)
    found = [key for key, answer in zip(keys, read_each(store, is_there, keys), strict=True) if answer]
    if found and store.is_local:
        found = _without_other_spellings(store, found, listed)
    elif found:
        found = _without_folder_markers(store, found, listed)
    if found:
        raise ShortListing(store.uri, found)


def check_links_lead_somewhere(store: Store, keys: Iterable[str]) -> None:
    for path in map(store.uri_of, sorted(keys)):
        if os.path.lexists(path) and not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a long name)
            raise BrokenLink(path)


def fits_bucket(key: str) -> bool:
    return printable(key) == key and len(key.encode()) <= MOST_KEY_BYTES


def _is_on_disk(store: Store, key: str) -> bool:
    try:
        return stat.S_ISREG(store.local_path(key).stat().st_mode)
    except OSError as error:
        if error.errno in _NO_SUCH_FILE:
            return False
        raise KfvisionError(f"{printable(store.uri_of(key))} cannot be looked at: {error.strerror}.") from None


def _is_in_bucket(store: Store, key: str) -> bool:
    whole_key = store.uri_of(key).split("/", 3)[3]
    try:
        return fits_bucket(whole_key) and store.entry(key).signature != _EMPTIED_FOLDER
    except FileNotFoundError:
        return False


def _without_other_spellings(store: Store, found: list[str], listed: Collection[str]) -> list[str]:
    """Where a disk ignores case, a renamed file still answers to its old name."""
    spellings = {_folded(key): key for key in listed}

    def is_listed(key: str) -> bool:
        spelling = spellings.get(_folded(key))
        return spelling is not None and os.path.samefile(store.uri_of(key), store.uri_of(spelling))  # noqa: PTH121

    return [key for key in found if not is_listed(key)]


def _folded(key: str) -> str:
    return unicodedata.normalize("NFD", key).casefold()


def _without_folder_markers(store: Store, found: list[str], listed: Collection[str]) -> list[str]:
    """Some writers mark a folder with an empty object of its name, without the slash."""
    folders = {above for key in listed for above in folders_above(key)}
    return [key for key in found if key not in folders or store.entry(key).size]
