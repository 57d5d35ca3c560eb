"""A store under a prefix of an S3 bucket."""

import base64
import hashlib
import posixpath
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError, IncompleteReadError, ReadTimeoutError, ResponseStreamingError

from kfvision.errors import InputError, KfvisionError
from kfvision.storage.lease import leased
from kfvision.storage.s3_client import client, explaining
from kfvision.storage.store import Entry, FolderFilter

_TRANSFERS = TransferConfig(preferred_transfer_client="classic")  # the other one drops a custom endpoint
_BODY_TRIES = 3  # botocore retries a request, but not a body that breaks off


class S3Store:
    is_local = False

    def __init__(self, bucket: str, path: str) -> None:
        self._bucket, self._path = bucket, posixpath.normpath(f"/{path.lstrip('/')}").strip("/")
        self._prefix = f"{self._path}/" if self._path else ""

    @classmethod
    def at(cls, address: str) -> "S3Store":
        bucket, _, path = address.partition("/")
        if not bucket or "@" in bucket or ":" in bucket:
            raise InputError(
                "An s3:// address starts with the bucket alone: s3://BUCKET/FOLDER. "
                "The server and the keys go into AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return cls(bucket, path)

    @property
    def uri(self) -> str:
        return f"s3://{self._bucket}/{self._path}".removesuffix("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    def parent(self) -> "S3Store":
        return self.child("..")

    def child(self, key: str) -> "S3Store":
        return S3Store(self._bucket, self._prefix + key)

    def uri_of(self, key: str) -> str:
        return f"{self.uri}/{key}"

    def exists(self, key: str) -> bool:
        try:
            return bool(key and self.entry(key))
        except FileNotFoundError:
            return False

    def entry(self, key: str) -> Entry:
        with explaining(self.uri_of(key)):
            head = client().head_object(**self._address(key))
        return _entry(key, head["ContentLength"], head["ETag"])

    def is_folder(self) -> bool:
        return next(self._objects(page_size=1), None) is not None

    def walk(self, skip_folder: FolderFilter | None = None) -> Iterator[Entry]:
        # A key that ends in a slash is a console's picture of a folder.
        files = {key: _entry(key, one["Size"], one["ETag"]) for key, one in self._objects() if key[-1:] not in "/"}

        @cache
        def is_skipped(folder: str) -> bool:
            if not folder or not skip_folder:
                return False
            return is_skipped(folder.rpartition("/")[0]) or skip_folder(
                folder, lambda name: f"{folder}/{name}" in files
            )

        return (entry for key, entry in files.items() if not is_skipped(key.rpartition("/")[0]))

    def modified_times(self) -> dict[str, float]:
        """By the server's clock."""
        return {key: one["LastModified"].timestamp() for key, one in self._objects()}

    def read(self, key: str) -> bytes:
        return self._get(key)

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        return bytearray(self._get(key, Range=f"bytes={offset}-{offset + length - 1}") if length else b"")

    @contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
            path = Path(folder, posixpath.basename(key))
            with explaining(self.uri_of(key)):
                client().download_file(self._bucket, self._prefix + key, str(path), Config=_TRANSFERS)
            yield path

    def write(self, key: str, content: bytes) -> None:
        digest = base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()
        with explaining(self.uri_of(key)):
            client().put_object(**self._address(key), Body=content, ContentMD5=digest)

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        try:
            with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
                yield (draft := Path(folder, "draft"))
                with draft.open("rb") as file, explaining(self.uri_of(key)):
                    client().upload_fileobj(file, self._bucket, self._prefix + key, Config=_TRANSFERS)
        except OSError as error:
            where = f"{self.uri_of(key)} cannot be written by way of {tempfile.gettempdir()}"
            raise KfvisionError(f"{where}: {error.strerror or error}.") from error

    def delete(self, key: str) -> None:
        with explaining(self.uri_of(key)):
            client().delete_object(**self._address(key))

    def local_path(self, key: str) -> Path:
        raise InputError(f"{self.uri_of(key)} must be on a local disk. Give a folder.")

    def lock(self, key: str, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[Callable[[], None]]:
        return leased(self.child(key), on_wait)

    def _address(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _objects(self, page_size: int = 1000) -> Iterator[tuple[str, dict[str, Any]]]:
        with explaining(self.uri):
            lister = client().get_paginator("list_objects_v2")
            for page in lister.paginate(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=page_size):
                yield from ((one["Key"].removeprefix(self._prefix), one) for one in page.get("Contents", ()))

    def _get(self, key: str, tries: int = _BODY_TRIES, **options: str) -> bytes:
        with explaining(self.uri_of(key)):
            try:
                content: bytes = client().get_object(**self._address(key), **options)["Body"].read()
            except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                if tries == 1:
                    raise
                return self._get(key, tries - 1, **options)
            except ClientError as error:
                if error.response["Error"]["Code"] != "InvalidRange":
                    raise
                return b""
            return content


def _entry(key: str, size: int, etag: str) -> Entry:
    return Entry(key, size, f"{size}:{etag}")
