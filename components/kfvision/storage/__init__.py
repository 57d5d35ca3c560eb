"""Folders, and buckets in S3 or OBS, behind one interface."""

import os
import re
from pathlib import Path
from urllib.parse import unquote_to_bytes

from kfvision.errors import InputError
from kfvision.storage.folder import FolderStore
from kfvision.storage.store import Entry, Store

__all__ = ["Entry", "Store", "open_file", "open_store"]

BUCKET_SCHEMES = ("s3://", "obs://")


def open_store(uri: str) -> Store:
    """The store at a folder's path, or a `file://`, `s3://` or `obs://` URI. Nothing is read or created yet."""
    if not uri:
        raise InputError("A path is empty. Name a folder; '.' is the current one.")
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", uri)
    if scheme is None:
        return FolderStore(Path(os.path.expanduser(uri)))  # noqa: PTH111 (Path.expanduser raises on a name like '~old')
    if scheme[1].lower() == "file":
        return FolderStore(Path(os.fsdecode(unquote_to_bytes(uri[scheme.end() :].removeprefix("localhost")))))
    if scheme[0].lower() in BUCKET_SCHEMES:
        from kfvision.storage.s3 import S3Store

        return S3Store.at(scheme[1].lower(), uri[scheme.end() :])
    raise InputError(f"{scheme[0]} addresses are not supported. Give a local path, s3://BUCKET/FOLDER or obs://….")


def open_file(uri: str) -> tuple[Store, str]:
    """The store that holds one file, and the file's key in it."""
    store = open_store(uri)
    return store.parent(), store.name
