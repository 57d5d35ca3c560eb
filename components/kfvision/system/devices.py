"""The one place that knows the kinds of device, and what each one needs."""

import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from kfvision.errors import InputError

_BACKENDS = {"cuda": "nccl", "npu": "hccl", "mps": None, "cpu": "gloo"}  # in the order that `auto` prefers
_LEAST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_DRIVER_FILES = Path("/sys/module/nvidia/version"), Path("/proc/driver/nvidia/version")
_START_CUDA = "import torch\ntry: torch.cuda.init()\nexcept RuntimeError as error: print(error)"
_CUDA_12 = "kfvision's image VERSION-cu12 (the chart's image.variant=cu12), or torch's cu126 build"
_CUDA_13 = "kfvision's image VERSION (the chart's image.variant=\"\"), or a CUDA 13 build of torch"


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
        remedy = f"{_why_no_cuda()} Or set" if wanted == "cuda" else "Set"
        raise InputError(f"train.device is '{wanted}', and this machine has none{needs}. {remedy} train.device=auto.")
    if workers_on_node > present or (workers > 1 and not _BACKENDS[wanted]):
        raise InputError(f"{workers} workers need a {wanted} device each, and there are {present}. Lower --procs.")
    device = torch.device(wanted, local_rank)
    if wanted == "cuda" and torch.version.cuda:  # not AMD's, which torch also calls cuda
        _check_has_kernels(device)
    return device


def why_no_accelerator() -> str:
    """With a remedy."""
    if any(Path("/dev").glob("davinci*")):
        return "An Ascend device needs CANN, and a torch_npu that fits it and torch. Build an image that has them."
    if Path("/dev/kfd").exists() and not torch.version.hip:
        return f"An AMD device needs a ROCm build of torch, and this is {torch.__version__}. Install one."
    return _why_no_cuda()


def _why_no_cuda() -> str:
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} is built without CUDA. Use a CUDA image, or a CUDA build of torch."
    # In a process of its own: to a forked worker, torch would only say that it is forked.
    trial = subprocess.run([sys.executable, "-P", "-c", _START_CUDA], capture_output=True, text=True, check=False)
    reason = _first_line(trial.stdout) or "nothing"
    driver, least = _driver_version(), _LEAST_DRIVERS.get((torch.version.cuda or "").partition(".")[0], 0)
    remedy = "Check that `nvidia-smi` shows a GPU in this container, and CUDA_VISIBLE_DEVICES."
    if driver and (major := int(driver.partition(".")[0])) < least:
        remedy = f"Upgrade the driver{f', or use {_CUDA_12}' if major >= _LEAST_DRIVERS['12'] else ''}."
    needs = f", which needs driver {least} or later" if least else ""
    found = f"The driver here is {driver}" if driver else "No NVIDIA driver is loaded"
    return f"torch {torch.__version__} has CUDA {torch.version.cuda}{needs}. {found}. torch says: {reason}. {remedy}"


def _check_has_kernels(device: torch.device) -> None:
    """Otherwise the first step would fail as if the device were broken, and be tried again."""
    major, minor = torch.cuda.get_device_capability(device)
    built = [divmod(int(number), 10) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if not built or any(major == built_major and minor >= built_minor for built_major, built_minor in built):
        return
    try:
        torch.ones(1, device=device).item()  # the driver may still compile kernels for it
    except RuntimeError as error:
        is_older = (major, minor) < min(built)
        raise InputError(
            f"The GPU {torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and torch "
            f"{torch.__version__} has kernels for {', '.join(f'{one}.{two}' for one, two in built)}. The driver is "
            f"{_driver_version() or 'unknown'}. torch says: {_first_line(str(error))}. "
            f"Use {_CUDA_12 if is_older else _CUDA_13}, or another GPU."
        ) from error


def _driver_version() -> str:
    texts = (file.read_text() for file in _DRIVER_FILES if file.exists())
    return next((found[0] for text in texts if (found := re.search(r"\b\d{3}(\.\d+)+", text))), "")


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].rstrip(".")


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
