"""The Kubeflow Pipelines API: where it is, what its release can do, and its failures in words."""

import copy
import io
import json
import logging
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kfvision.errors import InputError, Unavailable, without_secrets
from kfvision.launch.kubernetes.api_server import is_in_pod, own_namespace
from kfvision.launch.kubernetes.workflows import PIPELINE

RUN_ENDS = ("SUCCEEDED", "FAILED", "CANCELED", "SKIPPED")
IN_CLUSTER = "http://ml-pipeline.kubeflow.svc:8888"

_NOTEBOOK_TOKEN = "/var/run/secrets/kubeflow/pipelines/token"

Documents = tuple[dict[str, Any], dict[str, Any]]  # the graph, and what Kubernetes adds to its steps


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


_OLDEST_THAT_CAN_RUN = Release(2, 4)  # earlier ones cannot retry a step, or order one after a loop
_OLDEST_TESTED = Release(2, 15)
_WITH_SECURITY_CONTEXT = Release(2, 16)
_WITH_ORPHANS = Release(2, 16)
_WITH_OTHER_RETRY_DEFAULT = Release(2, 17)
_WITH_RETRY_POLICY = Release(2, 18)


class About(NamedTuple):
    release: Release | None
    has_pages: bool  # the UI's server passes requests on to the API server, which has none


@dataclass(frozen=True)
class Server:
    host: str = ""
    namespace: str = ""
    token: str = field(default="", repr=False)

    def address(self) -> str:
        address = self.host or os.environ.get("KF_PIPELINES_ENDPOINT") or (IN_CLUSTER if is_in_pod() else "")
        if not address.startswith(("http://", "https://")):
            given = f"'{without_secrets(address)}' is no address of" if address else "Nothing names"
            raise InputError(f"{given} the Kubeflow Pipelines server. Give --host, such as http://localhost:8080.")
        return address.rstrip("/")

    @contextmanager
    def connect(self) -> Iterator[tuple[Any, str | None]]:
        """KFP's client, and the namespace if the server has several users. The client's prints are dropped."""
        from kfp import Client
        from kfp.client import ServiceAccountTokenVolumeCredentials
        from kfp_server_api import ApiException
        from urllib3.exceptions import HTTPError

        address, token_file = self.address(), os.environ.get("KF_PIPELINES_SA_TOKEN_PATH") or _NOTEBOOK_TOKEN
        # The pod's token goes to no host that is typed in. It is read for each request, as it is renewed.
        uses_file = not self.token and not self.host and Path(token_file).is_file()
        # The client logs through the root logger, which would give itself a handler if it had none.
        silence = logging.NullHandler()
        logging.getLogger().addHandler(silence)
        try:
            with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                client = Client(
                    address,
                    namespace=self.namespace or own_namespace() or "default",  # any but 'kubeflow' spares slow retries
                    existing_token=self.token.strip(),
                    credentials=ServiceAccountTokenVolumeCredentials(token_file) if uses_file else None,
                    ssl_ca_cert=os.environ.get("SSL_CERT_FILE"),
                )
                health = client.healthzs.healthz_service_get_healthz(_request_timeout=15)
                namespace = self.namespace or own_namespace()
                if health.multi_user and not namespace:
                    raise InputError(f"{without_secrets(address)} has several users. Give your --namespace.")
                yield client, namespace if health.multi_user else None
        except ApiException as error:
            raise _refusal(without_secrets(address), error) from None
        except HTTPError as error:
            cause = getattr(error, "reason", error)
            raise Unavailable(without_secrets(f"{address} cannot be reached: {cause}. Check --host.")) from None
        finally:
            logging.getLogger().removeHandler(silence)


def about(client: Any) -> About:
    """The SDK's model of this answer drops the version."""
    answer = client.healthzs.healthz_service_get_healthz(_request_timeout=15, _preload_content=False)
    health = json.loads(answer.data)
    tag = health.get("tag_name") or health.get("apiServerTagName") or ""
    return About(_release_of(tag), has_pages="tag_name" not in health)


@contextmanager
def as_file(documents: Documents) -> Iterator[str]:
    """KFP's client takes a pipeline in no other way."""
    from kfvision_pipelines.pipeline import as_yaml

    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        (path := Path(scratch, "pipeline.yaml")).write_text(as_yaml(*documents))
        yield str(path)


