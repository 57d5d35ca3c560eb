"""The group of workers, and all that they say to each other besides gradients."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kfvision.errors import InputError
from kfvision.system.devices import backend_of, choose_device, has_accelerator, make_current, why_no_accelerator
from kfvision.system.machine import may_have_accelerator
from kfvision.training.activity import Activity

log = logging.getLogger(__name__)


# MERGED: A worker's device. It is never the CPU in a job that was given accelerators.


def own_device(wanted: str, local_rank: int = 0, workers_on_node: int = 1, workers: int = 1) -> torch.device:
    device = choose_device(wanted, local_rank, workers_on_node, workers)
    if device.type == "cpu" and (given := _given_accelerators()):
        resource, without = given
        if wanted == "cpu":
            raise InputError(f"This job has {resource}, but train.device is 'cpu'. Set it to auto, or {without}.")
        raise InputError(f"This job has {resource}, but would train on the CPU. {why_no_accelerator()} Or {without}.")
    return device


def warning_of_cpu(wanted: str) -> str | None:
    """For a machine whose accelerator torch cannot use. Nobody has asked for that one, so the training goes on."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wanted != "auto" or sys.platform != "linux" or is_hidden or not may_have_accelerator() or has_accelerator():
        return None
    return f"This machine seems to have an accelerator, but the training runs ON THE CPU. {why_no_accelerator()}"


def _given_accelerators() -> tuple[str, str] | None:
    """What the platform says that it gave, and how to do without."""
    if resource := os.environ.get("KFVISION_ACCELERATOR"):
        return resource, "set gpus_per_node to 0"
    if (count := os.environ.get("MA_NUM_GPUS", "").strip()).isdecimal() and int(count):
        return f"accelerators (MA_NUM_GPUS is {count})", "choose a flavour without accelerators"
    return None


# MERGED: Finds out whether NCCL goes between the nodes by RDMA. It falls back to TCP by itself, and says so only at
# INFO.
#
# No call gives its choice, and its log can be set up only once in a process. So a process of its own starts NCCL for
# one GPU, and the workers' log stays as the user has set it. The choice depends on the node alone, not on the group.

_PROBE = [
    sys.executable,
    "-c",
    "import torch, torch.distributed as dist; gpu = torch.device('cuda', 0);"
    "dist.init_process_group('nccl', store=dist.HashStore(), rank=0, world_size=1, device_id=gpu);"
    "dist.all_reduce(torch.zeros(1, device=gpu)); dist.destroy_process_group()",
]
_PROBE_S = 120
_DEVICES = Path("/dev/infiniband")


def warning_of_tcp() -> str | None:
    """For a node of a group that has several. None if it uses RDMA, or was not meant to."""
    if not (asked := _asked_for()):
        return None
    log = _nccls_log()
    if not (network := re.search(r"NCCL INFO Using network (.+)", log)):
        return f"RDMA was asked for ({asked}), and NCCL did not say whether it uses it. Set NCCL_DEBUG=INFO to see."
    if network[1].strip() != "Socket":
        return None
    reasons = dict.fromkeys(re.findall(r"NCCL (?:INFO|WARN) (.*(?:libibverbs|NET/IB|ibv_).*?)\.?$", log, re.MULTILINE))
    if any("libibverbs" in reason for reason in reasons):
        remedy = "Use one of kfvision's CUDA images, or add libibverbs1 and ibverbs-providers to yours."
    else:
        remedy = f"Check that {_DEVICES} has the devices, that their ports are up, and NCCL_IB_HCA."
    return (
        f"RDMA was asked for ({asked}), but NCCL FALLS BACK TO TCP, which may slow every step. "
        f"NCCL says: {'; '.join(list(reasons)[:4]) or 'no more'}. {remedy}"
    )


def _asked_for() -> str:
    if os.environ.get("NCCL_IB_DISABLE") == "1" or os.environ.get("NCCL_NET", "").lower() == "socket":
        return ""
    if resources := os.environ.get("KFVISION_RDMA"):
        return f"the pod has {resources}"
    if os.environ.get("NCCL_IB_HCA"):  # as on ModelArts
        return "NCCL_IB_HCA is set"
    return f"the node has {_DEVICES}" if any(_DEVICES.glob("uverbs*")) else ""


