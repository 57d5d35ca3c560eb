"""A model's InferenceService: its name, its manifest from the chart's template, and the calls that change it."""

import copy
import re
import unicodedata
from typing import NamedTuple

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.launch.kubernetes.api_server import CONFIG_MAPS, Api, Object, Resource
from kfvision.launch.kubernetes.resources import amount_of
from kfvision.launch.kubernetes.site import Site

INFERENCE_SERVICES = Resource("serving.kserve.io/v1beta1", "inferenceservices")
# KServe copies these annotations to the pods. The revision is a hash of all that was applied.
MODEL, VERSION, REVISION = (f"kfvision.io/{key}" for key in ("model", "version", "revision"))

_VISIBILITY = "networking.kserve.io/visibility"
_FOLDER = "/model"
_HASH_LENGTH = 6


class Pin(NamedTuple):
    """What a pod is to serve, whatever the alias says by the time that it starts."""

    version: int
    weights_sha256: str
    decision_id: str  # a new threshold needs new pods too
    is_checked: bool
    workspace: str  # empty unless the registry lies there


class Endpoint:
    def __init__(self, site: Site, model: str) -> None:
        self.api, self.model, self.name = site.api, model, endpoint_name(model, site.api.namespace)
        self._template, self.start_timeout_s = site.settings.endpoint, site.settings.endpoint_start_timeout_seconds

    def __str__(self) -> str:
        return f"the InferenceService '{self.name}' in the namespace '{self.api.namespace}'"

    def check_can_be_made(self) -> None:
        if not self.api.serves(INFERENCE_SERVICES):
            raise InputError(
                "The cluster has no KServe, so nothing can be deployed. Install it and run `helm upgrade`, or leave "
                "deploy.target unset."
            )
        if not self._template:
            raise InputError(
                f"The chart in the namespace '{self.api.namespace}' is not set up for serving. "
                "Run `helm upgrade` with your values and serving.enabled=true."
            )
        if lacking := [verb for verb in ("get", "create", "update") if not self.api.allows(verb, INFERENCE_SERVICES)]:
            raise InputError(
                f"This account may not {' or '.join(lacking)} InferenceServices in the namespace "
                f"'{self.api.namespace}'. If it runs the steps, add it to the chart's rbac.serviceAccounts."
            )

    def rehearse(self) -> None:
        """Has KServe judge the manifest, and changes nothing."""
        self.check_can_be_made()
        self.apply(self.manifest(Pin(1, "-", "", True, "")), self.read(), dry_run=True)

    def manifest(self, pin: Pin) -> Object:
        made: Object = copy.deepcopy(self._template) | {
            "apiVersion": INFERENCE_SERVICES.api_version,
            "kind": "InferenceService",
        }
        predictor = made["spec"]["predictor"]
        words = [f"models:/{self.model}/{pin.version}", pin.weights_sha256, _FOLDER, *filter(None, [pin.workspace])]
        predictor["initContainers"][0]["args"] = [word.replace("$", "$$") for word in words]  # the kubelet expands $(…)
        predictor["containers"][0]["env"].append({"name": "ENDPOINT", "value": self.name})
        _check_resources(predictor["containers"][0]["resources"])
        ours = {MODEL: self.model, VERSION: str(pin.version), REVISION: content_id(made, pin)}
        made["metadata"] |= {"name": self.name, "annotations": made["metadata"]["annotations"] | ours}
        return made

    def read(self) -> Object | None:
        return find_endpoint(self.api, self.model)

    def apply(self, wanted: Object, present: Object | None, dry_run: bool = False) -> None:
        """Raises Refused with status 409 if it has changed since `present` was read. What others have added stays."""
        if not present:
            self.api.create(INFERENCE_SERVICES, wanted, dry_run)
            return
        old, new = present["metadata"], wanted["metadata"]
        labels = {key: value for key, value in old.get("labels", {}).items() if key != _VISIBILITY} | new["labels"]
        metadata = old | {"labels": labels, "annotations": old["annotations"] | new["annotations"]}
        self.api.replace(INFERENCE_SERVICES, present | {"metadata": metadata, "spec": wanted["spec"]}, dry_run)


def find_endpoint(api: Api, model: str) -> Object | None:
    found = api.get(INFERENCE_SERVICES, name := endpoint_name(model, api.namespace))
    if found and annotation(found, MODEL) != model:
        raise InputError(
            f"The InferenceService '{name}' in the namespace '{api.namespace}' was not made by kfvision for the model "
            f"'{model}', so kfvision leaves it alone. Delete it, or give the model another name."
        )
    return found


def place_of(api: Api) -> str:
    """NAMESPACE/ID, which tells apart the namespaces of one name in two clusters. Kubernetes gives each this object."""
    uid = (api.get(CONFIG_MAPS, "kube-root-ca.crt") or {}).get("metadata", {}).get("uid", "")
    return f"{api.namespace}/{uid[:8]}"


def endpoint_name(model: str, namespace: str) -> str:
    """The model's own name if that will do. KServe needs NAME-predictor-NAMESPACE to be one label of a host name."""
    room = max(63 - len(f"-predictor-{namespace}"), _HASH_LENGTH + 2)
    if re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", model) and len(model) <= room:
        return model
    plain = unicodedata.normalize("NFKD", model).encode("ascii", "ignore").decode().lower()
    stem = re.sub(r"[^a-z0-9]+", "-", plain).lstrip("-0123456789") or "model"
    return f"{stem[: room - _HASH_LENGTH - 1].rstrip('-')}-{content_id(model)[:_HASH_LENGTH]}"


def annotation(of: Object | None, key: str) -> str:
    """Empty if the InferenceService or pod lacks it."""
    return str(of["metadata"].get("annotations", {}).get(key, "")) if of else ""


def _check_resources(resources: Object) -> None:
    """KServe accepts these, and then fails to make its Deployment."""
    for name, requested in resources.get("requests", {}).items():
        if name in resources["limits"] and amount_of(requested) > amount_of(resources["limits"][name]):
            raise InputError(
                f"The chart's serving.resources request more {name} than their limit. Lower the request, or raise "
                "the limit."
            )
