"""What the chart installed in this namespace. Steps read it through the API, so they need no mount."""

import base64
import os
import re
import socket
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from kfvision.errors import InputError, KfvisionError
from kfvision.launch.kubernetes import workflows
from kfvision.launch.kubernetes.api_server import CONFIG_MAPS, PODS, SECRETS, WORKFLOWS, Api, Object, is_in_pod
from kfvision.launch.kubernetes.resources import limits_of_step
from kfvision.storage.records import Damaged, parse_record
from kfvision.system.ca_bundle import trust_private_ca
from kfvision.system.machine import usable_cores

NAME = "kfvision"  # of the ConfigMap and the TrainJob runtime


class ChartSettings(BaseModel):
    """The chart's values.yaml explains them. Keys from a later chart are passed over."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel)

    workspace: str
    env: list[dict[str, Any]]
    max_parts: int
    files_per_part: int
    kind: Literal["auto", "PyTorchJob", "TrainJob"]
    queue: str
    min_nodes: int
    deadline_seconds: int
    ttl_seconds: int
    start_timeout_seconds: int
    orphan_after_seconds: int
    max_pod_restarts: int
    gpu_resource: str
    rdma_resources: dict[str, Any]
    worker_image: str
    pod_template: dict[str, Any]
    # A stored record may lack these.
    max_grace_seconds: int = 600
    network_policy: bool = False
    step_start_timeout_seconds: int = 3600
    step_deadline_seconds: int = 86400
    per_gpu: dict[str, Any] = {}
    scratch_gb: float = 10
    predict_max_parts: int = 8
    predict_files_per_part: int = 20_000
    predict_min_files_for_gpu: int = 200
    endpoint: dict[str, Any] = {}  # empty where the chart is not set up for serving
    endpoint_start_timeout_seconds: int = 1200


@dataclass(frozen=True)
class Site:
    api: Api
    settings: ChartSettings

    @classmethod
    def read(cls, api: Api) -> "Site":
        where = f"The ConfigMap '{NAME}' in the namespace '{api.namespace}'"
        found = api.get(CONFIG_MAPS, NAME)
        if found is None:
            raise InputError(f"{where} is missing. Run: helm install kfvision charts/kfvision -n {api.namespace}")
        try:
            record = parse_record(found.get("data", {}).get("settings.json", ""), "settings", where)
            return cls(api, ChartSettings.model_validate(record))
        except Damaged:
            raise InputError(f"{where} is damaged, or of another release. Run `helm upgrade` to restore it.") from None
        except ValidationError as error:
            raise InputError(f"{where} was changed by hand. Run `helm upgrade` to restore it.\n{error}") from None

    def set_environment(self, may_lack: bool = False) -> None:
        """For a process of ours in a pod. It does as the kubelet would, so no secret is a parameter of the pipeline."""
        read = cache(self.api.get)
        for variable in self.settings.env:
            if "valueFrom" not in variable:
                os.environ[variable["name"]] = variable.get("value", "")
                continue
            ((source, reference),) = variable["valueFrom"].items()
            kind, resource = ("Secret", SECRETS) if source == "secretKeyRef" else ("ConfigMap", CONFIG_MAPS)
            found = read(resource, reference["name"])
            value = (found or {}).get("data", {}).get(reference["key"])
            if value is not None:
                # `echo key | base64` leaves a line end, which no server would take.
                os.environ[variable["name"]] = (base64.b64decode(value).decode() if kind == "Secret" else value).strip()
            elif not (may_lack or reference.get("optional")):
                cause = f"has no key {reference['key']}" if found else "does not exist"
                raise InputError(f"The {kind} '{reference['name']}' {cause}. Add it, or correct the chart's values.")
        trust_private_ca()
        # Python has read this variable already, and users' code may lie there.
        sys.path += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", *sys.path)]

    @cached_property
    def _own_pod(self) -> Object:
        name = os.environ.get("KFP_POD_NAME") or socket.gethostname()
        return (is_in_pod() and self.api.get(PODS, name)) or {"metadata": {}, "spec": {"containers": []}}

    @property
    def _own_container(self) -> Object:
        """Empty unless this is a step."""
        return next((one for one in self._own_pod["spec"]["containers"] if one["name"] == "main"), {})

    def is_losing_its_pod(self) -> bool:
        """Unlike the end of a run, a deletion or an eviction may be followed by the step's retry."""
        try:
            name = self._own_pod["metadata"].get("name")
            pod = self.api.get(PODS, name) if name else {}
        except KfvisionError:
            return False
        if pod is None:  # a deletion by force takes the object before the signal comes
            return True
        conditions = pod.get("status", {}).get("conditions", ())
        is_evicted = any((one["type"], one["status"]) == ("DisruptionTarget", "True") for one in conditions)
        return is_evicted or "deletionTimestamp" in pod.get("metadata", {})

    @property
    def is_a_retry(self) -> bool:
        """Argo numbers the tries of a node, as in `executor(1)`. KFP passes that on only since 2.16.1."""
        node = self._own_pod["metadata"].get("annotations", {}).get("workflows.argoproj.io/node-name", "")
        number = re.search(r"\((\d+)\)$", node)
        return os.environ.get("KFP_RETRY_INDEX", number[1] if number else "0") != "0"

    def keep_to_requests(self) -> None:
        """A step sees all of its node's cores and disk, which it shares with other pods."""
        if self._own_container:
            for name, value in limits_of_step(self._own_container.get("resources", {})).items():
                os.environ.setdefault(name, value)
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))

    @property
    def owner(self) -> Object | None:
        """The run's Workflow. The step's own pod will not do, since a job outlives it to meet the retry."""
        for owner in self._own_pod["metadata"].get("ownerReferences", ()):
            if owner["kind"] == "Workflow":
                return {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")}
        return None

    def workflow(self) -> Object | None:
        """None also if it cannot be read: a step can do without."""
        try:
            return self.api.get(WORKFLOWS, self.owner["name"]) if self.owner else None
        except KfvisionError:
            return None

    @property
    def run_id(self) -> str:
        """A step's pod has the labels of its Workflow."""
        return workflows.run_id(self._own_pod["metadata"].get("labels", {}), self.owner["name"] if self.owner else "")

    @property
    def image(self) -> str:
        """That of the step, so that it and its workers are of one release."""
        image: str = (self._own_container or self.settings.pod_template["spec"]["containers"][0])["image"]
        return self.settings.worker_image or image

    def image_and_nodes(self, of_worker: bool) -> tuple[str, dict[str, str]]:
        """The image and the node selector of a worker, or else of this step."""
        if of_worker:
            return self.image, self.settings.pod_template["spec"].get("nodeSelector") or {}
        return self._own_container.get("image", self.image), self._own_pod["spec"].get("nodeSelector") or {}


def default_workspace(site: Site | None) -> str:
    """For a step or a check that is given none. It may be empty."""
    return (site and site.settings.workspace) or os.environ.get("KFVISION_WORKSPACE") or ""
