"""Every request to S3 or OBS. One that fails is tried again until the retry deadline."""

import errno
import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ConnectionClosedError,
    ReadTimeoutError,
    ResponseStreamingError,
)
from botocore.parsers import ResponseParserError
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential
from urllib3.exceptions import HTTPError

from kfvision.errors import BucketGone, InputError, KfvisionError, Unavailable, printable
from kfvision.storage import s3_client
from kfvision.storage.parallel import PART_BYTES, PARTS_AT_ONCE, Part, in_order
from kfvision.storage.retries import PATIENCE_VARIABLE, Attempts, BucketHealth, deadline_s
from kfvision.storage.s3_client import Answer, NotS3, S3Client, S3Settings, settings_state
from kfvision.storage.s3_obstore import ObstoreClient

_PAUSE = wait_random_exponential(multiplier=0.05, min=0.025, max=5)
_GIVE_ETAGS = ("get_object", "head_object", "put_object", "upload_part")
_AFTER_CONNECTING = (ConnectionClosedError, ReadTimeoutError, ResponseStreamingError, HTTPError)
_READS = ("get_object", "head_object", "list_objects_v2")

_making = threading.Lock()
_buckets: dict[tuple[str, str], tuple[object, "Bucket"]] = {}
_parents_buckets: list[object] = []

_MOST_PARTS = 10_000


class Bucket:
    def __init__(self, scheme: str, name: str) -> None:
        self._uri, self.settings = f"{scheme}://{name}", S3Settings(scheme, name)
        self.client, self._health = S3Client(self.settings), BucketHealth()
        self._obstore = ObstoreClient(self.settings, self.client)

    def call(self, operation: str, quick: bool = False, **arguments: Any) -> Answer:
        """An operation of boto3's client. A missing key becomes FileNotFoundError, as in a folder.

        With `quick`, obstore gets the first attempt.
        """
        began_at, attempts = time.monotonic(), Attempts(self._health)
        if quick and self._health.failing_since is None:
            answer = self._obstore.send(operation, arguments)
            if answer:
                self._health.note_answer()
                return answer
            if time.monotonic() - began_at > 1:  # the server was silent, which counts towards the deadline
                attempts.fail_since(began_at)
        uri = f"{self._uri}/{arguments.get('Key') or arguments.get('Prefix', '')}".removesuffix("/")
        if printable(uri) != uri:
            raise InputError(f"{printable(uri)} has a name that is not UTF-8, as a bucket needs. Rename it.")
        if arguments.get("Key") == "":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri)

        def give_up(state: RetryCallState) -> None:
            failure = state.outcome and state.outcome.exception()
            raise BucketGone(f"After {deadline_s():g} s of trying ({PATIENCE_VARIABLE}): {failure}")

        retrying = Retrying(
            retry=retry_if_exception(lambda error: type(error) is Unavailable),
            after=lambda _: attempts.fail(),
            stop=lambda _: attempts.is_last,
            wait=lambda state: min(_PAUSE(state), attempts.left_s()),
            retry_error_callback=give_up,
        )
        return retrying(self._try, operation, arguments, uri, attempts)

    def _try(self, operation: str, arguments: dict[str, Any], uri: str, attempts: Attempts) -> Answer:
        has_worked = self._health.has_worked
        timeout_s, signs = attempts.begin(), bool(self.client.keys())
        lacks_keys = not signs and not self.settings.is_anonymous
        if lacks_keys and operation not in _READS:  # the bucket of that name may be a stranger's
            raise self._without_keys(self._needs_keys(uri), attempts)
        try:
            answer = self._send(operation, arguments, timeout_s, signs)
        except ClientError as error:
            failure = s3_client.refusal(error, uri, self.settings, is_listing="Key" not in arguments)
            if lacks_keys and isinstance(failure, InputError):
                if isinstance(failure, s3_client.AccessRefused):
                    failure = self._needs_keys(uri, f" ({s3_client.answer_in(error)})")
                raise self._without_keys(failure, attempts) from None
            if type(failure) is not Unavailable:
                self._health.note_answer(has_worked=isinstance(failure, FileNotFoundError))
            raise failure from None
        except NotS3:
            raise s3_client.not_s3(uri, self.settings) from None
        except (BotoCoreError, ResponseParserError, HTTPError, OSError) as error:  # urllib3's come from a body
            failure = s3_client.no_answer(error, uri, self.settings, has_worked)
            # A server that has never answered is more likely a wrong setting than an outage.
            was_connected = isinstance(error, _AFTER_CONNECTING) or "EOF" in str(error)
            if type(failure) is Unavailable and not has_worked and attempts.count >= (6 if was_connected else 2):
                raise _NeverAnswered(failure) from None
            raise failure from None
        self._health.note_answer()
        return answer

    def _needs_keys(self, uri: str, answer: str = "") -> InputError:
        cause = f"{uri} needs credentials, and there are none{answer}."
        return InputError(f"{cause} Set {self.settings.keys_name}, or use a role.")

    def _without_keys(self, failure: InputError, attempts: Attempts) -> Exception:
        """It is the user's to mend only if a second look finds no keys either, and no earlier process had any."""
        have_come, health = self.client.look_again_for_keys(), self._health
        may_come = attempts.count < 2 or (health.has_worked and not health.has_worked_here)
        return Unavailable(str(failure)) if have_come or may_come else failure

    def _send(self, operation: str, arguments: dict[str, Any], timeout_s: float, signs: bool) -> Answer:
        is_head = operation == "head_object"
        try:
            answer = self.client.send(operation, arguments, timeout_s, signs)
        except ClientError as error:
            if s3_client.status_of(error) == 416:
                return {"Body": b""}
            if not is_head or s3_client.status_of(error) == 404 or s3_client.is_transient(error):
                raise
            return self._head_by_get(arguments, timeout_s, signs)  # a refused HEAD has no body to say why
        if operation in _GIVE_ETAGS and "ETag" not in answer:
            raise NotS3
        if is_head and "ContentLength" not in answer:
            return self._head_by_get(arguments, timeout_s, signs)
        return answer

    def _head_by_get(self, arguments: dict[str, Any], timeout_s: float, signs: bool) -> Answer:
        answer = self._send("get_object", arguments | {"Range": (0, 1)}, timeout_s, signs)
        if "ETag" not in answer:  # an empty object has no first byte
            answer = self._send("get_object", arguments, timeout_s, signs)
        size = answer.get("ContentRange", "").partition("/")[2] or answer.get("ContentLength", 0)
        return answer | {"ContentLength": int(size)}


