"""Signature Version 4. botocore's signer would cost more than all the rest of a small object's request."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

_EMPTY_SHA256 = hashlib.sha256().hexdigest()


class Keys(NamedTuple):
    access_key: str
    secret_key: str
    token: str


def signed(method: str, target: str, headers: Mapping[str, str], keys: Keys, region: str) -> dict[str, str]:
    """`target` is escaped, with its query sorted. The names of `headers` are in lower case; a body has content-md5."""
    now, (path, _, query) = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), target.partition("?")
    payload = "UNSIGNED-PAYLOAD" if "content-md5" in headers else _EMPTY_SHA256
    headers = {**headers, "x-amz-date": now, "x-amz-content-sha256": payload}
    if keys.token:
        headers["x-amz-security-token"] = keys.token
    names = sorted(headers)
    request = "\n".join([method, path, query, *(f"{n}:{headers[n]}" for n in names), "", ";".join(names), payload])
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = hmac.new(_signing_key(keys.secret_key, scope), text.encode(), "sha256").hexdigest()
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{scope}, SignedHeaders={';'.join(names)}, Signature={signature}"
    )
    return headers


@lru_cache(maxsize=8)
def _signing_key(secret_key: str, scope: str) -> bytes:
    key = f"AWS4{secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