def _nccls_log() -> str:
    with tempfile.NamedTemporaryFile() as log:
        settings = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": log.name}
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(_PROBE, env=os.environ | settings, capture_output=True, timeout=_PROBE_S, check=False)
        return log.read().decode(errors="replace")


# MERGED: (the main part)

T = TypeVar("T")

_TIMEOUT_MARGIN_S = 600  # the launcher's own limit comes first, since it can name the worker at fault


class Agreement(NamedTuple):
    stop: bool
    save: bool
    counts: dict[str, float]  # of the whole global batch
    row_numbers: list[int]  # what the workers really loaded, in the order of the global batch


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    workers_on_node: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    host_group: dist.ProcessGroup | None = None  # for values on the host, so that they never wait for a GPU
    activity: Activity = field(default_factory=Activity)
    warnings: tuple[str, ...] = ()  # of any node

    @classmethod
    def join(cls, wanted_device: str, timeout_s: float, activity: Activity) -> "World":
        rank, size, local_rank, workers_on_node = (
            int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        device = own_device(wanted_device, local_rank, workers_on_node, size)
        warning = _warning_of_node(wanted_device, device, size > workers_on_node) if local_rank == 0 else None
        make_current(device)
        if size == 1:
            return cls(device=device, activity=activity)._with_warnings(warning)
        timeout = timedelta(seconds=timeout_s + _TIMEOUT_MARGIN_S)
        dist.init_process_group(backend_of(device), timeout=timeout)
        host_group = dist.new_group(backend="gloo", timeout=timeout)
        assert isinstance(host_group, dist.ProcessGroup)
        return cls(rank, size, workers_on_node, device, host_group, activity)._with_warnings(warning)

    def _with_warnings(self, own: str | None) -> "World":
        """Only the first worker's notes reach the launcher."""
        by_node, warnings = self.gather(own)[:: self.workers_on_node], []
        for warning in dict.fromkeys(filter(None, by_node)):
            nodes = f" on {by_node.count(warning)} of {len(by_node)} nodes, first on node {by_node.index(warning)}"
            warnings.append(f"WARNING{nodes if len(by_node) > 1 else ''}: {warning}")
        return replace(self, warnings=tuple(warnings))

    def leave(self) -> None:
        """No worker exits before all are done, since torchrun then ends the others."""
        if self.size > 1:
            self.meet()
            dist.destroy_process_group()

    def meet(self) -> None:
        with self.activity.waiting():
            dist.barrier(self.host_group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def agree(self, mine: Agreement, slots: range, batch_size: int) -> Agreement:
        """All that the workers tell each other before a step, in one small message."""
        if self.size == 1:
            return mine
        rows = [0] * batch_size
        rows[slots.start : slots.stop] = mine.row_numbers
        names = sorted(mine.counts)
        message = [mine.stop, mine.save, *(mine.counts[name] for name in names), *rows]
        stops, saves, *values = self.total(torch.tensor(message, dtype=torch.float64)).tolist()
        counts = dict(zip(names, values, strict=False))
        return Agreement(stops > 0, saves > 0, counts, [int(row) for row in values[len(names) :]])

    def total(self, on_host: Tensor) -> Tensor:
        total = on_host.clone(memory_format=torch.contiguous_format)
        with self.activity.waiting():
            dist.all_reduce(total, group=self.host_group)
        return total

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self.activity.waiting():
                dist.all_gather_object(values, value, self.host_group)
        return values

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        with self.activity.waiting():
            for tensor in tensors if self.size > 1 else ():
                dist.all_reduce(tensor)

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        with self.activity.waiting():
            for tensor in tensors if self.size > 1 else ():
                dist.broadcast(tensor, src=0)


def _warning_of_node(wanted_device: str, device: torch.device, has_other_nodes: bool) -> str | None:
    if device.type == "cpu":
        return warning_of_cpu(wanted_device)
    warning = warning_of_tcp() if has_other_nodes and backend_of(device) == "nccl" else None
    if warning:  # at once too, since nodes that differ in this fail at their first exchange
        log.info(f"WARNING: {warning}")
    return warning
