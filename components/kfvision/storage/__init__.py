"""Folders and S3 buckets, behind one interface."""

import os
import re
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from kfvision.errors import InputError
from kfvision.storage.folder import FolderStore
from kfvision.storage.store import Entry, Store

__all__ = ["Entry", "Store", "open_file", "open_store"]

QUOTED_S3 = "s3+quoted"  # with percent escapes, which s3:// does not have


def open_store(uri: str) -> Store:
    """The store at a folder's path, or a `file://` or `s3://` URI. Nothing is read or created yet."""
    if not uri:
        raise InputError("A path is empty. Name a folder; '.' is the current one.")
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", uri)
    if scheme is None:
        return FolderStore(Path(os.path.expanduser(uri)))  # noqa: PTH111 (Path.expanduser raises on a name like '~old')
    if scheme[1].lower() == "file":
        return FolderStore(Path(os.fsdecode(unquote_to_bytes(uri[scheme.end() :].removeprefix("localhost")))))
    if scheme[1].lower() in ("s3", QUOTED_S3):
        from kfvision.storage.s3 import S3Store

        address = uri[scheme.end() :]
        return S3Store.at(unquote(address) if scheme[1] == QUOTED_S3 else address)
    raise InputError(f"{scheme[0]} addresses are not supported. Give a local path, or s3://BUCKET/FOLDER.")


def open_file(uri: str) -> tuple[Store, str]:
    """The store that holds one file, and the file's key in it."""
    store = open_store(uri)
    return store.parent(), store.name
