"""A store under a prefix of a bucket in S3 or OBS, with its listings and its lock."""

import os
import posixpath
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import copy_context
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kfvision.errors import InputError, KfvisionError, Unavailable
from kfvision.storage import s3_client
from kfvision.storage.parallel import PART_BYTES, PARTS_AT_ONCE, Part, in_order
from kfvision.storage.s3_bucket import Bucket, MultipartUpload, bucket_named
from kfvision.storage.s3_client import Answer
from kfvision.storage.store import DatedEntry, Entry, FolderFilter

EXPIRY_S = 30.0  # a lock's holder that has not renewed its claim for so long counts as dead


class _ListedObject(NamedTuple):
    key: str  # in the bucket
    size: int
    etag: str
    modified_at: str


class _PageStart(NamedTuple):
    after_key: str = ""
    token: str = ""


class _Page(NamedTuple):
    objects: list[_ListedObject]  # in the server's order, which on SeaweedFS is not that of the keys
    next_token: str  # empty if the server calls the listing complete


class S3Store:
    """Only `read_range`, `read_listed` and a sync use obstore. A fork of a process that has used it must use boto3."""

    is_local = False

    def __init__(self, scheme: str, bucket: str, path: str) -> None:
        self._scheme, self._bucket = scheme, bucket
        self._path = posixpath.normpath(f"/{path.lstrip('/')}").strip("/")
        self._prefix = f"{self._path}/" if self._path else ""
        self._reached: tuple[int, Bucket] | None = None  # with the id of the process, since a fork needs its own

    def __reduce__(self) -> tuple[object, ...]:
        return S3Store, (self._scheme, self._bucket, self._path)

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
        head = self.call("head_object", key)
        return entry_of(key, head["ContentLength"], head["ETag"])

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

    def walk_dated(self) -> Iterator[DatedEntry]:
        return (DatedEntry(one.key, one.size, datetime.fromisoformat(at).timestamp()) for one, at in self._objects())

    def read(self, key: str) -> bytes:
        return bytes(self.call("get_object", key)["Body"])

    def read_listed(self, entry: Entry) -> bytes | None:
        try:
            return bytes(self.get(entry)["Body"])
        except (FileNotFoundError, s3_client.ObjectChanged):
            return None

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        if not length:
            return bytearray()
        return bytearray(self.call("get_object", key, quick=True, Range=(offset, offset + length))["Body"])

    def read_part(self, entry: Entry, offset: int, length: int, quick: bool = False) -> Part:
        """Of the object as it was listed, or else ObjectChanged."""
        answer = self.call("get_object", entry.key, quick, Range=(offset, offset + length), needs_etag=True)
        self._check_unchanged(entry, answer["ETag"] if len(answer["Body"]) == length else "")
        return memoryview(answer["Body"])

    def chunks(self, entry: Entry) -> Iterator[Part]:
        def read(offset: int) -> Part:
            return self.read_part(entry, offset, min(PART_BYTES, entry.size - offset))

        return in_order(read, range(0, entry.size, PART_BYTES), PARTS_AT_ONCE)

    @contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
            path = Path(folder, posixpath.basename(key))
            with path.open("wb") as file:
                file.writelines(self.chunks(self.entry(key)))
            yield path

    def write(self, key: str, content: bytes) -> None:
        self.call("put_object", key, Body=content)

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        try:
            with tempfile.TemporaryDirectory(prefix="kfvision-") as folder:
                draft = Path(folder, "draft")
                yield draft
                self._upload(draft, key)
        except OSError as error:
            where = f"{self.uri_of(key)} cannot be written by way of {tempfile.gettempdir()}"
            raise KfvisionError(f"{where}: {error.strerror or error}.") from error

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.call("delete_object", key)

    def local_path(self, key: str) -> Path:
        raise InputError(f"{self.uri_of(key)} must be on a local disk. Give a folder.")

    def lock(self, key: str, on_wait: Callable[[], None] | None = None) -> AbstractContextManager[Callable[[], None]]:
        return _leased(self.child(key), on_wait)

    def address(self, key: str) -> tuple[Bucket, str]:
        if not self._reached or self._reached[0] != os.getpid():
            self._reached = os.getpid(), bucket_named(self._scheme, self._bucket)
        return self._reached[1], self._prefix + key

    def call(self, operation: str, key: str, quick: bool = False, **arguments: Any) -> Answer:
        bucket, whole_key = self.address(key)
        return bucket.call(operation, quick, Key=whole_key, **arguments)

    def get(self, entry: Entry, quick: bool = True) -> Answer:
        """The object as it was listed, or else ObjectChanged. obstore's answer does not say how it is encrypted."""
        answer = self.call("get_object", entry.key, quick)
        self._check_unchanged(entry, answer["ETag"])
        return answer

    def _check_unchanged(self, entry: Entry, etag: str) -> None:
        if etag.strip('"') != etag_in(entry):
            raise s3_client.ObjectChanged(f"{self.uri_of(entry.key)} changed while it was read. Try again.")

    def _upload(self, path: Path, key: str) -> None:
        size = path.stat().st_size
        if size <= PART_BYTES:
            self.write(key, path.read_bytes())
            return
        mark = {"upload": uuid.uuid4().hex}
        upload = MultipartUpload.begin(*self.address(key), mark)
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
        for one in _every_object(self._read_page, self._prefix, self.uri):
            key = one.key.removeprefix(self._prefix)
            if key and not key.endswith("/"):
                yield entry_of(key, one.size, one.etag), one.modified_at

    def _read_page(self, start: _PageStart) -> _Page:
        """It always asks for a full page: on some servers, emptied folders use up a small page."""
        bucket, prefix = self.address("")
        where: dict[str, Any] = {}
        if start.token:
            where["ContinuationToken"] = start.token
        elif start.after_key:
            where["StartAfter"] = start.after_key
        page = bucket.call("list_objects_v2", Prefix=prefix, MaxKeys=1000, **where)
        token = page.get("NextContinuationToken", "") if page.get("IsTruncated") else ""
        if page.get("IsTruncated") and not token:
            raise s3_client.not_s3(self.uri, bucket.settings)
        found = page.get("Contents", ())
        return _Page(
            [_ListedObject(o["Key"], o["Size"], o.get("ETag", ""), o.get("LastModified", "")) for o in found], token
        )


