"""The connection to S3, from the usual AWS_* settings, and its failures in words."""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from kfvision.errors import InputError, Unavailable, without_secrets
from kfvision.storage.parallel import CONNECTIONS

_making = threading.Lock()

_ADDRESSING = "KFVISION_S3_ADDRESSING"
_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_CA_BUNDLE", _ADDRESSING)
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (on a cluster, the chart's s3.existingSecret)"
_ENDPOINT = "AWS_ENDPOINT_URL (on a cluster, the chart's s3.endpoint)"


def client() -> Any:
    settings = tuple(map(os.environ.get, _SETTINGS))
    with _making:
        return _client(os.getpid(), settings)  # a forked process must not share connections


@lru_cache(maxsize=1)
def _client(pid: int, settings: tuple[str | None, ...]) -> Any:
    addressing = os.environ.get(_ADDRESSING) or "auto"
    if addressing not in ("auto", "path", "virtual"):
        raise InputError(f"{_ADDRESSING} is '{addressing}'. Set it to auto, path or virtual.")
    config = Config(
        connect_timeout=5,
        max_pool_connections=CONNECTIONS,
        retries={"mode": "standard"} | ({} if "AWS_MAX_ATTEMPTS" in os.environ else {"total_max_attempts": 6}),
        s3={"addressing_style": addressing},
        # Some servers refuse boto3's trailing checksums, and some store their framing in the object.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return boto3.Session().client("s3", config=config)
    except (ValueError, exceptions.BotoCoreError) as error:
        raise InputError(without_secrets(f"S3 cannot be set up: {error}. Check the AWS_* settings.")) from None


@contextmanager
def explaining(uri: str) -> Iterator[None]:
    """A missing key becomes FileNotFoundError, as in a folder."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _refusal(uri, error.response) from None
    except exceptions.NoCredentialsError:
        raise InputError(f"{uri} needs credentials, and there are none. Set {_KEYS}, or use a role.") from None
    except exceptions.ParamValidationError:
        raise InputError(f"{uri} names no valid bucket. Write s3://BUCKET/FOLDER.") from None
    except exceptions.SSLError as error:
        remedy = "Set AWS_CA_BUNDLE (on a cluster, the chart's privateCa)."
        raise InputError(without_secrets(f"{uri} cannot be reached: {error}. {remedy}")) from None
    except exceptions.BotoCoreError as error:
        raise Unavailable(without_secrets(f"{uri} cannot be reached: {error}. Check {_ENDPOINT}.")) from None


def _refusal(uri: str, response: dict[str, Any]) -> Exception:
    code, facts = response.get("Error", {}).get("Code"), response.get("ResponseMetadata", {})
    status = facts.get("HTTPStatusCode", 0)
    answer = f"{code}, status {status}, request {facts.get('RequestId', 'unknown')}"
    if code == "NoSuchBucket":
        return InputError(f"The bucket of {uri} does not exist. Create it, or check its name and {_ENDPOINT}.")
    if status == 404:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri)
    if status in (401, 403):
        return InputError(f"Access to {uri} is refused ({answer}). Check {_KEYS}, and the bucket's policy.")
    if status >= 500 or status in (408, 429) or code in ("RequestTimeout", "ExpiredToken"):
        return Unavailable(f"S3 failed on {uri} ({answer}). Try again when the server is well.")
    return InputError(f"S3 refuses {uri} ({answer}). Check the name, AWS_DEFAULT_REGION and {_ENDPOINT}.")
