"""One namespace of the Kubernetes API, with objects as plain dictionaries."""

import builtins
import json
import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

from kfvision.errors import InputError, Unavailable

Object = dict[str, Any]

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PASSING = (429, *range(500, 600))  # the statuses after which a request is tried again
_BACKOFF_S = 1
_MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}


class Resource(NamedTuple):
    api_version: str
    plural: str

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def root(self) -> str:
        return f"/{'apis' if self.group else 'api'}/{self.api_version}"


PODS, EVENTS = Resource("v1", "pods"), Resource("v1", "events")
LOCAL_QUEUES = tuple(Resource(f"kueue.x-k8s.io/{version}", "localqueues") for version in ("v1beta2", "v1beta1"))
CONFIG_MAPS, SECRETS = Resource("v1", "configmaps"), Resource("v1", "secrets")
NETWORK_POLICIES = Resource("networking.k8s.io/v1", "networkpolicies")
WORKFLOWS = Resource("argoproj.io/v1alpha1", "workflows")


class Refused(InputError):
    def __init__(self, status: int, message: str) -> None:
        remedies = {
            401: "Log in again, or check the pod's token.",
            403: "If a right is missing, add this account to the chart's rbac.serviceAccounts, and run `helm upgrade`.",
        }
        super().__init__(f"Kubernetes refuses: {message.rstrip('.')}. {remedies.get(status, '')}".rstrip())
        self.status = status


def is_in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and (_ACCOUNT / "token").exists()


def own_namespace() -> str:
    """Empty outside a pod."""
    return (_ACCOUNT / "namespace").read_text().strip() if is_in_pod() else ""


class Api:
    def __init__(self, namespace: str = "", as_account: str = "") -> None:
        """By the pod's own account, or else by the kubeconfig."""
        import yaml
        from kubernetes import client, config

        settings = client.Configuration()
        try:
            if is_in_pod() and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(settings)
                default = own_namespace()
            else:
                path = os.environ.get("KUBECONFIG")
                config.load_kube_config(path, client_configuration=settings, persist_config=False)
                default = config.list_kube_config_contexts(path)[1]["context"].get("namespace", "default")
        except config.ConfigException as error:
            raise InputError(f"There is no cluster to talk to: {error} Set KUBECONFIG.") from None
        except (yaml.YAMLError, OSError, ValueError, TypeError, AttributeError, KeyError) as error:
            # The parser's message would quote the file, which holds keys.
            where = os.environ.get("KUBECONFIG") or "~/.kube/config"
            raise InputError(f"{where} is no usable kubeconfig ({type(error).__name__}). Repair it.") from None
        self.namespace: str = namespace or default
        # The client's own calls make typed objects, and take a time limit only by a private keyword.
        self._config, self._pool = settings, client.ApiClient(settings).rest_client.pool_manager
        self._headers = {"Content-Type": "application/json", "User-Agent": "kfvision"}
        self._schemas: dict[Resource, Object] = {}  # they are megabytes, and one check asks twice
        if as_account:
            self._headers["Impersonate-User"] = f"system:serviceaccount:{self.namespace}:{as_account}"

    def get(self, resource: Resource, name: str) -> Object | None:
        return self._if_there(self._path(resource, name))

    def list(self, resource: Resource, **selectors: str) -> list[Object]:
        items: list[Object] = json.loads(self._request("GET", self._path(resource), selectors))["items"]
        return items

    def list_metadata(self, resource: Resource, **selectors: str) -> builtins.list[Object]:
        """A Workflow can be a megabyte, and a namespace can have thousands."""
        accept = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}
        listed = json.loads(self._request("GET", self._path(resource), selectors, headers=accept))
        return [one["metadata"] for one in listed["items"] or ()]

    def create(self, resource: Resource, body: Object, dry_run: bool = False) -> Object:
        created: Object = json.loads(self._request("POST", self._path(resource), _strictly(dry_run), body))
        return created

    def replace(self, resource: Resource, body: Object, dry_run: bool = False) -> None:
        """It is refused unless `body` has the object's latest resourceVersion."""
        self._request("PUT", self._path(resource, body["metadata"]["name"]), _strictly(dry_run), body)

    def patch(self, resource: Resource, name: str, changes: Object) -> None:
        self._request("PATCH", self._path(resource, name), body=changes, headers=_MERGE_PATCH)

    def delete(self, resource: Resource, target: Object) -> None:
        """That very object, and no successor of its name.

        In the background, since Trainer goes on making pods for a TrainJob that waits for its pods to go.
        """
        options = {"propagationPolicy": "Background", "preconditions": {"uid": target["metadata"]["uid"]}}
        try:
            self._request("DELETE", self._path(resource, target["metadata"]["name"]), body=options)
        except Refused as error:
            if error.status not in (404, 409):
                raise

    def log(self, pod: str, **query: str) -> str:
        return self._request("GET", f"{self._path(PODS, pod)}/log", query).decode(errors="replace")

    def serves(self, resource: Resource) -> bool:
        listed = self._if_there(resource.root) or {"resources": []}
        return any(one["name"] == resource.plural for one in listed["resources"])

    def schemas(self, resource: Resource) -> Object:
        """Those of its API group and version, which every account may read. A new CRD's take a moment to appear."""
        if resource not in self._schemas:
            document = self._if_there(f"/openapi/v3{resource.root}") or {}
            self._schemas[resource] = document.get("components", {}).get("schemas", {})
        return self._schemas[resource]

    def allows(self, verb: str, resource: Resource, subresource: str = "") -> bool:
        what = {"namespace": self.namespace, "verb": verb, "group": resource.group, "resource": resource.plural}
        review = {"spec": {"resourceAttributes": what | {"subresource": subresource}}}
        answer = self._request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", body=review)
        return bool(json.loads(answer)["status"]["allowed"])

    def _path(self, resource: Resource, name: str = "") -> str:
        return f"{resource.root}/namespaces/{self.namespace}/{resource.plural}/{name}".rstrip("/")

    def _if_there(self, path: str) -> Object | None:
        try:
            found: Object = json.loads(self._request("GET", path))
        except Refused as error:
            if error.status != 404:
                raise
            return None
        return found

    def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Object | None = None,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        from urllib3 import Retry, Timeout
        from urllib3.exceptions import HTTPError

        url = f"{self._config.host}{path}{f'?{urlencode(query)}' if query else ''}"
        # It is asked for each time, since the client renews a token that has expired.
        credentials = {one["key"]: one["value"] for one in self._config.auth_settings().values()}
        try:
            response = self._pool.request(
                method,
                url,
                body=None if body is None else json.dumps(body),
                headers=self._headers | credentials | (headers or {}),
                timeout=Timeout(connect=5, read=20),
                redirect=False,
                retries=Retry(
                    3, allowed_methods=None, status_forcelist=_PASSING, backoff_factor=_BACKOFF_S, raise_on_status=False
                ),
            )
        except HTTPError as error:
            cause = str(getattr(error, "reason", error))
        else:
            content: bytes = response.data
            if response.status < 300:
                return content
            cause = _message_of(content) or str(response.reason)
            if response.status >= 400 and response.status not in _PASSING:
                raise Refused(response.status, cause)
        raise Unavailable(
            f"The Kubernetes API at {self._config.host} fails: {cause}. Check the cluster and the network."
        )


def _strictly(dry_run: bool) -> dict[str, str]:
    """Without Strict, the server drops the fields that it does not know."""
    return {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})


def _message_of(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return ""
