"""Workers that die, hang or are slow, for real."""

import os
import signal
import time

import pytest

from helpers import wait_for
from real_workers import Training, process_facts, wait_until_gone

pytestmark = pytest.mark.faults

OVERRIDES = "checkpoint.every_steps=4", "faults.timeout_s=4", "train.epochs=4"


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    return Training(shapes, tmp_path_factory.mktemp("unbroken"), *OVERRIDES).run(procs=2)[0]


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"in": "step", "at": 12, "do": "SIGKILL"}, ("Worker 1 was killed by SIGKILL", "Worker 1 died")),
        ({"in": "step", "at": 12, "do": "SIGSTOP"}, ("Worker 1 stopped answering: no progress for 4 s",)),
        ({"in": "step", "at": 12, "do": "sleep", "seconds": 999}, ("Worker 1 hung while in the forward pass",)),
        pytest.param(
            {"in": "validation", "at": 3, "do": "sleep", "seconds": 999},
            ("Worker 1 hung while validating",),
            marks=pytest.mark.long,
        ),
    ],
    ids=["dead", "frozen", "hung", "hung in validation"],
)
def test_a_lost_worker_is_named_and_the_group_restarts(shapes, tmp_path, unbroken, fault, named):
    fault = fault | {"rank": 1, "once": str(tmp_path / "once")}
    result, said = Training(shapes, tmp_path, *OVERRIDES).run(2, fault)
    assert any(words in said for words in named) and result["restarts"] == 1, said
    assert result["resumed_from_step"] > 0 and result["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.long
def test_restarts_that_get_nowhere_are_given_up(shapes, tmp_path):
    training = Training(shapes, tmp_path, "faults.restarts=1")
    _, said = training.run(1, {"in": "step", "at": 2, "do": "SIGKILL"}, status=1)
    assert said.count("Restarting") == 1 and "error: Worker 0 was killed by SIGKILL" in said
    assert training.status()["state"] == "failed"


def test_no_worker_outlives_its_torchrun_even_a_frozen_one(shapes, tmp_path):
    training = Training(shapes, tmp_path, "faults.restarts=0")
    process = training.start(2, {"in": "step", "at": 5, "rank": 1, "do": "SIGSTOP"})
    wait_for(lambda: len(training.pids()) == 2 and process_facts(training.pids()[1])[0] == "T")
    os.kill(process_facts(training.pids()[1])[1], signal.SIGKILL)
    wait_until_gone(training.pids())
    assert "Workers 0, 1 died" in process.communicate()[1] and process.returncode == 1


def test_the_workers_of_a_killed_launcher_end_with_it(shapes, tmp_path):
    training = Training(shapes, tmp_path, "train.epochs=9999")
    process = training.start(command="run")
    training.wait_for_step(process, 1)
    process.kill()
    process.communicate()
    assert training.pids()
    wait_until_gone(training.pids())


def test_a_signal_to_every_process_twice_still_saves(shapes, tmp_path):
    training = Training(shapes, tmp_path, "train.epochs=9999", "checkpoint.every_steps=null", "data.val_share=0")
    process = training.start(2, {"in": "save", "at": 1, "do": "sleep", "seconds": 4})
    training.wait_for_step(process, 1)
    for pid in [*training.pids(), process_facts(training.pids()[0])[1], process.pid] * 2:
        os.kill(pid, signal.SIGTERM)
        time.sleep(0.1)  # signals that wait together count as one
    process.communicate()
    (saved,) = training.workspace.glob("trainings/*/checkpoints/*")
    assert process.returncode == 143 and saved.name == f"step-{training.updates():09}.safetensors"


def test_a_signal_to_one_worker_stops_all_at_one_step(shapes, tmp_path):
    training = Training(shapes, tmp_path, "data.val_share=0")
    _, said = training.run(2, {"in": "step", "at": 4, "rank": 1, "do": "SIGTERM"}, status=143)
    assert "Finished work is saved" in said
    (saved,) = training.workspace.glob("trainings/*/checkpoints/*")
    assert training.updates() == 3 and saved.name == "step-000000003.safetensors"  # one pass is DDP's warm-up


@pytest.mark.parametrize(
    ("seconds", "grace", "is_saved"), [(999, 3, False), pytest.param(40, 120, True, marks=pytest.mark.long)]
)
def test_a_slow_store_has_the_grace_period_and_no_more(shapes, tmp_path, seconds, grace, is_saved):
    """torchrun on its own kills its workers after 30 s."""
    overrides = "train.epochs=9999", "checkpoint.every_steps=null", "data.val_share=0", f"faults.grace_s={grace}"
    training = Training(shapes, tmp_path, *overrides)
    process = training.start(fault={"in": "save", "at": 1, "do": "sleep", "seconds": seconds})
    training.wait_for_step(process, 1)
    process.terminate()
    _, said = process.communicate(timeout=90)
    wait_until_gone(training.pids())
    saved = [path.name for path in training.workspace.glob("trainings/*/checkpoints/step-*")]
    assert saved == [f"step-{training.updates():09}.safetensors"] * is_saved
    assert process.returncode == 143 and ("had not saved within 3 s" in said) != is_saved
    assert ("Finished work is saved" if is_saved else "The training has no checkpoint") in said


def test_a_save_that_fails_at_a_stop_is_not_called_saved(shapes, tmp_path):
    training = Training(shapes, tmp_path, "train.epochs=9999", "checkpoint.every_steps=null", "data.val_share=0")
    process = training.start(fault={"in": "save", "at": 1, "do": "raise"}, command="run")
    training.wait_for_step(process, 1)
    process.terminate()
    assert "the steps after 0 are lost" in process.communicate()[1] and process.returncode == 1


def test_a_run_whose_workers_were_killed_at_a_stop_says_what_is_kept(shapes, tmp_path):
    overrides = "train.epochs=9999", "checkpoint.every_steps=4", "data.val_share=0", "faults.grace_s=1"
    training = Training(shapes, tmp_path, *overrides)
    process = training.start(fault={"in": "step", "at": 7, "do": "sleep", "seconds": 999}, command="run")
    training.wait_for_step(process, 5)
    wait_for(lambda: list(training.workspace.glob("trainings/*/checkpoints/step-*")))
    process.terminate()
    said = process.communicate()[1]
    assert process.returncode == 143 and "last checkpoint is of step 4" in said and "is saved" not in said
