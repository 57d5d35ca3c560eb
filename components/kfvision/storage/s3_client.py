"""boto3, set up for one bucket from the environment, and its failures put into words.

The client sends each request once. s3_bucket.py tries again.
"""

import base64
import errno
import hashlib
import ipaddress
import json
import os
import re
import threading
from contextlib import closing, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.exceptions import ClientError, SSLError
from botocore.loaders import create_loader

from kfvision.errors import InputError, Unavailable, without_secrets
from kfvision.system.ca_bundle import as_one_file

_BUCKETS = "KFVISION_S3_BUCKETS"

_ADDRESSING = "KFVISION_S3_ADDRESSING"
_OBS_KEYS = ("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY", "OBS_SECURITY_TOKEN")
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "OBS_ENDPOINT", "S3_ENDPOINT")
_OPTIONS = {"endpoint": str, "anonymous": bool, "requester_pays": bool, "encryption": str, "kms_key": str}

_SETTINGS_VARIABLE = re.compile(r"(?i)(AWS|OBS|S3|MA|KFVISION_S3)_(?!PATIENCE)|REQUESTS_CA_BUNDLE|\w+_PROXY$")
_AWS_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}

_TRANSIENT_CODES = (
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestTimeout",
    "SlowDown",
    "TooManyRequests",
    "XAmzContentSHA256Mismatch",
)
_REMEDIES = {
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "VirtualHostDomainRequired": "Write the address as obs://, and leave KFVISION_S3_ADDRESSING unset.",
    "ExpiredToken": "Renew the session token.",
}

Answer = dict[str, Any]

CONNECTING_S = 5

_SENDING_S = 20  # boto3's limit for connecting is also that for each block of a body, which a slow line needs more of
_WRONG_SETTINGS = (
    exceptions.ConfigParseError,
    exceptions.InvalidConfigError,
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
    FileNotFoundError,
)

# A forked process inherits these two, and so starts sooner. A region that is out of date is mended by the next answer.
_descriptions = create_loader()
_found_regions: dict[tuple[str | None, str], str] = {}

_timeout_s: ContextVar[float] = ContextVar("timeout_s")


class ObjectChanged(Unavailable):
    """It is no longer as it was listed."""


class ObjectArchived(InputError):
    """Other objects can still be read."""


class AccessRefused(InputError):
    pass


class NotS3(Exception):
    """Something else has answered, such as a page to log in."""


