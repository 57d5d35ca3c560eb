"""The one place that knows the kinds of device, and what each one needs."""

from importlib import import_module
from importlib.util import find_spec

import torch

from kfvision.errors import InputError

_BACKENDS = {"cuda": "nccl", "npu": "hccl", "mps": None, "cpu": "gloo"}  # in the order that `auto` prefers


def count_devices(kind: str) -> int:
    if kind == "npu":
        if find_spec("torch_npu") is None:
            return 0
        import_module("torch_npu")  # it adds torch.npu and the hccl backend
    module = torch.get_device_module(kind)
    return int(module.device_count()) if module.is_available() else 0


def has_accelerator() -> bool:
    return any(count_devices(kind) for kind in _BACKENDS if kind != "cpu")


def choose_device(
    wanted: str = "auto", local_rank: int = 0, workers_on_node: int = 1, workers: int = 1
) -> torch.device:
    if wanted == "auto":
        wanted = next(kind for kind, backend in _BACKENDS.items() if (backend or workers == 1) and count_devices(kind))
    if wanted == "cpu":
        return torch.device("cpu")
    present = count_devices(wanted)
    if not present:
        needs = " (it needs torch_npu)" if wanted == "npu" else ""
        raise InputError(f"train.device is '{wanted}', and this machine has none{needs}. Set train.device=auto.")
    if workers_on_node > present or (workers > 1 and not _BACKENDS[wanted]):
        raise InputError(f"{workers} workers need a {wanted} device each, and there are {present}. Lower --procs.")
    return torch.device(wanted, local_rank)


def backend_of(device: torch.device) -> str | None:
    return _BACKENDS[device.type]


def make_current(device: torch.device) -> None:
    """For the calling thread."""
    if device.type in ("cuda", "npu"):
        torch.get_device_module(device).set_device(device)


def seed_device(device: torch.device, seed: int) -> None:
    """Unlike torch.manual_seed, this leaves the other devices alone."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.get_device_capability(device) >= (8, 9))


def has_fused_optimizers(device: torch.device) -> bool:
    return device.type in ("cuda", "cpu")


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "mps":
        return int(torch.mps.driver_allocated_memory())
    return 0 if device.type == "cpu" else int(torch.get_device_module(device).max_memory_allocated(device))
