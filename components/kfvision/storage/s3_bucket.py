"""Every request to S3 or OBS: it is signed, sent and retried, and its failure is put into words.

boto3's client is passed over: it costs ten times the CPU for a small object, and does not retry a body that breaks off.
"""

import base64
import errno
import hashlib
import itertools
import os
import random
import ssl
import threading
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

from kfvision.errors import BucketGone, InputError, Unavailable, without_secrets
from kfvision.storage.connections import ConnectionLost, Connections
from kfvision.storage.patience import PATIENCE_VARIABLE, Health, Tries, patience_s
from kfvision.storage.s3_service import SETTINGS, Service
from kfvision.storage.s3_signature import signed

_LONGEST_PAUSE_S = 5
_PASSING_CODES = (
    "RequestTimeout",
    "SlowDown",
    "InternalError",
    "BadDigest",
    "IncompleteBody",
    "XAmzContentSHA256Mismatch",
)
_making = threading.Lock()


class ObjectChanged(Unavailable):
    """Between two of its parts."""


class ObjectArchived(InputError):
    """Other objects can still be read."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]  # their names in lower case
    body: bytes

    def xml(self) -> ElementTree.Element:
        """Without namespaces. It is empty if the body is no XML."""
        try:
            root = ElementTree.fromstring(self.body.lstrip())
        except ElementTree.ParseError:
            return ElementTree.Element("")
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]
        return root


def bucket_named(scheme: str, name: str) -> "Bucket":
    settings = tuple(map(os.environ.get, SETTINGS))
    with _making:
        return _bucket(scheme, name, os.getpid(), settings)  # a forked process must not share connections


@lru_cache(maxsize=8)
def _bucket(scheme: str, name: str, *_: object) -> "Bucket":
    return Bucket(scheme, name)


class Bucket:
    def __init__(self, scheme: str, name: str) -> None:
        self._uri, self._name, self._service = f"{scheme}://{name}", name, Service(scheme)
        self._region = self._service.region
        self.url = self._service.url_of(name, self._region)
        self._http = Connections(self.url, self._service.ca_bundle)
        self._health = Health()

    def request(
        self,
        method: str,
        key: str = "",
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
    ) -> Reply:
        """A missing key becomes FileNotFoundError, as in a folder. No request needs a checksum in a trailer."""
        uri = f"{self._uri}/{key or (query or {}).get('prefix', '')}".removesuffix("/")
        try:
            pairs = (f"{name}={quote(value, '~')}" for name, value in sorted((query or {}).items()))
            target = f"/{quote(key, '/~')}?{'&'.join(pairs)}"
        except UnicodeEncodeError:
            raise InputError(f"{uri} has a name that is not UTF-8, as a bucket needs. Rename it.") from None
        if body:
            digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
            headers = {**(headers or {}), "content-md5": digest}
        tries = Tries(self._health)
        for attempt in itertools.count():
            try:
                reply = self._send(method, target.removesuffix("?"), headers, body, uri, tries.begin())
            except OSError as error:
                failure = self._connection_failure(error, uri, attempt)
            else:
                # The end of a multipart upload can fail after its status line has gone out.
                if reply.status < 300 and not (method == "POST" and reply.xml().tag == "Error"):
                    if key and not query and method != "DELETE" and "etag" not in reply.headers:
                        raise self.not_s3(uri)
                    self._health.note_answer()
                    return reply
                if reply.status == 416:
                    return reply._replace(body=b"")
                if attempt < 2 and self._follows_to_its_region(reply):
                    continue
                failure = self._refusal(reply, uri, is_listing=not key)
            if type(failure) is not Unavailable:
                raise failure
            tries.fail()
            if tries.is_last:
                break
            pause_s = random.uniform(0.5, 1) * min(_LONGEST_PAUSE_S, 0.05 * 2 ** min(attempt, 10))
            time.sleep(min(pause_s, tries.left_s()))
        raise BucketGone(f"After {patience_s():g} s of trying ({PATIENCE_VARIABLE}): {failure}")

    def not_s3(self, uri: str) -> InputError:
        server = without_secrets(self.url)
        return InputError(f"{uri} cannot be used: {server} is no S3 server. Check {self._service.endpoint_setting}.")

    def _send(
        self, method: str, target: str, headers: Mapping[str, str] | None, body: bytes, uri: str, silence_s: float
    ) -> Reply:
        http, keys = self._http, self._service.credentials(uri)
        headers = signed(method, http.path + target, {**(headers or {}), "host": http.host}, keys, self._region)
        return Reply(*http.exchange(method, http.path + target, headers, body, silence_s))

    def _follows_to_its_region(self, reply: Reply) -> bool:
        if reply.status not in (301, 307, 400):
            return False
        region = reply.headers.get("x-amz-bucket-region") or reply.xml().findtext("Region")
        if region:
            with _making:
                if region != self._region:
                    self.url, self._region = self._service.url_of(self._name, region), region
                    self._http = Connections(self.url, self._service.ca_bundle)
        return bool(region)

    def _connection_failure(self, error: Exception, uri: str, attempt: int) -> Exception:
        """A server that has never answered is more likely a wrong setting than an outage, so that is raised at once."""
        cause = without_secrets(f"{uri} cannot be reached at {self.url}: {str(error).rstrip('.')}.")
        if self._health.has_worked:
            return Unavailable(f"{cause} Run again when the server is back.")
        failure = Unavailable(f"{cause} Check {self._service.endpoint_setting}.")
        if isinstance(error, ssl.SSLError) and "EOF" not in str(error):
            raise InputError(f"{cause} Check the scheme, or set AWS_CA_BUNDLE (on a cluster, privateCa).") from None
        if attempt >= (5 if isinstance(error, ConnectionLost | ssl.SSLError) else 1):
            raise failure from None
        return failure

    def _refusal(self, reply: Reply, uri: str, is_listing: bool) -> Exception:
        status, code = reply.status, reply.xml().findtext("Code")
        request = reply.headers.get("x-amz-request-id") or reply.headers.get("x-obs-request-id") or "unknown"
        answer, endpoint = f"{code or 'no code'}, status {status}, request {request}", self._service.endpoint_setting
        if status >= 500 or status in (200, 408, 429) or code in _PASSING_CODES:
            return Unavailable(f"The server failed on {uri} ({answer}). Try again when it is well.")
        if code == "NoSuchBucket":
            return InputError(f"The bucket of {uri} does not exist. Create it, or check its name and {endpoint}.")
        if is_listing and (status == 404 or not code):
            return self.not_s3(uri)
        if status == 404:
            self._health.note_answer()
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri)
        if code == "InvalidObjectState":
            return ObjectArchived(f"{uri} is in the archive tier ({answer}). Restore it.")
        remedy = {
            "RequestTimeTooSkewed": "Set this machine's clock.",
            "VirtualHostDomainRequired": "Write the address as obs://, and leave KFVISION_S3_ADDRESSING unset.",
        }.get(code or "")
        if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
            remedy = remedy or f"Check {self._service.keys_setting}, and the bucket's policy."
            return InputError(f"Access to {uri} is refused ({answer}). {remedy}")
        return InputError(f"The server refuses {uri} ({answer}). {remedy or f'Check the name and {endpoint}.'}")
