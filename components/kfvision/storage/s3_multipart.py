"""A large object, sent in parts. An upload that was cut off can be taken up by its id."""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from xml.sax.saxutils import escape

from kfvision.errors import KfvisionError
from kfvision.storage.parallel import PART_BYTES, PARTS_AT_ONCE, in_order
from kfvision.storage.s3_bucket import Bucket

_MOST_PARTS = 10_000


class Upload:
    def __init__(self, bucket: Bucket, key: str, upload_id: str, held: Mapping[int, str]) -> None:
        self._bucket, self._key, self.id, self._held = bucket, key, upload_id, held

    @classmethod
    def begin(cls, bucket: Bucket, key: str, headers: Mapping[str, str] | None = None) -> "Upload":
        reply = bucket.request("POST", key, {"uploads": ""}, headers)
        return cls(bucket, key, reply.xml().findtext("UploadId", ""), {})

    @classmethod
    def take_up(cls, bucket: Bucket, key: str, upload_id: str) -> "Upload | None":
        """None if the server no longer has it."""
        held: dict[int, str] = {}
        with suppress(FileNotFoundError):
            while True:
                query = {"uploadId": upload_id, "part-number-marker": str(max(held, default=0))}
                page = bucket.request("GET", key, query).xml()
                held |= {int(one.findtext("PartNumber", "")): one.findtext("ETag", "") for one in page.iter("Part")}
                if page.findtext("IsTruncated") != "true" or page.find("Part") is None:
                    return cls(bucket, key, upload_id, held)
        return None

    def send(self, size: int, read: Callable[[int, int], bytes], on_part: Callable[[bytes], None]) -> list[str]:
        """`read` takes an offset and a length, and `on_part` gets each part in order. Gives the parts' ETags."""
        part_bytes = max(PART_BYTES, math.ceil(size / _MOST_PARTS))

        def send_part(offset: int) -> tuple[str, bytes]:
            number, content = offset // part_bytes + 1, read(offset, min(part_bytes, size - offset))
            etag = self._held.get(number)
            if not etag or etag.strip('"') != hashlib.md5(content, usedforsecurity=False).hexdigest():
                query = {"partNumber": str(number), "uploadId": self.id}
                etag = self._bucket.request("PUT", self._key, query, body=content).headers["etag"]
            return etag, content

        etags = []
        for etag, content in in_order(send_part, range(0, size, part_bytes), PARTS_AT_ONCE):
            etags.append(etag)
            on_part(content)
        return etags

    def complete(self, etags: list[str], own_mark: Mapping[str, str]) -> str:
        """Gives the object's ETag. `own_mark` is metadata that `begin` was given, and that tells this content."""
        parts = (
            f"<Part><PartNumber>{n}</PartNumber><ETag>{escape(tag)}</ETag></Part>" for n, tag in enumerate(etags, 1)
        )
        body = f"<CompleteMultipartUpload>{''.join(parts)}</CompleteMultipartUpload>".encode()
        with suppress(FileNotFoundError):  # a first try went through, and its answer was lost
            if etag := self._bucket.request("POST", self._key, {"uploadId": self.id}, body=body).xml().findtext("ETag"):
                return etag
        with suppress(FileNotFoundError):
            headers = self._bucket.request("HEAD", self._key).headers
            if all(headers.get(name) == value for name, value in own_mark.items()):
                return headers["etag"]
        raise KfvisionError(f"The server has dropped the upload of {self._key}. Try again.")

    def abort(self) -> None:
        """Never after `complete` was tried: some servers then destroy the finished object."""
        with suppress(KfvisionError, FileNotFoundError):
            self._bucket.request("DELETE", self._key, {"uploadId": self.id})
