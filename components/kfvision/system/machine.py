"""What this machine offers, and how a process of ours runs on it. It imports no heavy library."""

import atexit
import ctypes
import gc
import math
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

CORES_VARIABLE = "KFVISION_MAX_CORES"

_CGROUPS = Path("/sys/fs/cgroup")
_QUOTA_FILES = ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]  # in v2, and in v1
_PR_SET_PDEATHSIG = 1
_YOUNG_PER_FULL_COLLECTION = 1000  # Python's default is 10


def usable_cores() -> int:
    """The cores that this process may use. In a pod, that is its CPU limit and not the node's count."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get(CORES_VARIABLE) or cores))
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # not this version of cgroups, or a quota of "max"
            quota, period = map(int, " ".join((_CGROUPS / name).read_text() for name in names).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    return Path(os.environ.get("KFVISION_CACHE") or f"{home}/kfvision").absolute()


def peak_resident_bytes() -> int:
    with suppress(OSError, IndexError):  # Linux's rusage would count the peak of the process that started this one
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def may_have_accelerator() -> bool:
    """By the device files of NVIDIA, AMD, Ascend and WSL."""
    names = "nvidia*", "kfd", "davinci*", "dxg"
    return sys.platform != "linux" or any(any(Path("/dev").glob(name)) for name in names)


def has_dali() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def exit_with_parent(parent: int) -> None:
    """End this process with its parent, so that no orphan holds a GPU or goes on writing checkpoints."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    if sys.platform == "linux":  # the kernel also ends a process that is frozen, or stuck holding the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    else:
        threading.Thread(target=watch, daemon=True).start()
    if os.getppid() != parent:  # it has ended already
        os._exit(1)


def tune_garbage_collector() -> None:
    """For a process of ours. torch, timm and MLflow make a million lasting objects, and each full collection would go
    through them all: again and again during the imports, in the middle of a training step, and at the exit.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_PER_FULL_COLLECTION)
    atexit.register(gc.freeze)
