"""Several real torchrun workers, with gloo between them, against one worker in this process."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers import SMALL_NET, prepared, scalars, tiny_task, train_here
from real_workers import Training, wait_until_gone

SGD = "optimizer.name=SGD", "optimizer.lr=0.05", "train.epochs=99"


def train_alone(shapes, tmp_path, overrides):
    task = tiny_task(SMALL_NET, *overrides)
    return train_here(task, prepared(task, shapes, tmp_path / "alone")[0]).folder.read_result()


def assert_same_weights(three, alone, tmp_path):
    expected = load_file(next(tmp_path.glob("alone/trainings/*/bundle/weights.safetensors")))
    torch.testing.assert_close(load_file(Path(three["bundle"], "weights.safetensors")), expected, atol=1e-5, rtol=0)
    assert (three["id"], three["plan_sha256"], three["workers"]) == (alone["id"], alone["plan_sha256"], 3)


@pytest.mark.slow
def test_three_uneven_workers_match_one_and_score_each_sample_once(shapes, tmp_path):
    overrides = *SGD, "model.options.norm=group", "train.max_steps=30", "data.val_share=0.02", "train.accumulate=2"
    overrides += "mix.mixup_alpha=1", "mix.cutmix_alpha=1", "optimizer.clip_norm=0.5", "log.per_rank=true"
    overrides += "model.options.spare=true", "distributed.find_unused_parameters=true", "distributed.bucket_mb=0.001"
    alone, (three, _) = train_alone(shapes, tmp_path, overrides), Training(shapes, tmp_path, *overrides).run(procs=3)
    assert_same_weights(three, alone, tmp_path)
    assert three["val_metrics"] == alone["val_metrics"] and three["val_metrics"]["samples"] < 3

    boards = Path(three["bundle"]).with_name("tensorboard")
    own_losses = [scalars(boards / f"rank-{rank}", "loss")[30] for rank in range(3)]
    assert len(set(own_losses)) == 3 and sum(own_losses) / 3 == pytest.approx(scalars(boards / "all", "loss")[30])


@pytest.mark.faults
def test_with_sync_bn_three_workers_match_one_with_batchnorm(shapes, tmp_path):
    overrides = *SGD, "train.max_steps=30", "train.sync_bn=true", "train.precise_bn_batches=3"
    three, _ = Training(shapes, tmp_path, *overrides).run(procs=3)
    assert_same_weights(three, train_alone(shapes, tmp_path, overrides), tmp_path)


@pytest.mark.slow
def test_of_two_commands_at_once_one_trains_and_the_other_waits(shapes, tmp_path):
    training = Training(shapes, tmp_path)
    pair = [training.start(), training.start()]
    first, second = sorted((json.loads(p.communicate()[0])["training"] for p in pair), key=lambda one: one["reused"])
    assert second == first | {"reused": True} and training.updates() == first["steps"]


@pytest.mark.slow
def test_a_workers_failure_reaches_the_user_as_one_message_and_is_not_retried(shapes, tmp_path):
    training = Training(shapes, tmp_path)
    process = training.start(2, {"in": "step", "at": 3, "rank": 1, "do": "raise"}, command="run")
    output, errors = process.communicate()
    assert (process.returncode, output) == (1, "") and "Traceback" not in errors and "Restarting" not in errors
    assert "error: Worker 1 failed with ValueError: a fault in the model" in errors
    assert training.status()["state"] == "failed"


@pytest.mark.faults
@pytest.mark.long
def test_a_worker_with_loading_processes_stops_resumes_and_gives_the_same_weights(shapes, tmp_path):
    unbroken, _ = Training(shapes, tmp_path / "unbroken", "train.epochs=30").run()
    training = Training(shapes, tmp_path / "stopped", "train.epochs=30")
    process = training.start(fault={"in": "step", "at": 9, "do": "sleep", "seconds": 6, "once": str(tmp_path / "once")})
    training.wait_for_step(process, 1)
    (worker,) = training.pids()
    helpers = [int(pid) for pid in Path(f"/proc/{worker}/task/{worker}/children").read_text().split()]
    for pid in (worker, *helpers):
        os.kill(pid, signal.SIGTERM)
    process.terminate()
    process.communicate()
    assert process.returncode == 143 and len(helpers) == 2 and training.status()["state"] == "stopped"
    wait_until_gone(helpers)
    resumed, _ = training.run()
    assert resumed["resumed_from_step"] > 0 and resumed["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.faults
@pytest.mark.long
def test_three_workers_match_one_on_a_model_with_sparse_gradients(shapes, tmp_path):
    overrides = *SGD, "optimizer.momentum=0", "optimizer.weight_decay=0", "optimizer.options.foreach=false"
    overrides += "model.options.norm=group", "model.options.sparse=true", "train.max_steps=10"
    three, _ = Training(shapes, tmp_path, *overrides).run(procs=3)
    assert_same_weights(three, train_alone(shapes, tmp_path, overrides), tmp_path)
