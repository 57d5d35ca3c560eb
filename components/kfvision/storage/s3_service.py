"""Where a bucket is, and the keys to it: from the usual AWS_* settings, and Huawei's for OBS."""

import ipaddress
import os
import re
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import Credentials, ReadOnlyCredentials
from botocore.exceptions import BotoCoreError, ParamValidationError

from kfvision.errors import InputError, Unavailable, without_secrets

_ADDRESSING = "KFVISION_S3_ADDRESSING"
_OBS_KEYS = ("OBS_ACCESS_KEY_ID", "OBS_SECRET_ACCESS_KEY", "OBS_SECURITY_TOKEN")
_AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
SETTINGS = (
    *_AWS_KEYS,
    *_OBS_KEYS,
    "AWS_ENDPOINT_URL",
    "OBS_ENDPOINT",
    "S3_ENDPOINT",
    "AWS_CA_BUNDLE",
    "AWS_SESSION_TOKEN",
    _ADDRESSING,
)


class _Address(Exception):
    """Ends a request of boto3's as soon as its URL is known."""


class Service:
    def __init__(self, scheme: str) -> None:
        # Inside ModelArts, older manuals write OBS addresses as s3://.
        in_modelarts = "S3_ENDPOINT" in os.environ and any(name.startswith("MA_") for name in os.environ)
        is_obs = scheme == "obs" or (in_modelarts and not _setting("AWS_ENDPOINT_URL"))
        self._endpoint = _obs_endpoint() if is_obs else _setting("AWS_ENDPOINT_URL") or None
        host = urlsplit(self._endpoint or "").hostname or ""
        obs_region = re.fullmatch(r"obs\.([a-z0-9-]+)\..+\..+", host)
        self._addressing = _addressing(needs_virtual=bool(is_obs or obs_region) and not _is_ip(host))
        self.endpoint_setting = f"{'OBS_ENDPOINT' if is_obs else 'AWS_ENDPOINT_URL'} (on a cluster, s3.endpoint)"
        self.keys_setting = (
            " and ".join((_OBS_KEYS if is_obs else _AWS_KEYS)[:2]) + " (on a cluster, s3.existingSecret)"
        )
        try:
            self._session = boto3.Session()
            has_own_keys = (is_obs or obs_region) and _setting(_OBS_KEYS[0])
            keys = Credentials(*map(_setting, _OBS_KEYS)) if has_own_keys else self._session.get_credentials()
            self.region: str = obs_region[1] if obs_region else self._session.region_name or "us-east-1"
            bundle = self._session._session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        except BotoCoreError as error:
            raise _unusable(error) from None
        self._keys: Any = keys
        self.verify: str | bool = bundle or True

    def url_of(self, bucket: str, region: str) -> str:
        """boto3 knows the profiles, partitions and styles of address. Nothing is sent."""

        def stop(request: Any, **_: object) -> None:
            raise _Address(request.url)

        config = Config(signature_version=UNSIGNED, s3={"addressing_style": self._addressing})
        try:
            client = self._session.client("s3", region, endpoint_url=self._endpoint, config=config)
            client.meta.events.register("before-send", stop)
            client.head_bucket(Bucket=bucket)
        except _Address as address:
            return str(address).removesuffix("/")
        except ParamValidationError:
            raise InputError(f"'{bucket}' names no valid bucket. Write s3://BUCKET/FOLDER.") from None
        except (ValueError, BotoCoreError) as error:
            raise _unusable(error) from None
        raise AssertionError("boto3 sent a request")

    def credentials(self, uri: str) -> ReadOnlyCredentials:
        if self._keys is None:
            raise InputError(f"{uri} needs credentials, and there are none. Set {self.keys_setting}, or use a role.")
        try:
            frozen = self._keys.get_frozen_credentials()
        except Exception as error:  # each provider has its own
            raise Unavailable(without_secrets(f"The credentials for {uri} cannot be renewed: {error}")) from None
        keys = [(value or "").strip() for value in frozen[:3]]  # `echo key | base64` leaves a line end
        if not all(value.isascii() and value.isprintable() for value in keys):
            raise InputError(f"The credentials for {uri} hold a line break or the like. Check {self.keys_setting}.")
        return ReadOnlyCredentials(*keys)


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()


def _obs_endpoint() -> str:
    endpoint = _setting("OBS_ENDPOINT") or _setting("S3_ENDPOINT") or _setting("AWS_ENDPOINT_URL")
    if not endpoint:
        raise InputError("obs:// needs its region's server. Set OBS_ENDPOINT, such as obs.eu-west-101.myhuaweicloud.eu")
    return endpoint if "://" in endpoint else f"{'http' if _setting('S3_USE_HTTPS') == '0' else 'https'}://{endpoint}"


def _addressing(needs_virtual: bool) -> str:
    style = _setting(_ADDRESSING) or "auto"
    if style not in ("auto", "path", "virtual"):
        raise InputError(f"{_ADDRESSING} is '{style}'. Set it to auto, path or virtual.")
    return "virtual" if style == "auto" and needs_virtual else style


def _is_ip(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _unusable(error: Exception) -> InputError:
    return InputError(
        without_secrets(f"S3 cannot be set up: {str(error).rstrip('.')}. Check the AWS_* or OBS_* settings.")
    )