@contextmanager
def pipeline_to_run(client: Any, namespace: str | None, image: str = "") -> Iterator[dict[str, str]]:
    """Arguments for KFP's client. Without an image it is the chart's, which knows the site's image and volumes."""
    if image:
        from kfvision_pipelines.pipeline import compile_pipeline

        release = about(client).release
        check_release(release)
        with as_file(fitted(compile_pipeline(image), release)) as path:
            yield {"pipeline_package_path": path}
        return
    pipeline_id = client.get_pipeline_id(PIPELINE, namespace)
    listed = pipeline_id and client.list_pipeline_versions(pipeline_id, page_size=1, sort_by="created_at desc")
    if not listed or not listed.pipeline_versions:
        raise InputError(f"The server has no pipeline '{PIPELINE}'. Install the chart, or give --image to send one.")
    yield {"pipeline_id": pipeline_id, "version_id": listed.pipeline_versions[0].pipeline_version_id}


def check_release(release: Release | None) -> str:
    """Says what to expect of it."""
    if release is None:
        return (
            f"Kubeflow Pipelines does not tell its version, as 2.15 does not. It has to be {_OLDEST_TESTED} or later."
        )
    if release < _OLDEST_THAT_CAN_RUN:
        raise InputError(
            f"Kubeflow Pipelines {release} cannot run this pipeline, which has a step after a loop. "
            f"Upgrade it to {_OLDEST_TESTED} or later, or use the chart's argo.enabled."
        )
    if release >= _WITH_RETRY_POLICY:
        retries = "retries a step that fails or whose pod vanishes"
    elif release >= _WITH_OTHER_RETRY_DEFAULT:
        retries = "retries a step whose pod vanishes, but by default none that fails"
    else:
        retries = "retries a step that fails, but by default none whose pod vanishes"
    untested = f" The pipeline is tested from {_OLDEST_TESTED} on." if release < _OLDEST_TESTED else ""
    return f"Kubeflow Pipelines {release} {retries}.{untested}"


def spares_runs_of_deleted_schedules(release: Release | None) -> bool:
    return release is not None and release >= _WITH_ORPHANS


def fitted(documents: Documents, release: Release | None) -> Documents:
    """With all that this release can do for the steps. KFP refuses a whole pipeline for one unknown field."""
    if release is None:
        return documents
    pipeline, platform = copy.deepcopy(documents)
    for pod in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
        pod.pop("securityContext", None)
    if release >= _WITH_SECURITY_CONTEXT:
        platform = as_non_root(platform)
    for component in pipeline["components"].values():
        for task in component.get("dag", {}).get("tasks", {}).values():
            if "retryPolicy" in task and release >= _WITH_RETRY_POLICY:
                task["retryPolicy"]["policy"] = "POLICY_ALWAYS"
            elif "retryPolicy" in task:
                task["retryPolicy"].pop("policy", None)
    return pipeline, platform


def as_non_root(platform: dict[str, Any]) -> dict[str, Any]:
    """The "restricted" Pod Security level wants this said."""
    platform = copy.deepcopy(platform)
    for pod in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].values():
        pod["securityContext"] = {"runAsNonRoot": True}
    return platform


def _release_of(tag: str) -> Release | None:
    """None if the tag is no version. The images of 2.15 were built with `unknown`."""
    numbers = re.match(r"v?(\d+)\.(\d+)\.", tag)
    return Release(int(numbers[1]), int(numbers[2])) if numbers else None


def _refusal(address: str, error: Any) -> Exception:
    try:
        body = json.loads(error.body)
        is_upload = "error_message" in body  # those endpoints are not gRPC's, and answer in their own way
        cause = body["error_message" if is_upload else "message"]
    except (ValueError, KeyError, TypeError):
        is_upload, cause = False, error.reason
    message = f"{address} answers {error.status}: {str(cause).rstrip('.')}."
    if is_upload and error.status == 400:
        return InputError(f"{message} It answers so also if this account may not create pipelines in the namespace.")
    if error.status in (401, 403):
        return InputError(f"{message} Check --token and --namespace. A notebook needs Kubeflow's pipeline PodDefault.")
    if error.status == 404:
        return InputError(f"{message} Check --host; behind Kubeflow's gateway it ends in /pipeline.")
    return InputError(message) if 400 <= error.status < 500 else Unavailable(message)