def entry_of(key: str, size: int, etag: str) -> Entry:
    return Entry(key, size, f"{size}:" + etag.strip('"'))


def etag_in(entry: Entry) -> str:
    return entry.signature.partition(":")[2]


def _every_object(read_page: Callable[[_PageStart], _Page], prefix: str, uri: str) -> Iterator[_ListedObject]:
    """Each object below the prefix, once, without trusting the server to say where the listing goes on or ends.

    Some servers give a continuation token that skips or repeats keys, and some call a listing complete too early. So
    each page is asked for by the last key of the one before, until that brings nothing new.
    """
    seen: set[str] = set()
    followed: set[str] = set()
    last_key, asked_after, page = prefix, None, read_page(_PageStart())
    while True:
        for one in page.objects:
            if one.key not in seen:
                seen.add(one.key)
                last_key = one.key
                yield one
        if last_key != asked_after:
            asked_after, following = last_key, read_page(_PageStart(after_key=last_key))
            is_gap = not following.objects and following.next_token
            if is_gap or any(one.key not in seen for one in following.objects):
                page = following
                continue
        # Only a token leads past an empty page, or on with a server that ignores the key and starts again.
        if not page.next_token:
            return
        if page.next_token in followed:
            raise KfvisionError(f"The server's listing of {uri} repeats itself and does not end. Upgrade the server.")
        followed.add(page.next_token)
        page = read_page(_PageStart(token=page.next_token))


@contextmanager
def _leased(claims: "S3Store", on_wait: Callable[[], None] | None) -> Iterator[Callable[[], None]]:
    """A lock that needs no conditional write, which some servers accept and ignore.

    Each contender writes a claim and then lists the claims. Of two at once, at least one sees the other and steps back.
    """
    mine, released, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def renew() -> None:
        while not lost.is_set() and not released.wait(EXPIRY_S / 6):
            with suppress(KfvisionError):
                if claims.exists(mine):
                    claims.write(mine, b"")
                else:
                    lost.set()

    def check_is_held() -> None:
        if lost.is_set():
            raise Unavailable(f"This run was silent for {EXPIRY_S:g} s, and another took {claims.uri}. Run it again.")

    renewing = threading.Thread(target=copy_context().run, args=(renew,), daemon=True)
    try:
        while not _claim(claims, mine):
            if on_wait:
                on_wait()
                on_wait = None
            time.sleep(random.uniform(0.1, EXPIRY_S / 10))
        renewing.start()
        yield check_is_held
    finally:
        released.set()
        if renewing.is_alive():
            renewing.join()
        with suppress(KfvisionError):  # then it expires
            claims.delete(mine)


def _claim(claims: "S3Store", mine: str) -> bool:
    claims.write(mine, b"")
    rivals = {claim.key: claim.modified_at for claim in claims.walk_dated()}
    now = rivals.pop(mine, 0)
    dead = [name for name, renewed_at in rivals.items() if now - renewed_at > EXPIRY_S]
    for name in dead:
        claims.delete(name)
    if now and len(dead) == len(rivals):
        return True
    claims.delete(mine)
    return False
