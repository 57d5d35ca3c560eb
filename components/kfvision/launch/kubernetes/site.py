"""What the chart installed in this namespace. Steps read it through the API, so they need no mount."""

import base64
import copy
import math
import os
import re
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from kfvision.errors import InputError, KfvisionError, Unavailable, error_of
from kfvision.launch.kubernetes.api_server import CONFIG_MAPS, PODS, SECRETS, WORKFLOWS, Api, Object, is_in_pod
from kfvision.storage import Store
from kfvision.storage.records import Damaged, parse_record, read_record, write_record
from kfvision.system.ca_bundle import trust_private_ca
from kfvision.system.machine import CORES_VARIABLE, usable_cores

# MERGED: What a pod asks of its node, and the limits that keep its threads and its cache of shards within that.

DISK = "ephemeral-storage"
CACHE_VARIABLE = "KFVISION_CACHE_GB"
SMALL_CACHE_GB = 20  # for workers that find no node with room for all shards

_FEWEST_THREADS = 4  # a request is a floor, and a node often has cores to spare
_STEPS_CACHE_GB = 2  # on a disk that the step has not asked for


def limits_of_step(resources: Object) -> dict[str, str]:
    """As variables. Half of its disk is left for bundles, archives and the like."""
    disk_gb = _disk_gb(resources)
    return _cores(resources, processes=1) | {CACHE_VARIABLE: f"{disk_gb / 2 if disk_gb else _STEPS_CACHE_GB:g}"}


def size_worker(
    container: Object, workers: int, per_gpu: Mapping[str, Any], shards_gb: float, scratch_gb: float
) -> tuple[Object, dict[str, str]]:
    """Its resources, and the variables that it lacks. Whatever the chart has set in `container` stays."""
    resources = copy.deepcopy(container.get("resources", {}))
    requests, limits = resources.setdefault("requests", {}), resources.get("limits", {})
    for name, each in per_gpu.items():
        wanted = workers * _amount(each)
        if name in limits and _amount(limits[name]) < wanted:
            requests.setdefault(name, limits[name])
        else:
            requests.setdefault(name, f"{math.ceil(wanted / 2**20)}Mi" if name == "memory" else f"{wanted:g}")

    given = {variable["name"]: variable.get("value", "") for variable in container.get("env", ())}
    cache_gb = _given_cache_gb(given[CACHE_VARIABLE]) if given.get(CACHE_VARIABLE) else math.ceil(shards_gb)
    if disk_gb := _disk_gb(resources):
        cache_gb = max(0, min(cache_gb, disk_gb - scratch_gb))
    else:
        requests[DISK] = f"{math.ceil(cache_gb + scratch_gb)}Gi"
    variables = _cores(resources, workers) | {CACHE_VARIABLE: f"{cache_gb:g}"}
    return resources, {name: value for name, value in variables.items() if name not in given}


def _cores(resources: Object, processes: int) -> dict[str, str]:
    """Without a CPU limit, a pod sees all of its node's cores, and has no memory for a thread on each."""
    if "cpu" in resources.get("limits", {}):
        return {}
    requested = math.ceil(_amount(resources.get("requests", {}).get("cpu", 0)))
    return {CORES_VARIABLE: str(max(_FEWEST_THREADS * processes, requested))}


def _disk_gb(resources: Object) -> float:
    """Past its request, a pod is the first to be evicted from a full node. A limit alone is a request too."""
    return _amount((resources.get("limits", {}) | resources.get("requests", {})).get(DISK, 0)) / 2**30


def _given_cache_gb(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"The chart sets {CACHE_VARIABLE} to '{text}'. Remove it, and use worker.cacheGb.") from None


def _amount(quantity: str | float) -> float:
    from kubernetes.utils import parse_quantity

    try:
        return float(parse_quantity(quantity))
    except ValueError:
        raise InputError(f"The chart's resources have '{quantity}'. Write a quantity such as 4 or 16Gi.") from None


# MERGED: (the main part)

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
        """As the kubelet would. So a secret passes no parameter of the pipeline."""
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
        with suppress(KfvisionError):
            pod = self.api.get(PODS, self._own_pod["metadata"].get("name", "-")) or {}
            conditions = pod.get("status", {}).get("conditions", ())
            is_evicted = any((one["type"], one["status"]) == ("DisruptionTarget", "True") for one in conditions)
            return is_evicted or "deletionTimestamp" in pod.get("metadata", {})
        return False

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
        with suppress(KfvisionError):
            return self.api.get(WORKFLOWS, self.owner["name"]) if self.owner else None
        return None

    @property
    def run_id(self) -> str:
        """KFP's, or else the name of Argo's Workflow."""
        labels = self._own_pod["metadata"].get("labels", {})
        return str(labels.get("pipeline/runid") or (self.owner or {}).get("name", ""))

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


# MERGED: KFP retries a step whatever its error. A training that has given up is not started again by such a retry.


@contextmanager
def giving_up_once(training: Store, site: Site) -> Iterator[None]:
    key = f"cluster/gave-up-{site.owner['uid'] if site.owner else 'alone'}.json"
    if site.is_a_retry and training.exists(key):
        record = read_record(training, key, "training")
        raise error_of(record["exit_status"], record["message"])
    training.delete(key)  # a person who retries the run starts at 0 again
    try:
        yield
    except KfvisionError as error:
        if not isinstance(error, Unavailable):
            with suppress(KfvisionError):
                write_record(training, key, "training", {"message": str(error), "exit_status": error.exit_status})
        raise
