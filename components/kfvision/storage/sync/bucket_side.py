"""A prefix in S3 or OBS as the source or the target of a sync."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.storage import Entry
from kfvision.storage.listing import MOST_KEY_BYTES, fits_bucket
from kfvision.storage.parallel import Part
from kfvision.storage.s3 import S3Store, entry_of, etag_in
from kfvision.storage.s3_bucket import MultipartUpload
from kfvision.storage.s3_client import ObjectArchived, ObjectChanged
from kfvision.storage.store import folders_above
from kfvision.storage.sync.sides import (
    SHA256_MARK,
    ChecksumMismatch,
    Checksums,
    FileChanged,
    FileFault,
    LargeCopy,
    Side,
)

_UPLOADING = "upload:"
_MOST_QUICK_BYTES = 2**20  # of an upload. Above this, hashing costs more than boto3


class BucketSide:
    def __init__(self, store: S3Store) -> None:
        self._store, self._has_opaque_etags = store, False

    def list(self, as_target: bool) -> dict[str, Entry]:
        """Some writers mark a folder with an empty object of its name, without the slash."""
        entries = {entry.key: entry for entry in self._store.walk()}
        folders = {
            above for folder in {key[: key.rfind("/") + 1] for key in entries} for above in folders_above(folder)
        }
        return {key: entry for key, entry in entries.items() if entry.size or key not in folders}

    def entry(self, key: str) -> Entry:
        return self._store.entry(key)

    def read(self, entry: Entry, again: bool) -> tuple[bytes, Checksums]:
        """Only boto3 tells that an ETag is no MD5. From then on, each read by obstore would be made twice."""
        with _reading():
            answer = self._store.get(entry, quick=not again and not self._has_opaque_etags)
        expected = Checksums.from_answer(answer)
        self._has_opaque_etags |= again and not expected.etag and not expected.sha256
        return answer["Body"], self._with_part_size(entry, expected)

    def read_part(self, entry: Entry, offset: int, length: int) -> Part:
        with _reading():
            return self._store.read_part(entry, offset, length, quick=True)

    def expected(self, entry: Entry) -> Checksums:
        with _reading():
            return self._with_part_size(entry, Checksums.from_answer(self._store.call("head_object", entry.key)))

    def sha256(self, entry: Entry, trusts_mark: bool = False) -> str:
        with _reading():
            metadata = self._store.call("head_object", entry.key)["Metadata"] if trusts_mark else {}
            if metadata.get(SHA256_MARK):
                return str(metadata[SHA256_MARK])
            digest = hashlib.sha256()
            for content in self._store.chunks(entry):
                digest.update(content)
        return digest.hexdigest()

    def md5(self, entry: Entry) -> str:
        return etag_in(entry)

    def write(self, key: str, content: bytes, sha256: str) -> str:
        self._check_name(key)
        answer = self._store.call(
            "put_object", key, len(content) <= _MOST_QUICK_BYTES, Body=content, Metadata={SHA256_MARK: sha256}
        )
        return entry_of(key, len(content), answer["ETag"]).signature

    def write_large(self, key: str, source: Side, entry: Entry, large: LargeCopy) -> str:
        self._check_name(key)
        mark = {SHA256_MARK: large.sha256} if large.sha256 else {"upload": content_id(entry)}
        began_with, state = large.journal.get(key)
        upload = None
        if state.startswith(_UPLOADING):
            upload = MultipartUpload.resume(*self._store.address(key), state.removeprefix(_UPLOADING))
            if upload and began_with != entry.signature:
                upload.abort()
                upload = None
        upload = upload or MultipartUpload.begin(*self._store.address(key), mark)
        large.journal.set(key, entry.signature, _UPLOADING + upload.id)
        try:
            etags = upload.send(entry.size, partial(source.read_part, entry), large.on_part)
            large.finish()
        except (ChecksumMismatch, FileChanged, FileFault):
            upload.abort()
            raise
        large.journal.forget(key)  # from here on, it must never be aborted
        return entry_of(key, entry.size, upload.complete(etags, mark)).signature

    def flush(self, keys: Iterable[str]) -> None:
        """A server has stored an object by the time it answers."""

    def delete(self, entry: Entry) -> None:
        self._store.delete(entry.key)

    def _with_part_size(self, entry: Entry, expected: Checksums) -> Checksums:
        if "-" not in expected.etag:
            return expected
        with suppress(InputError, FileNotFoundError):  # not every server knows this request
            # To a HEAD, SeaweedFS gives the size of the whole.
            size = self._store.call("get_object", entry.key, PartNumber=1).get("ContentLength", entry.size)
            if size < entry.size or expected.etag.endswith("-1"):
                return expected._replace(part_bytes=size)
        return Checksums()

    def _check_name(self, key: str) -> None:
        if not fits_bucket(self._store.address(key)[1]):
            raise FileFault(f"a bucket takes only names of up to {MOST_KEY_BYTES} bytes of UTF-8. Rename it")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ObjectChanged):
        raise FileChanged from None
    except ObjectArchived:
        raise FileFault("it is in the archive tier. Restore it, or exclude it") from None
