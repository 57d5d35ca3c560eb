"""Accelerators that cannot be used, and RDMA that is not. What torch and NCCL would say is stood in for."""

import os
import re
import sys

import pytest
import torch

from helpers import kfvision
from kfvision.errors import InputError
from kfvision.launch import accelerators
from kfvision.system import devices
from real_workers import Training

without_a_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with only a CPU")


def lack_kernels(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Loads one of this version, beside a CUDA 13 build of torch."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(devices, "_DRIVER_FILES", [tmp_path / "version"])
    return lambda version: (tmp_path / "version").write_text(
        f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}"
    )


@without_a_gpu
@pytest.mark.parametrize(
    ("version", "remedy"),
    [("535.183.01", "Upgrade the driver, or use .*cu12"), ("470.82", r"Upgrade the driver\. Or"), ("580.65", "Check")],
)
def test_a_job_with_gpus_gives_the_drivers_numbers_and_torchs_reason(driver, version, remedy, monkeypatch):
    driver(version)
    monkeypatch.setattr(devices, "_START_CUDA", "print('Its own reason.'); print('More.')")
    monkeypatch.setenv("KFVISION_ACCELERATOR", "nvidia.com/gpu")
    numbers = f"CUDA 13.0, which needs driver 580 or later. The driver here is {version}"
    with pytest.raises(InputError, match=f"{numbers}. torch says: Its own reason. {remedy}"):
        accelerators.own_device("auto")
    with pytest.raises(InputError, match=r"has nvidia\.com/gpu, but train\.device is 'cpu'"):
        accelerators.own_device("cpu")


@pytest.mark.parametrize(
    ("capability", "remedy"), [((7, 0), "image.variant=cu12"), ((8, 9), None), ((10, 0), "a CUDA 13 build")]
)
def test_a_gpu_for_which_torch_has_no_kernels_is_refused(driver, capability, remedy, monkeypatch):
    driver("580.65")
    monkeypatch.setattr(devices, "count_devices", lambda _: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "X")
    monkeypatch.setattr(torch, "ones", lack_kernels)
    if remedy is None:
        assert devices.choose_device() == torch.device("cuda", 0)
        return
    numbers = "capability {}.{}, .* kernels for 7.5, 8.6, 9.0. The driver is 580.65".format(*capability)
    with pytest.raises(InputError, match=f"{numbers}. torch says: CUDA error: no kernel image.*{remedy}"):
        devices.choose_device()


@without_a_gpu
@pytest.mark.faults
def test_workers_that_lack_their_gpus_are_not_started_again(shapes, tmp_path):
    training = Training(shapes, tmp_path, KFVISION_ACCELERATOR="nvidia.com/gpu")
    said = training.run(procs=2, status=2)[1]
    assert re.search("would train on the CPU.*(torch says: Found no NVIDIA driver|built without CUDA)", said)
    assert "Restarting" not in said and not training.updates()


@without_a_gpu
@pytest.mark.faults
def test_modelarts_refuses_the_cpu_before_it_reads_the_data(shapes, tmp_path):
    words = "--data_url", shapes, "--train_url", tmp_path / "output", "--workspace", tmp_path / "disk"
    said = kfvision("modelarts", *words, status=2, env=os.environ | {"MA_NUM_GPUS": "8"}).stderr
    assert "(MA_NUM_GPUS is 8), but would train on the CPU" in said and not (tmp_path / "disk").exists()


@without_a_gpu
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's device files")
def test_a_local_run_warns_unless_the_cpu_was_chosen(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "_START_CUDA", "")
    monkeypatch.setattr(accelerators, "may_have_accelerator", lambda: True)
    cpu = torch.device("cpu")
    (warning,) = accelerators.summarize_warnings([accelerators.warning_of_node("auto", cpu, False)])
    assert warning.startswith("WARNING: This machine seems to have an accelerator") and torch.__version__ in warning
    assert not accelerators.warning_of_node("cpu", cpu, False)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not accelerators.warning_of_node("auto", cpu, False)


def nccl_logs(monkeypatch, *lines):
    """The lines are those of NCCL's source, in the releases that the two images have."""
    log = "".join(f"host:7:7 [0] NCCL INFO {line}\n" for line in lines)
    code = (
        f"import os; assert os.environ['NCCL_DEBUG'] == 'INFO'; open(os.environ['NCCL_DEBUG_FILE'], 'w').write({log!r})"
    )
    monkeypatch.setattr(accelerators, "_START_NCCL", [sys.executable, "-c", code])


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [
        ("Count not open libibverbs.so.1", "add libibverbs1"),
        ("Failed to open libibverbs.so[.1]", "add libibverbs1"),
        ("NET/IB : No device found.", "ports are up"),
    ],
)
def test_the_fall_back_to_tcp_is_told_with_nccls_reason(reason, remedy, monkeypatch):
    monkeypatch.setattr(os, "environ", {"KFVISION_RDMA": "rdma/hca", "NCCL_DEBUG": "WARN"})
    nccl_logs(monkeypatch, reason, "NET/Socket : Using [0]eth0:10.0.0.7<0>", "Using network Socket")
    warning = accelerators.warning_of_tcp()
    assert all(part in warning for part in ("the pod has rdma/hca", "FALLS BACK TO TCP", reason, remedy))


@pytest.mark.parametrize(
    ("variables", "network", "said"),
    [
        ({"NCCL_IB_HCA": "^mlx5_bond_0"}, "Using network Socket", "FALLS BACK"),
        ({"KFVISION_RDMA": "rdma/hca"}, "Using network IB", None),
        ({"KFVISION_RDMA": "vpc.amazonaws.com/efa"}, "Using network AWS Libfabric", None),
        ({"KFVISION_RDMA": "rdma/hca"}, "", "did not say"),
        ({"KFVISION_RDMA": "rdma/hca", "NCCL_IB_DISABLE": "1"}, "Using network Socket", None),
        ({}, "Using network Socket", None),
    ],
)
def test_only_tcp_that_nobody_chose_is_worth_a_warning(variables, network, said, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(accelerators, "_RDMA_DEVICES", tmp_path)
    nccl_logs(monkeypatch, network)
    assert said in accelerators.warning_of_tcp() if said else accelerators.warning_of_tcp() is None


def test_the_first_worker_tells_of_the_other_nodes():
    by_rank = [None, None, "TCP.", None, "TCP.", None]
    assert accelerators.summarize_warnings(by_rank, workers_on_node=2) == [
        "WARNING on 2 of 3 nodes, first on node 1: TCP."
    ]


@pytest.mark.gpu
def test_nccl_itself_names_its_network(monkeypatch):
    monkeypatch.setenv("KFVISION_RDMA", "rdma/hca")
    monkeypatch.setenv("NCCL_NET_PLUGIN", "none")
    monkeypatch.setenv("NCCL_IB_HCA", "=no_such_card")
    assert "FALLS BACK TO TCP" in accelerators.warning_of_tcp()
