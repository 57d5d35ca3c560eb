"""What a pod asks of its node, and the limits that keep its threads and its cache of shards within that."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from kfvision.errors import InputError
from kfvision.launch.kubernetes.api_server import Object
from kfvision.system.machine import CORES_VARIABLE

DISK = "ephemeral-storage"
SMALL_CACHE_GB = 20  # for workers that find no node with room for all shards

_CACHE_VARIABLE = "KFVISION_CACHE_GB"
_FEWEST_THREADS = 4  # a request is a floor, and a node often has cores to spare
_STEPS_CACHE_GB = 2  # on a disk that the step has not asked for


def limits_of_step(resources: Object) -> dict[str, str]:
    """As variables. Half of its disk is left for bundles, archives and the like."""
    disk_gb = _disk_gb(resources)
    return _cores(resources, processes=1) | {_CACHE_VARIABLE: f"{disk_gb / 2 if disk_gb else _STEPS_CACHE_GB:g}"}


def size_worker(
    container: Object, workers: int, per_gpu: Mapping[str, Any], shards_gb: float, scratch_gb: float
) -> tuple[Object, dict[str, str]]:
    """Its resources, and the variables that it lacks. Whatever the chart has set in `container` stays."""
    resources = copy.deepcopy(container.get("resources", {}))
    requests, limits = resources.setdefault("requests", {}), resources.get("limits", {})
    for name, each in per_gpu.items():
        wanted = workers * amount_of(each)
        if name in limits and amount_of(limits[name]) < wanted:
            requests.setdefault(name, limits[name])
        else:
            requests.setdefault(name, f"{math.ceil(wanted / 2**20)}Mi" if name == "memory" else f"{wanted:g}")

    given = {variable["name"]: variable.get("value", "") for variable in container.get("env", ())}
    cache_gb = _given_cache_gb(given[_CACHE_VARIABLE]) if given.get(_CACHE_VARIABLE) else math.ceil(shards_gb)
    if disk_gb := _disk_gb(resources):
        cache_gb = max(0, min(cache_gb, disk_gb - scratch_gb))
    else:
        requests[DISK] = f"{math.ceil(cache_gb + scratch_gb)}Gi"
    variables = _cores(resources, workers) | {_CACHE_VARIABLE: f"{cache_gb:g}"}
    return resources, {name: value for name, value in variables.items() if name not in given}


def _cores(resources: Object, processes: int) -> dict[str, str]:
    """Without a CPU limit, a pod sees all of its node's cores, and has no memory for a thread on each."""
    if "cpu" in resources.get("limits", {}):
        return {}
    requested = math.ceil(amount_of(resources.get("requests", {}).get("cpu", 0)))
    return {CORES_VARIABLE: str(max(_FEWEST_THREADS * processes, requested))}


def _disk_gb(resources: Object) -> float:
    """Past its request, a pod is the first to be evicted from a full node. A limit alone is a request too."""
    return amount_of((resources.get("limits", {}) | resources.get("requests", {})).get(DISK, 0)) / 2**30


def _given_cache_gb(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"The chart sets {_CACHE_VARIABLE} to '{text}'. Remove it, and use worker.cacheGb.") from None


def amount_of(quantity: str | float) -> float:
    from kubernetes.utils import parse_quantity

    try:
        return float(parse_quantity(quantity))
    except ValueError:
        raise InputError(f"The chart's resources have '{quantity}'. Write a quantity such as 4 or 16Gi.") from None
