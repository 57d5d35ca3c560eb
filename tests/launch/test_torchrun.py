"""What workers are started with, and a training that is called from Python."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import SMALL_NET, prepared, tiny_task, wait_for
from kfvision.errors import Stopped
from kfvision.launch import torchrun
from kfvision.launch.heartbeat import read_heartbeats
from kfvision.steps.train import train
from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.training_folder import TrainingFolder
from real_workers import wait_until_gone


@pytest.mark.parametrize(
    ("device", "has_gpu", "is_tuned"),
    [("cpu", True, True), ("auto", False, True), ("auto", True, False), ("cuda", True, False), ("npu", False, False)],
)
def test_only_cpu_workers_get_the_allocator_settings(monkeypatch, device, has_gpu, is_tuned):
    monkeypatch.setattr(torchrun, "may_have_accelerator", lambda: has_gpu)
    for name in torchrun.CPU_MALLOC_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    environment = torchrun.worker_environment(device, 1)
    assert {name in environment for name in torchrun.CPU_MALLOC_SETTINGS} == {is_tuned}


def test_workers_keep_the_users_variables_but_not_an_operators_options(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1")
    monkeypatch.setenv("PET_NNODES", "4")
    environment = torchrun.worker_environment("cpu", 1)
    assert environment["MALLOC_TRIM_THRESHOLD_"] == "1" and "PET_NNODES" not in environment


def test_workers_search_where_the_caller_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["/first", "", "/a:b", "/last"])
    assert torchrun.worker_environment("cpu", 1)["PYTHONPATH"] == f"/first:{tmp_path}:/last"


@pytest.mark.faults
def test_an_interrupt_saves_and_a_call_from_a_thread_goes_on_from_there(shapes, tmp_path, monkeypatch):
    """The model's module is on this process's sys.path, and not in PYTHONPATH."""
    slow = tmp_path / "slow"
    slow.touch()
    monkeypatch.setenv("SLOW_WHILE", str(slow))
    task = tiny_task(SMALL_NET, "train.epochs=99", "train.max_steps=150", "data.val_share=0")
    dataset, _ = prepared(task, shapes, tmp_path / "ws")

    def folder():
        (path,) = tmp_path.glob("ws/trainings/*")
        return TrainingFolder(dataset.workspace.training(path.name))

    def interrupt():
        wait_for(lambda: list(tmp_path.glob("ws/trainings/*/status.json")) and folder().has_stepped())
        os.kill(os.getpid(), signal.SIGINT)

    earlier_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        with pytest.raises(Stopped, match="Finished work is saved") as raised:
            train(task, dataset.store.uri)
    finally:
        signal.signal(signal.SIGINT, earlier_handler)
    step = folder().read_status()["step"]
    assert raised.value.exit_status == 130 and saved_steps(folder().checkpoints)[-1] == step
    wait_until_gone([heartbeat.pid for heartbeat in read_heartbeats(folder())])

    slow.unlink()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(train, task, dataset.store.uri).result().summary["training"]
    assert (result["resumed_from_step"], result["steps"], result["restarts"]) == (step, 150, 0)
