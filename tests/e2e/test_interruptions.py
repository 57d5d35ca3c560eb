"""A run that is stopped or killed again and again ends as one that never was."""

import signal
import time
from random import Random

import pytest

from helpers import SMALL_NET, prepared, tiny_task, train_here, wait_for
from real_workers import Training, wait_until_gone

EVERYTHING = (
    *("ema.decay=0.9", "mix.mixup_alpha=0.4", "model.options.dropout=0.3", "train.accumulate=2"),
    *("train.precise_bn_batches=1", "checkpoint.every_steps=7", "distributed.bucket_mb=0.001"),
)
TEN_MOMENTS = ("start", "save", "validation", "any", "any", "save", "validation", "any", "any", "any")


def interrupt(training, procs, number, random, moment, at):
    if moment in ("save", "validation"):
        fault = {"in": moment, "at": at or random.randint(1, 3), "do": number.name, "launcher": True, "seconds": 1}
        process = training.start(procs, fault | {"rank": 0 if moment == "save" else random.randrange(procs)})
    else:
        updates, process = training.updates(), training.start(procs)
        if moment == "start":
            wait_for(lambda: training.status()["state"] == "starting")
            time.sleep(random.uniform(0, 3))
        else:
            wait_for(lambda: training.updates() > updates or process.poll() is not None)
            time.sleep(random.uniform(0, 0.5))
        process.send_signal(number)
    _, errors = process.communicate()
    assert process.returncode == (-9 if number == signal.SIGKILL else 143) and "Traceback" not in errors, errors
    wait_until_gone(training.pids())


def assert_ends_as_unbroken(shapes, tmp_path, procs, number, moments, epochs):
    overrides, random = (*EVERYTHING, f"train.epochs={epochs}"), Random(f"{procs} {number}")
    broken = Training(shapes, tmp_path / "broken", *overrides, FORWARD_SECONDS="0.01")
    for moment, at in moments:
        interrupt(broken, procs, number, random, moment, at)
    resumed, unbroken = broken.run(procs)[0], Training(shapes, tmp_path / "unbroken", *overrides).run(procs)[0]
    for key in ("weights_sha256", "plan_sha256", "steps", "val_metrics", "selected"):
        assert resumed[key] == unbroken[key]
    assert 0 < resumed["resumed_from_step"] < resumed["steps"]
    if number == signal.SIGTERM:
        assert broken.updates() == resumed["steps"], "a finished step was lost"


@pytest.mark.faults
@pytest.mark.parametrize(
    ("procs", "number", "moment"),
    [
        (1, signal.SIGKILL, "save"),
        (2, signal.SIGTERM, "validation"),
        pytest.param(3, signal.SIGKILL, "save", marks=pytest.mark.long),
    ],
)
def test_one_interruption(shapes, tmp_path, procs, number, moment):
    assert_ends_as_unbroken(shapes, tmp_path, procs, number, [(moment, 3)], epochs=8)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("procs", [1, 2, 3])
def test_ten_interruptions(shapes, tmp_path, procs, number):
    assert_ends_as_unbroken(shapes, tmp_path, procs, number, [(moment, None) for moment in TEN_MOMENTS], epochs=50)


@pytest.mark.faults
@pytest.mark.long
def test_stopped_on_two_workers_it_goes_on_with_three_one_and_four(shapes, tmp_path):
    overrides = *EVERYTHING, "train.batch_size=14", "train.epochs=6"
    training = Training(shapes, tmp_path, *overrides)
    for procs in (2, 3, 1):
        training.run(procs, {"in": "step", "at": 9, "do": "SIGTERM", "launcher": True, "seconds": 0.5}, status=143)
        assert training.status()["step"] == training.updates() and training.status()["state"] == "stopped"
    resumed, _ = training.run(procs=4)
    task = tiny_task(SMALL_NET, *overrides)
    alone = train_here(task, prepared(task, shapes, tmp_path / "alone")[0]).folder.read_result()
    assert (resumed["plan_sha256"], training.updates()) == (alone["plan_sha256"], alone["steps"])
