"""A store under a prefix of a bucket in S3 or OBS."""

import os
import posixpath
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from urllib.parse import unquote_plus

from kfvision.errors import InputError, KfvisionError
from kfvision.storage import s3_multipart
from kfvision.storage.lease import leased
from kfvision.storage.listing import Listed, Page, Start, every_object
from kfvision.storage.parallel import PART_BYTES, PARTS_AT_ONCE, in_order
from kfvision.storage.s3_bucket import Bucket, ObjectChanged, Reply, bucket_named
from kfvision.storage.store import Dated, Entry, FolderFilter


class S3Store:
    is_local = False

    def __init__(self, scheme: str, bucket: str, path: str) -> None:
        self._scheme, self._bucket = scheme, bucket
        self._path = posixpath.normpath(f"/{path.lstrip('/')}").strip("/")
        self._prefix = f"{self._path}/" if self._path else ""

    @classmethod
    def at(cls, scheme: str, address: str) -> "S3Store":
        bucket, _, path = address.partition("/")
        if not bucket or "@" in bucket or ":" in bucket:
            raise InputError(
                f"An {scheme}:// address starts with the bucket alone: {scheme}://BUCKET/FOLDER. "
                "The server and the keys go into AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return cls(scheme, bucket, path)

    @property
    def uri(self) -> str:
        return f"{self._scheme}://{self._bucket}/{self._path}".removesuffix("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    def parent(self) -> "S3Store":
        return self.child("..")

    def child(self, key: str) -> "S3Store":
        return S3Store(self._scheme, self._bucket, self._prefix + key)

    def uri_of(self, key: str) -> str:
        return f"{self.uri}/{key}"

    def exists(self, key: str) -> bool:
        try:
            return bool(key and self.entry(key))
        except FileNotFoundError:
            return False

    def entry(self, key: str) -> Entry:
        headers = self.request("HEAD", key).headers
        return entry_of(key, int(headers["content-length"]), headers["etag"])

    def is_folder(self) -> bool:
        return next(self._objects(), None) is not None

    def walk(self, skip_folder: FolderFilter | None = None) -> Iterator[Entry]:
        files = {entry.key: entry for entry, _ in self._objects()}

        @cache
        def is_skipped(folder: str) -> bool:
            if not folder or not skip_folder:
                return False
            return is_skipped(folder.rpartition("/")[0]) or skip_folder(
                folder, lambda name: f"{folder}/{name}" in files
            )

        return (entry for key, entry in files.items() if not is_skipped(key.rpartition("/")[0]))

    def walk_dated(self) -> Iterator[Dated]:
        return (Dated(one.key, one.size, datetime.fromisoformat(at).timestamp()) for one, at in self._objects())

    def read(self, key: str) -> bytes:
        return self.request("GET", key).body

    def read_listed(self, entry: Entry) -> bytes | None:
        with suppress(FileNotFoundError):
            reply = self.request("GET", entry.key)
            if entry_of(entry.key, len(reply.body), reply.headers["etag"]) == entry:
                return reply.body
        return None

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        return bytearray(self.request("GET", key, range_of(offset, length)).body if length else b"")

    def read_part(self, entry: Entry, offset: int, length: int) -> bytes:
        """Of the object as it was listed, or else ObjectChanged."""
        reply = self.request("GET", entry.key, range_of(offset, length))
        if etag_in(entry) != reply.headers.get("etag", "").strip('"') or len(reply.body) != length:
            raise ObjectChanged(f"{self.uri_of(entry.key)} changed while it was read. Try again.")
        return reply.body

    def chunks(self, entry: Entry) -> Iterator[bytes]:
        def read(offset: int) -> bytes:
            return self.read_part(entry, offset, min(PART_BYTES, entry.size - offset))

        return in_order(read, range(0, entry.size, PART_BYTES), PARTS_AT_ONCE)

    @contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
            with (path := Path(folder, posixpath.basename(key))).open("wb") as file:
                file.writelines(self.chunks(self.entry(key)))
            yield path

    def write(self, key: str, content: bytes) -> None:
        self.request("PUT", key, body=content)

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        try:
            with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
                yield (draft := Path(folder, "draft"))
                self._upload(draft, key)
        except OSError as error:
            where = f"{self.uri_of(key)} cannot be written by way of {tempfile.gettempdir()}"
            raise KfvisionError(f"{where}: {error.strerror or error}.") from error

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.request("DELETE", key)

    def local_path(self, key: str) -> Path:
        raise InputError(f"{self.uri_of(key)} must be on a local disk. Give a folder.")

    def lock(self, key: str, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[Callable[[], None]]:
        return leased(self.child(key), on_wait)

    def address(self, key: str) -> tuple[Bucket, str]:
        return bucket_named(self._scheme, self._bucket), self._prefix + key

    def request(self, method: str, key: str, headers: dict[str, str] | None = None, body: bytes = b"") -> Reply:
        bucket, whole_key = self.address(key)
        return bucket.request(method, whole_key, headers=headers, body=body)

    def _upload(self, path: Path, key: str) -> None:
        if (size := path.stat().st_size) <= PART_BYTES:
            self.write(key, path.read_bytes())
            return
        mark = {"x-amz-meta-upload": uuid.uuid4().hex}
        upload = s3_multipart.Upload.begin(*self.address(key), mark)
        try:
            with path.open("rb") as file:
                etags = upload.send(
                    size, lambda offset, length: os.pread(file.fileno(), length, offset), lambda _: None
                )
        except BaseException:
            upload.abort()
            raise
        upload.complete(etags, mark)

    def _objects(self) -> Iterator[tuple[Entry, str]]:
        """With the time of each. A key that ends in a slash is a console's picture of a folder, and is left out."""
        for one in every_object(self._read_page, self._prefix, self.uri):
            key = one.key.removeprefix(self._prefix)
            if key[-1:] not in "/":
                yield entry_of(key, one.size, one.etag), one.modified_at

    def _read_page(self, start: Start) -> Page:
        """Always a whole one: on some servers, emptied folders use up a small page."""
        bucket, prefix = self.address("")
        query = {"list-type": "2", "prefix": prefix, "max-keys": "1000", "encoding-type": "url"}
        if start.token:
            query["continuation-token"] = start.token
        elif start.after_key:
            query["start-after"] = start.after_key
        page = bucket.request("GET", query=query).xml()
        token, is_cut = page.findtext("NextContinuationToken", ""), page.findtext("IsTruncated") == "true"
        if page.tag != "ListBucketResult" or (is_cut and not token):
            raise bucket.not_s3(self.uri)
        decode = unquote_plus if page.findtext("EncodingType") == "url" else str
        objects = [
            Listed(
                decode(one.findtext("Key", "")),
                int(one.findtext("Size", "")),
                one.findtext("ETag", ""),
                one.findtext("LastModified", ""),
            )
            for one in page.iter("Contents")
        ]
        return Page(objects, token if is_cut else "")


def entry_of(key: str, size: int, etag: str) -> Entry:
    return Entry(key, size, f"{size}:" + etag.strip('"'))


def etag_in(entry: Entry) -> str:
    return entry.signature.partition(":")[2]


def range_of(offset: int, length: int) -> dict[str, str]:
    return {"range": f"bytes={offset}-{offset + length - 1}"}
