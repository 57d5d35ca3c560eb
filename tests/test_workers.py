"""Real torchrun, with gloo between its workers."""

import json
import signal
import subprocess
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from support import KFVISION, TINY, kfvision_json, options, prepared, tiny_task, train_here, wait_for


def start(command, data, workspace, *words):
    words = [KFVISION, command, "digits", "--data", data, "--workspace", workspace, *words, "--json"]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def status_of(workspace):
    return next((json.loads(path.read_text()) for path in workspace.glob("trainings/*/status.json")), {"step": 0})


def wait_for_step(process, workspace, step):
    def reached():
        assert process.poll() is None, process.communicate()[1]
        return (status := status_of(workspace))["step"] >= step and status

    return wait_for(reached)


def test_three_uneven_workers_match_one_and_score_each_sample_once(shapes, tmp_path):
    overrides = ["model.name=test_convnext", "optimizer.name=SGD", "train.max_steps=10", "data.val_share=0.02"]
    dataset, _ = prepared(tiny_task(*overrides), shapes, tmp_path / "one")
    one = train_here(tiny_task(*overrides), dataset)
    words = "--data", shapes, "--workspace", tmp_path / "three", "--procs", 3, *options(*TINY, *overrides)
    three, expected = kfvision_json("train", "digits", *words)["training"], one.folder.read_result()

    assert (three["id"], three["plan_sha256"], three["workers"]) == (expected["id"], expected["plan_sha256"], 3)
    assert three["val_metrics"] == expected["val_metrics"]
    assert three["val_metrics"]["samples"] == dataset.split_sizes["val"] and dataset.split_sizes["val"] % 3
    weights = load_file(Path(three["bundle"], "weights.safetensors"))
    torch.testing.assert_close(weights, one.learner.model.state_dict(), atol=1e-5, rtol=0)


def test_a_run_stopped_and_then_killed_ends_with_the_bits_of_an_unbroken_one(shapes, tmp_path):
    words = "--procs", "3", *options(*TINY, "train.epochs=24", "checkpoint.every_steps=9", "data.val_share=0")
    workspace = tmp_path / "broken"

    process = start("run", shapes, workspace, *words)
    wait_for_step(process, workspace, 1)
    process.send_signal(signal.SIGTERM)
    _, errors = process.communicate()
    stopped = status_of(workspace)
    assert process.returncode == 143 and "Traceback" not in errors and stopped["state"] == "stopped"

    process = start("train", shapes, workspace, *words)
    running = wait_for_step(process, workspace, stopped["step"] + 11)
    process.kill()
    process.communicate()
    assert running["resumed_from_step"] == stopped["step"]
    time.sleep(2)
    last_word = status_of(workspace)
    time.sleep(1.5)
    assert status_of(workspace) == last_word and last_word["state"] == "running", "a worker outlived its launcher"

    # Two at once: one trains, and the other waits for it.
    pair = [start("train", shapes, workspace, *words) for _ in range(2)]
    resumed, shared = sorted((json.loads(p.communicate()[0])["training"] for p in pair), key=lambda t: t["reused"])
    assert shared == resumed | {"reused": True} and not resumed["reused"]
    assert resumed["resumed_from_step"] > stopped["step"]
    unbroken = json.loads(start("train", shapes, tmp_path / "unbroken", *words).communicate()[0])["training"]
    for key in ("weights_sha256", "plan_sha256", "steps"):
        assert resumed[key] == unbroken[key]


def test_a_workers_failure_reaches_the_user_as_one_message(shapes, tmp_path):
    process = start("run", shapes, tmp_path, *options(*TINY, "optimizer.name=SGD", "optimizer.lr=1e12"))
    output, errors = process.communicate()
    assert (process.returncode, output) == (1, "") and "Traceback" not in errors
    assert "error: The loss is not finite" in errors and status_of(tmp_path)["state"] == "failed"
