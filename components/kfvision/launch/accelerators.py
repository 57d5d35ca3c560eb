"""Checks that a worker uses what its node was given: the accelerator, and RDMA between the nodes."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from kfvision.errors import InputError
from kfvision.system.devices import backend_of, choose_device, has_accelerator, why_no_accelerator
from kfvision.system.machine import may_have_accelerator

log = logging.getLogger(__name__)

_START_NCCL = [
    sys.executable,
    "-c",
    "import torch, torch.distributed as dist; gpu = torch.device('cuda', 0);"
    "dist.init_process_group('nccl', store=dist.HashStore(), rank=0, world_size=1, device_id=gpu);"
    "dist.all_reduce(torch.zeros(1, device=gpu)); dist.destroy_process_group()",
]
_START_NCCL_S = 120
_RDMA_DEVICES = Path("/dev/infiniband")


def own_device(wanted: str, local_rank: int = 0, workers_on_node: int = 1, workers: int = 1) -> torch.device:
    """It is never the CPU in a job that was given accelerators."""
    device = choose_device(wanted, local_rank, workers_on_node, workers)
    given = _given_accelerators()
    if device.type == "cpu" and given:
        resource, without = given
        if wanted == "cpu":
            raise InputError(f"This job has {resource}, but train.device is 'cpu'. Set it to auto, or {without}.")
        raise InputError(f"This job has {resource}, but would train on the CPU. {why_no_accelerator()} Or {without}.")
    return device


def warning_of_node(wanted: str, device: torch.device, has_other_nodes: bool) -> str | None:
    if device.type == "cpu":
        return _warning_of_cpu(wanted)
    warning = warning_of_tcp() if has_other_nodes and backend_of(device) == "nccl" else None
    if warning:  # into the node's own log too, since nodes that differ in this fail at their first exchange
        log.warning("%s", warning)
    return warning


def summarize_warnings(by_rank: Sequence[str | None], workers_on_node: int = 1) -> list[str]:
    """One line for each distinct warning, for the first worker to pass on to the launcher."""
    by_node = by_rank[::workers_on_node]  # only a node's first worker looks
    lines = []
    for warning in dict.fromkeys(filter(None, by_node)):
        nodes = f" on {by_node.count(warning)} of {len(by_node)} nodes, first on node {by_node.index(warning)}"
        lines.append(f"WARNING{nodes if len(by_node) > 1 else ''}: {warning}")
    return lines


def warning_of_tcp() -> str | None:
    """None if NCCL uses RDMA, or was not meant to. It falls back to TCP by itself, and says so only at INFO."""
    asked = _why_rdma_is_expected()
    if not asked:
        return None
    text = _nccl_log()
    network = re.search(r"NCCL INFO Using network (.+)", text)
    if not network:
        return f"RDMA was asked for ({asked}), and NCCL did not say whether it uses it. Set NCCL_DEBUG=INFO to see."
    if network[1].strip() != "Socket":
        return None
    reasons = dict.fromkeys(re.findall(r"NCCL (?:INFO|WARN) (.*(?:libibverbs|NET/IB|ibv_).*?)\.?$", text, re.MULTILINE))
    if any("libibverbs" in reason for reason in reasons):
        remedy = "Use one of kfvision's CUDA images, or add libibverbs1 and ibverbs-providers to yours."
    else:
        remedy = f"Check that {_RDMA_DEVICES} has the devices, that their ports are up, and NCCL_IB_HCA."
    return (
        f"RDMA was asked for ({asked}), but NCCL FALLS BACK TO TCP, which may slow every step. "
        f"NCCL says: {'; '.join(list(reasons)[:4]) or 'no more'}. {remedy}"
    )


def _given_accelerators() -> tuple[str, str] | None:
    """What the platform says that it gave, and how to do without."""
    if resource := os.environ.get("KFVISION_ACCELERATOR"):
        return resource, "set gpus_per_node to 0"
    count = os.environ.get("MA_NUM_GPUS", "").strip()
    if count.isdecimal() and int(count):
        return f"accelerators (MA_NUM_GPUS is {count})", "choose a flavour without accelerators"
    return None


def _warning_of_cpu(wanted: str) -> str | None:
    """For a machine whose accelerator torch cannot use. Nobody has asked for that one, so the training goes on."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wanted != "auto" or sys.platform != "linux" or is_hidden or not may_have_accelerator() or has_accelerator():
        return None
    return f"This machine seems to have an accelerator, but the training runs ON THE CPU. {why_no_accelerator()}"


def _why_rdma_is_expected() -> str:
    if os.environ.get("NCCL_IB_DISABLE") == "1" or os.environ.get("NCCL_NET", "").lower() == "socket":
        return ""
    if resources := os.environ.get("KFVISION_RDMA"):
        return f"the pod has {resources}"
    if os.environ.get("NCCL_IB_HCA"):  # as on ModelArts
        return "NCCL_IB_HCA is set"
    return f"the node has {_RDMA_DEVICES}" if any(_RDMA_DEVICES.glob("uverbs*")) else ""


def _nccl_log() -> str:
    """Of a separate process that starts NCCL for one GPU. The network that it chooses depends on the node alone.

    No call gives that choice, and NCCL's log can be set up only once in a process. The workers' stays the user's.
    """
    with tempfile.NamedTemporaryFile() as file:
        settings = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": file.name}
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                _START_NCCL, env=os.environ | settings, capture_output=True, timeout=_START_NCCL_S, check=False
            )
        return file.read().decode(errors="replace")