class MultipartUpload:
    """A large object, sent in parts. An upload that was cut off can be resumed by its id."""

    def __init__(self, bucket: Bucket, key: str, upload_id: str, held: Mapping[int, str]) -> None:
        self._bucket, self._key, self.id, self._held = bucket, key, upload_id, held

    @classmethod
    def begin(cls, bucket: Bucket, key: str, metadata: Mapping[str, str]) -> "MultipartUpload":
        return cls(bucket, key, bucket.call("create_multipart_upload", Key=key, Metadata=metadata)["UploadId"], {})

    @classmethod
    def resume(cls, bucket: Bucket, key: str, upload_id: str) -> "MultipartUpload | None":
        """None if the server no longer has it."""
        held: dict[int, str] = {}
        while True:
            try:
                page = bucket.call("list_parts", Key=key, UploadId=upload_id, PartNumberMarker=max(held, default=0))
            except FileNotFoundError:
                return None
            held |= {one["PartNumber"]: one["ETag"] for one in page.get("Parts", ())}
            if not (page.get("IsTruncated") and page.get("Parts")):
                return cls(bucket, key, upload_id, held)

    def send(self, size: int, read: Callable[[int, int], Part], on_part: Callable[[bytes], None]) -> list[str]:
        """`read` takes an offset and a length, and `on_part` gets each part in order. Gives the parts' ETags."""
        part_bytes = max(PART_BYTES, math.ceil(size / _MOST_PARTS))

        def send_part(offset: int) -> tuple[str, bytes]:
            number, content = offset // part_bytes + 1, bytes(read(offset, min(part_bytes, size - offset)))
            etag = self._held.get(number)
            if not etag or etag.strip('"') != hashlib.md5(content, usedforsecurity=False).hexdigest():
                etag = self._call("upload_part", PartNumber=number, Body=content)["ETag"]
            return str(etag), content

        etags = []
        for etag, content in in_order(send_part, range(0, size, part_bytes), PARTS_AT_ONCE):
            etags.append(etag)
            on_part(content)
        return etags

    def complete(self, etags: list[str], own_mark: Mapping[str, str]) -> str:
        """Gives the object's ETag. `own_mark` is metadata that `begin` was given, and that tells this content."""
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        with suppress(FileNotFoundError):  # a first try went through, and its answer was lost
            etag = self._call("complete_multipart_upload", MultipartUpload={"Parts": parts}).get("ETag")
            if etag:
                return str(etag)
        with suppress(FileNotFoundError):
            head = self._bucket.call("head_object", Key=self._key)
            if own_mark.items() <= head["Metadata"].items():
                return str(head["ETag"])
        raise KfvisionError(f"The server has dropped the upload of {self._key}. Try again.")

    def abort(self) -> None:
        """Never after `complete` was tried: some servers then destroy the finished object."""
        with suppress(KfvisionError, FileNotFoundError):
            self._call("abort_multipart_upload")

    def _call(self, operation: str, **arguments: Any) -> Answer:
        return self._bucket.call(operation, Key=self._key, UploadId=self.id, **arguments)


def bucket_named(scheme: str, name: str) -> "Bucket":
    """The process shares one for each bucket, and makes it anew when the settings have changed."""
    state = settings_state()
    with _making:
        made_from, bucket = _buckets.get((scheme, name), (None, None))
        if bucket is None or made_from != state:
            bucket = Bucket(scheme, name)
            _buckets[scheme, name] = state, bucket
        return bucket


class _NeverAnswered(Unavailable):
    """Unlike an outage, it is not waited for."""


def _after_fork() -> None:
    """The parent's connections and locks are not even closed here, which could wait for one of its threads."""
    global _making, _buckets
    _parents_buckets.append(_buckets)
    _making, _buckets = threading.Lock(), {}


os.register_at_fork(after_in_child=_after_fork)