class S3Settings:
    """What the usual AWS_* variables, Huawei's for OBS, and our own say of a bucket.

    Where an attribute is None, boto3 looks further: in the profile, or for a role.
    """

    def __init__(self, scheme: str, bucket: str) -> None:
        if not re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII):
            raise InputError(f"'{bucket}' names no valid bucket. Write s3://BUCKET/FOLDER.")
        own, aws_endpoint = _options_of(bucket), _first("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        # Inside ModelArts, older manuals write OBS addresses as s3://.
        in_modelarts = "S3_ENDPOINT" in os.environ and any(name.startswith("MA_") for name in os.environ)
        is_obs = scheme == "obs" or (in_modelarts and not aws_endpoint and "endpoint" not in own)
        self.bucket = bucket
        self.endpoint: str | None = own.get("endpoint") or (_obs_endpoint(aws_endpoint) if is_obs else aws_endpoint)
        host = urlsplit(self.endpoint or "").hostname or ""
        obs_region = re.fullmatch(r"obs\.([a-z0-9-]+)\..+\..+", host)
        self.region = obs_region[1] if obs_region else _first("AWS_DEFAULT_REGION", "AWS_REGION")
        self.addressing = _addressing(needs_virtual=bool(is_obs or obs_region) and not _is_ip(host))
        self.keys = tuple(map(_first, _OBS_KEYS if (is_obs or obs_region) and _first(_OBS_KEYS[0]) else _AWS_KEYS))
        self.is_anonymous: bool = own.get("anonymous", False)
        self.requester_pays: bool = own.get("requester_pays", False)
        self.kms_key: str | None = own.get("kms_key")
        self.encryption: str | None = own.get("encryption", "aws:kms" if self.kms_key else None)

        # For messages.
        variable = "OBS_ENDPOINT" if is_obs else _ENDPOINTS[0 if _first(_ENDPOINTS[0]) else 1]
        self.endpoint_name = _BUCKETS if "endpoint" in own else f"{variable} (on a cluster, s3.endpoint)"
        self.keys_name = " and ".join((_OBS_KEYS if is_obs else _AWS_KEYS)[:2]) + " (on a cluster, s3.existingSecret)"


class S3Client:
    def __init__(self, settings: S3Settings) -> None:
        self._settings, self._making = settings, threading.RLock()
        self._clients: dict[tuple[str, bool, int], Any] = {}
        core = botocore.session.Session()
        core.register_component("data_loader", _descriptions)
        # dateutil would take most of a listing's time.
        core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        try:
            self._session = boto3.Session(*(settings.keys if all(settings.keys[:2]) else ()), botocore_session=core)
            self._usual_region: str = settings.region or self._session.region_name or "us-east-1"
            self.ca_bundle = as_one_file(core.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE"))
        except exceptions.BotoCoreError as error:
            raise _unusable(error) from None
        self._credentials: Any = None
        self._has_looked = settings.is_anonymous
        self.etags_are_md5: bool | None = None  # unknown until an object has been written

    @property
    def region(self) -> str:
        return _found_regions.get((self._settings.endpoint, self._settings.bucket), self._usual_region)

    @property
    def url(self) -> str:
        """With the bucket in its host or in its path."""
        client = self._client(False, CONNECTING_S)
        return str(client.generate_presigned_url("head_bucket", {"Bucket": self._settings.bucket})).removesuffix("/")

    def keys(self) -> Any:
        """boto3's frozen credentials, or None for requests without any."""
        try:
            with self._making:
                if not self._has_looked:
                    self._credentials, self._has_looked = self._session.get_credentials(), True
            keys = self._credentials and self._credentials.get_frozen_credentials()
        except _WRONG_SETTINGS as error:
            raise _unusable(error) from None
        except Exception as error:  # each provider has its own
            raise Unavailable(without_secrets(f"The credentials cannot be fetched: {error}")) from None
        if keys and not all(value.isascii() and value.isprintable() for value in keys if value):
            raise InputError(f"The credentials hold a line break or the like. Check {self._settings.keys_name}.")
        return keys

    def look_again_for_keys(self) -> bool:
        """Gives whether another thread has found them. boto3 takes a failing metadata service for an absent one."""
        are_found = bool(self._credentials)
        self._has_looked = are_found
        return are_found

    def send(self, operation: str, arguments: dict[str, Any], timeout_s: float, signs: bool) -> Answer:
        """A Range is a start and an end, as for a slice. The answer's Body has been read."""
        settings, arguments = self._settings, arguments | {"Bucket": self._settings.bucket}
        arguments.pop("needs_etag", None)  # only obstore has to be told
        part = arguments.get("Range")
        if part:
            arguments["Range"] = f"bytes={part[0]}-{part[1] - 1}"
        if "Body" in arguments:
            digest = hashlib.md5(arguments["Body"], usedforsecurity=False).digest()
            arguments["ContentMD5"] = base64.b64encode(digest).decode()
        if settings.requester_pays:
            arguments["RequestPayer"] = "requester"
        if settings.encryption and operation in ("put_object", "create_multipart_upload"):
            arguments["ServerSideEncryption"] = settings.encryption
            if settings.kms_key:
                arguments["SSEKMSKeyId"] = settings.kms_key
        connecting_s = _SENDING_S if len(arguments.get("Body", b"")) > 2**16 else CONNECTING_S
        if timeout_s < 2:
            connecting_s = 1
        _timeout_s.set(timeout_s)
        answer: Answer = getattr(self._client(signs, connecting_s), operation)(**arguments)
        if operation == "put_object" and self.etags_are_md5 is not False:
            self.etags_are_md5 = answer.get("ETag", "").strip('"') == digest.hex()
        if "Body" in answer:
            with closing(answer["Body"]) as body:
                answer["Body"] = b"" if "PartNumber" in arguments else body.read()  # of a part, we want only the size
        if part and "ContentRange" not in answer:  # a server that unpacks an object sends all of it
            answer["ContentLength"], answer["Body"] = len(answer["Body"]), answer["Body"][slice(*part)]
        if "Metadata" in answer:  # servers differ in the case of the names
            answer["Metadata"] = {name.lower(): value for name, value in answer["Metadata"].items()}
        return answer

    def _client(self, signs: bool, connecting_s: int) -> Any:
        with self._making:
            kind = self.region, signs, connecting_s
            if kind not in self._clients:
                self._clients[kind] = self._new_client(*kind)
            return self._clients[kind]

    def _new_client(self, region: str, signs: bool, connecting_s: int) -> Any:
        config = Config(
            signature_version="s3v4" if signs else UNSIGNED,
            s3={"addressing_style": self._settings.addressing, "payload_signing_enabled": False},  # bodies have an MD5
            request_checksum_calculation="when_required",  # OBS refuses a checksum in a trailer
            response_checksum_validation="when_required",
            retries={"mode": "standard", "total_max_attempts": 1},  # it would not retry a body that breaks off
            connect_timeout=connecting_s,
            max_pool_connections=256,
        )
        try:
            client = self._session.client(
                "s3", region, endpoint_url=self._settings.endpoint, verify=self.ca_bundle, config=config
            )
        except (ValueError, exceptions.BotoCoreError) as error:
            raise _unusable(error) from None
        client.meta.events.register_last("before-call.s3", _limit_waiting)
        client.meta.events.register_first("before-parse.s3.ListObjectsV2", _check_is_listing)
        client.meta.events.register("response-received.s3", self._note_region)
        return client

    def _note_region(self, parsed_response: dict[str, Any] | None, **_: object) -> None:
        """boto3 follows a bucket to its region by itself. obstore has to be told."""
        answer = parsed_response or {}
        if "Error" not in answer and "BucketRegion" not in answer:
            return
        headers = answer["ResponseMetadata"]["HTTPHeaders"]
        region = headers.get("x-amz-bucket-region") or answer.get("Error", {}).get("Region")
        if region:
            _found_regions[self._settings.endpoint, self._settings.bucket] = region


def settings_state() -> dict[str, object]:
    """It changes with any variable or AWS file that a client is made from, as it may in a notebook."""
    state: dict[str, object] = {name: os.environ.get(name) for name in os.environ if _SETTINGS_VARIABLE.match(name)}
    for variable, default in _AWS_FILES.items():
        with suppress(OSError, RuntimeError):  # it may not be read, or there is no home
            path = Path(os.environ.get(variable, default)).expanduser()
            if path.is_file():
                state[str(path)] = path.read_bytes()
    return state


def status_of(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def is_transient(error: ClientError) -> bool:
    """Whether another attempt may succeed."""
    status, code = status_of(error), error.response["Error"].get("Code") or ""
    return (status >= 500 and status != 501) or status in (408, 429) or code in _TRANSIENT_CODES or "Throttl" in code


def refusal(error: ClientError, uri: str, settings: S3Settings, is_listing: bool) -> Exception:
    status, code, answer = status_of(error), _code_in(error), answer_in(error)
    if is_transient(error):
        return Unavailable(f"The server failed on {uri} ({answer}). Try again when it is well.")
    if code == "NoSuchBucket":
        return InputError(
            f"The bucket of {uri} does not exist. Create it, or check its name and {settings.endpoint_name}."
        )
    if is_listing and (status == 404 or not code):
        return not_s3(uri, settings)
    if status == 404:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), uri)
    if code == "InvalidObjectState":
        return ObjectArchived(f"{uri} is in the archive tier ({answer}). Restore it.")
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        remedy = f"Check {settings.keys_name}, and the bucket's policy."
        if code == "AccessDenied":
            remedy += f" If it is public, its requester pays, or it demands encryption, say so in {_BUCKETS}."
        return AccessRefused(f"Access to {uri} is refused ({answer}). {_REMEDIES.get(code, remedy)}")
    remedy = _REMEDIES.get(code, f"Check the name and {settings.endpoint_name}.")
    return InputError(f"The server refuses {uri} ({answer}). {remedy}")


def no_answer(error: Exception, uri: str, settings: S3Settings, has_worked: bool) -> Exception:
    while not isinstance(error, SSLError) and isinstance(error.__context__, Exception):
        error = error.__context__  # the outer ones say only that it failed
    cause = without_secrets(f"{uri} cannot be reached{_at(settings)}: {str(error).rstrip('.')}.")
    if has_worked:
        return Unavailable(f"{cause} Run again when the server is back.")
    if isinstance(error, SSLError) and "EOF" not in str(error):
        return InputError(f"{cause} Check the scheme, or set AWS_CA_BUNDLE (on a cluster, privateCa).")
    return Unavailable(f"{cause} Check {settings.endpoint_name}.")


def not_s3(uri: str, settings: S3Settings) -> InputError:
    cause = without_secrets(f"{uri} cannot be used: what answers{_at(settings)} is no S3 server.")
    return InputError(f"{cause} Check {settings.endpoint_name}.")


def answer_in(error: ClientError) -> str:
    headers: dict[str, Any] = error.response["ResponseMetadata"]["HTTPHeaders"]
    request = headers.get("x-amz-request-id") or headers.get("x-obs-request-id") or "unknown"
    answer = f"{_code_in(error) or 'no code'}, status {status_of(error)}, request {request}"
    message = " ".join(str(error.response["Error"].get("Message") or "").split()).rstrip(".")
    return f"{answer}: {message[:1000]}" if message and _code_in(error) else answer


def _first(*names: str) -> str | None:
    values = (os.environ.get(name, "").strip() for name in names)  # `echo key | base64` leaves a line end
    return next(filter(None, values), None)


def _options_of(bucket: str) -> dict[str, Any]:
    try:
        buckets: dict[str, dict[str, Any]] = json.loads(_first(_BUCKETS) or "{}")
        wrong = [key for one in buckets.values() for key, value in one.items() if type(value) is not _OPTIONS.get(key)]
    except (ValueError, AttributeError):
        raise InputError(f'{_BUCKETS} must be JSON like {{"{bucket}": {{"anonymous": true}}}}. Correct it.') from None
    if wrong:
        known = ", ".join(f"{key} ({'true or false' if kind is bool else 'text'})" for key, kind in _OPTIONS.items())
        raise InputError(f"{_BUCKETS} cannot take this '{wrong[0]}'. A bucket may have {known}.")
    return buckets.get(bucket, {})


def _obs_endpoint(aws_endpoint: str | None) -> str:
    endpoint = _first("OBS_ENDPOINT", "S3_ENDPOINT") or aws_endpoint
    if not endpoint:
        raise InputError("obs:// needs its region's server. Set OBS_ENDPOINT, such as obs.eu-west-101.myhuaweicloud.eu")
    return endpoint if "://" in endpoint else f"{'http' if _first('S3_USE_HTTPS') == '0' else 'https'}://{endpoint}"


def _addressing(needs_virtual: bool) -> str:
    style = _first(_ADDRESSING) or "auto"
    if style not in ("auto", "path", "virtual"):
        raise InputError(f"{_ADDRESSING} is '{style}'. Set it to auto, path or virtual.")
    return "virtual" if style == "auto" and needs_virtual else style


def _is_ip(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _at(settings: S3Settings) -> str:
    return f" at {settings.endpoint}" if settings.endpoint else ""


def _code_in(error: ClientError) -> str:
    """Where the answer has none, boto3 puts the status."""
    code = str(error.response["Error"].get("Code") or "")
    return "" if code.isdigit() else code


def _limit_waiting(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
    context["read_timeout"] = _timeout_s.get()
    params["headers"].pop("Expect", None)  # it would add a round trip to each write


def _check_is_listing(response_dict: dict[str, Any], **_: object) -> None:
    """boto3 takes any XML for an empty listing."""
    start = response_dict["body"][:1000]
    if response_dict["status_code"] < 300 and b"ListBucketResult" not in start and b"<Error" not in start:
        raise NotS3


def _unusable(error: Exception) -> InputError:
    cause = without_secrets(str(error).rstrip("."))
    return InputError(f"S3 cannot be set up: {cause}. Check the AWS_* or OBS_* settings.")
