"""Where a bucket is, and the keys to it: from the usual AWS_* settings, and Huawei's for OBS."""

import ipaddress
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from botocore.exceptions import BotoCoreError

from kfvision.errors import InputError, Unavailable, without_secrets
from kfvision.storage.s3_signature import Keys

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
    """Ends a request of botocore's as soon as its URL is known."""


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
        has_own_keys = (is_obs or obs_region) and _setting(_OBS_KEYS[0])
        self._keys = Keys(*map(_setting, _OBS_KEYS if has_own_keys else (*_AWS_KEYS, "AWS_SESSION_TOKEN")))
        try:
            self._provider = (
                None if self._keys.access_key and self._keys.secret_key else self._session.get_credentials()
            )
            self.region = (
                obs_region[1] if obs_region else self._configured("region", "AWS_DEFAULT_REGION") or "us-east-1"
            )
            self.ca_bundle = self._configured("ca_bundle", "AWS_CA_BUNDLE") or _setting("REQUESTS_CA_BUNDLE")
        except BotoCoreError as error:
            raise _unusable(error) from None

    def url_of(self, bucket: str, region: str) -> str:
        if not re.fullmatch(r"[\w.-]{1,255}", bucket, re.ASCII):
            raise InputError(f"'{bucket}' names no valid bucket. Write s3://BUCKET/FOLDER.")
        if self._addressing != "virtual" and re.fullmatch(r"https?://[\w.-]+(:\d{1,5})?/?", self._endpoint or ""):
            return f"{(self._endpoint or '').removesuffix('/')}/{bucket}"
        return self._ask_botocore(bucket, region)

    @cached_property
    def _session(self) -> Any:
        """It takes half a second to start, so it is asked only what the variables do not say."""
        from botocore.session import Session

        return Session()

    def _configured(self, name: str, variable: str) -> str:
        files = [_setting("AWS_CONFIG_FILE") or "~/.aws/config"]
        files += [_setting("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"]
        has_profiles = any(Path(os.path.expanduser(file)).is_file() for file in files)  # noqa: PTH111
        return _setting(variable) or (has_profiles and self._session.get_config_variable(name)) or ""

    def _ask_botocore(self, bucket: str, region: str) -> str:
        """It knows the profiles, partitions and styles of address. Nothing is sent."""
        from botocore import UNSIGNED
        from botocore.config import Config

        def stop(request: Any, **_: object) -> None:
            raise _Address(request.url)

        config = Config(signature_version=UNSIGNED, s3={"addressing_style": self._addressing})
        try:
            client = self._session.create_client("s3", region, endpoint_url=self._endpoint, config=config)
            client.meta.events.register("before-send", stop)
            client.head_bucket(Bucket=bucket)
        except _Address as address:
            return str(address).removesuffix("/")
        except (ValueError, BotoCoreError) as error:
            raise _unusable(error) from None
        raise AssertionError("botocore sent a request")

    def credentials(self, uri: str) -> Keys:
        keys = self._keys
        if self._provider:
            try:
                keys = Keys(*((value or "").strip() for value in self._provider.get_frozen_credentials()[:3]))
            except Exception as error:  # each provider has its own
                raise Unavailable(without_secrets(f"The credentials for {uri} cannot be renewed: {error}")) from None
        if not (keys.access_key and keys.secret_key):
            raise InputError(f"{uri} needs credentials, and there are none. Set {self.keys_setting}, or use a role.")
        if not all(value.isascii() and value.isprintable() for value in keys):
            raise InputError(f"The credentials for {uri} hold a line break or the like. Check {self.keys_setting}.")
        return keys


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()  # `echo key | base64` leaves a line end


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
