"""obstore, for the reads and writes that come by the thousand. It needs a tenth of boto3's CPU for a small one.

It gets one try at a request. Whatever it cannot do, for any reason, is left to boto3, so errors are boto3's alone.
"""

import hashlib
import os
import re
import sys
import threading
import time
import urllib.request
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import certifi

from kfvision.storage.retries import first_timeout_s
from kfvision.storage.s3_client import CONNECTING_S, Answer, S3Client, S3Settings

if TYPE_CHECKING:
    from obstore.store import S3Store


# obstore refuses such a key, or strips a slash and so names another object.
_UNNAMEABLE = re.compile(r"[\x00-\x1f\x7f]|(^|/)\.{0,2}(/|\Z)")
# Where it always fails, as at writing under Object Lock, each request would otherwise be sent twice.
_FAILURES_IN_A_ROW, _REST_S = 8, 10

_lacks_threads = False


class ObstoreClient:
    def __init__(self, settings: S3Settings, client: S3Client) -> None:
        self._settings, self._client, self._making = settings, client, threading.Lock()
        self._stores: dict[tuple[str, bool], S3Store] = {}  # by region, and by whether it signs
        self._failures, self._rests_until = 0, 0.0

    def send(self, operation: str, arguments: dict[str, Any]) -> Answer | None:
        """As boto3 would answer, or None if it has to do it."""
        if _lacks_threads or _UNNAMEABLE.search(arguments["Key"]) or time.monotonic() < self._rests_until:
            return None
        if operation == "put_object" and not self._client.etags_are_md5:  # so boto3 makes the first write
            return None
        request: Callable[..., Answer | None] = _put if operation == "put_object" else _get
        try:
            answer = request(self._store(), **arguments)
        except Exception:  # boto3 will meet the same fault, and say what it is
            answer = None
        if answer:
            self._failures = 0
            return answer
        self._failures += 1
        if self._failures >= _FAILURES_IN_A_ROW:
            self._failures, self._rests_until = 0, time.monotonic() + _REST_S
        return None

    def _store(self) -> "S3Store":
        region = self._client.region
        if (region, True) in self._stores:  # asking for the keys would take a lock that all threads share
            return self._stores[region, True]
        signs = bool(self._client.keys())
        with self._making:
            if (region, signs) not in self._stores:
                self._stores[region, signs] = self._new_store(region, signs)
            return self._stores[region, signs]

    def _new_store(self, region: str, signs: bool) -> "S3Store":
        """It reads AWS_* variables in its own way, so it is told all that boto3 has found."""
        from obstore.store import S3Store

        settings, url = self._settings, self._client.url
        config: Any = {
            "endpoint": url,
            "aws_endpoint_url_s3": url,
            "virtual_hosted_style_request": True,  # which means that the address already names the bucket
            "region": region,
            "skip_signature": not signs,
            "request_payer": settings.requester_pays,
            "unsigned_payload": False,  # it sends no MD5, so the server checks this SHA-256
        }
        if settings.encryption:
            config["server_side_encryption"] = settings.encryption
        if settings.kms_key:
            config["sse_kms_key_id"] = settings.kms_key
        return S3Store(
            settings.bucket,
            config=config,
            client_options=self._connection_options(url),
            retry_config={"max_retries": 0},
            credential_provider=self._credential,  # always, or it would ask the instance's metadata service
        )

    def _connection_options(self, url: str) -> Any:
        server = urlsplit(url)
        options = {
            "allow_http": True,
            "connect_timeout": timedelta(seconds=CONNECTING_S),
            "read_timeout": timedelta(seconds=first_timeout_s()),
            "timeout": "1h",
            "pool_idle_timeout": "4s",  # servers hang up after 5 s or more
            "disable_system_certificates": True,
        }
        if server.scheme == "https":
            options["root_certificate"] = Path(self._client.ca_bundle or certifi.where()).read_text()
        # Only a proxy of its own keeps it from ALL_PROXY, which boto3 does not read.
        proxy = None if urllib.request.proxy_bypass(server.netloc) else urllib.request.getproxies().get(server.scheme)
        if proxy:
            return options | {"proxy_url": proxy if "://" in proxy else f"http://{proxy}"}
        return options | {"proxy_url": f"{server.scheme}://{server.netloc}", "proxy_excludes": server.hostname}

    def _credential(self) -> Any:
        """obstore asks again five minutes before the time that it is given. boto3 renews keys ten minutes early."""
        keys, ends_at = self._client.keys(), datetime.now(UTC) + timedelta(minutes=6)
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": ends_at,
        }


def _get(store: "S3Store", Key: str, Range: tuple[int, int] | None = None, needs_etag: bool = False) -> Answer | None:
    """The Body of a range is obstore's own buffer, since a copy would cost about as much as the read."""
    if Range and not needs_etag:
        return {"Body": store.get_range(Key, start=Range[0], end=Range[1])}
    result = store.get(Key, options={"range": Range} if Range else None)
    etag = result.meta["e_tag"]
    body = memoryview(result.bytes()) if Range else bytes(result.bytes())
    return {"Body": body, "ETag": etag, "Metadata": result.attributes} if etag else None


def _put(store: "S3Store", Key: str, Body: bytes, Metadata: dict[str, str]) -> Answer | None:
    """obstore sends no MD5 for the server to check. So the server has to give the right one."""
    etag = store.put(Key, Body, attributes=Metadata, use_multipart=False)["e_tag"] or ""
    return {"ETag": etag} if etag.strip('"') == hashlib.md5(Body, usedforsecurity=False).hexdigest() else None


def _after_fork() -> None:
    """obstore starts its threads once. A child has none of them, and would wait for them for ever."""
    global _lacks_threads
    _lacks_threads = "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)
