"""`train.time_budget_minutes`: the trial, the steps that it comes to, and what is left of it. Nothing is timed."""

import json
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from helpers import SMALL_NET, prepared, tiny_task, train_here
from kfvision.errors import InputError, Stopped
from kfvision.gc.collect import collect
from kfvision.launch.budget import Budget
from kfvision.launch.spec import describe_job
from kfvision.training.distributed import World
from kfvision.training.intervals import Intervals
from kfvision.training.pace import Forecast, Pace
from kfvision.training.run import Run
from kfvision.training.time_trial import mean_step_s, time_training
from real_workers import Training
from small_vit import probing_keys

LONG, MINUTE = "train.epochs=1000", "train.time_budget_minutes=1"


class Workers:
    """A `supervisor.Group` whose whole attempt is `work`."""

    def __init__(self, work, wait=lambda: None):
        self._work, self._wait, self.attempts = work, wait, 0

    def __call__(self, folder):
        self._folder = folder
        return nullcontext(self)

    def start(self):
        self._wait()
        self.attempts += 1
        return 1

    def has_ended(self):
        self._folder.write_result(self._work(self._folder))
        return True

    def end(self, hangs):
        pass

    def abandon(self, reason):
        pass


def here():
    return Workers(lambda folder: time_training(Run(folder, World()), lambda: False))


@pytest.fixture
def simulated(monkeypatch):
    """An hour in a queue, 5 s to start, and a trial of 4 s. A step takes 0.5 s, and a validation 2 s."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("kfvision.launch.budget.time", SimpleNamespace(monotonic=lambda: clock.now))

    def wait():
        clock.now += 3600

    def work(_):
        clock.now += 5 + 4
        return {"first_step": 0, "probe": None, "spared_s": 4, "pace": {"step_s": 0.5, "validation_s": 2}}

    return Workers(work, wait)


@pytest.fixture(scope="module")
def dataset(shapes, tmp_path_factory):
    return prepared(tiny_task(SMALL_NET), shapes, tmp_path_factory.mktemp("budget"))[0]


@pytest.mark.parametrize(
    "keys",
    [
        ["validation.every_epochs=1", "checkpoint.every_steps=7"],
        ["validation.every_epochs=0.01", "checkpoint.every_steps=null", "checkpoint.every_epochs=0.7"],
        ["validation.every_epochs=null"],
        ["validation.every_steps=4", "train.epoch_share=0.3"],
    ],
)
@pytest.mark.parametrize("after", [0, 12])
def test_the_last_step_is_the_last_that_fits_when_the_loop_is_played_through(keys, after):
    recipe = tiny_task(LONG, *keys).recipe

    def played(last):
        ends = Intervals(recipe.with_train(max_steps=last), 100)
        return sum(1 + 5 * ends.validates(step) + 2 * ends.saves(step) for step in range(after + 1, last + 1))

    for seconds in (-3, 7, 8, 50, 51, 99.5):
        fitting = [last for last in range(after + 1, 120) if played(last) <= seconds]
        assert Pace(1, 5, 2).last_step_within(seconds, Intervals(recipe, 100), after) == max(fitting, default=after)


def test_a_round_that_compiles_does_not_count_towards_the_pace():
    assert mean_step_s([(1, 1.0), (1, 40.0), (2, 3.0), (1, 2.0)]) == 1.5


def test_the_forecast_comes_once_from_steady_steps_and_counts_validations():
    forecast, notes = Forecast(Intervals(tiny_task("train.epochs=10").recipe, 1600), 480, trained_share=1), []
    for step, seconds in enumerate([60, 9, 2, 2, 2, 7], 1):
        forecast.record_step(step, seconds)
        notes.append(forecast.note)
    # 995 steps of 2 s, and ten times 30 batches of a third of that.
    assert notes == [""] * 4 + ["The rest of the training will take about 36 minutes, with 10 validations."] * 2


def test_the_budget_covers_both_starts_and_the_trial_but_no_queue_and_is_resolved_once(dataset, simulated):
    keys = SMALL_NET, LONG, "validation.every_steps=10"
    task, answer = Budget(tiny_task(*keys, MINUTE), dataset).resolve(simulated)
    # Of 60 s, 46 are left. 64 steps with 7 validations take just that.
    assert (answer.steps, answer.limited_by) == (64, "budget") and "train.max_steps=64" in answer.note
    assert describe_job(task, dataset) == describe_job(tiny_task(*keys, "train.max_steps=64"), dataset)

    assert Budget(tiny_task(*keys, MINUTE), dataset).resolve(simulated)[1] == answer and simulated.attempts == 1
    best = Budget(tiny_task(*keys, MINUTE, "train.resume_from=best"), dataset).resolve(simulated)[0].recipe.train
    assert (best.max_steps, best.resume_from, simulated.attempts) == (64, "best", 1)
    with pytest.raises(InputError, match="no whole checkpoint"):
        Budget(tiny_task(*keys, "train.time_budget_minutes=2", "train.resume_from=best"), dataset).resolve(simulated)
    Budget(tiny_task(*keys, MINUTE, "train.attempt=1"), dataset).resolve(simulated)
    assert simulated.attempts == 2


@pytest.mark.parametrize(
    ("keys", "limit"),
    [(["train.epochs=2"], "epochs"), ([LONG, "train.max_steps=9"], "max_steps"), (["train.max_steps=9"], "max_steps")],
)
def test_a_training_that_ends_sooner_says_how_to_use_the_rest(dataset, simulated, keys, limit):
    answer = Budget(tiny_task(SMALL_NET, *keys, MINUTE), dataset).resolve(simulated)[1]
    assert (answer.steps, answer.limited_by) == (describe_job(tiny_task(SMALL_NET, *keys), dataset).steps, limit)
    remedy = re.findall(r"train\.\w+=\w+", answer.note.partition("To use the rest")[2])
    longer = Budget(tiny_task(SMALL_NET, *keys, *remedy, MINUTE), dataset).resolve(simulated)[1]
    assert f"About {longer.steps} steps would fit" in answer.note


def test_a_budget_that_the_features_use_up_leaves_the_probe_and_the_features_are_reused(shapes, tmp_path):
    keys = probing_keys(tmp_path)
    dataset, _ = prepared(tiny_task(*keys), shapes, tmp_path / "ws")
    budget = Budget(tiny_task(*keys, LONG, "train.time_budget_minutes=0.00001"), dataset)
    task, answer = budget.resolve(here())
    assert answer.limited_by == "overhead" and "only the probe is fitted" in answer.note
    assert not list(tmp_path.glob("ws/trainings/*"))
    result = train_here(task, dataset).folder.read_result()
    assert (result["id"], result["steps"]) == (describe_job(tiny_task(*keys, "train.epochs=0"), dataset).id, 0)
    assert result["probe"]["computed"] == 0 == budget.with_trials_features(result["probe"])["reused"]


def test_gc_frees_a_trial_that_was_stopped_and_the_next_one_starts_anew(shapes, tmp_path):
    task = tiny_task(SMALL_NET, LONG, "train.time_budget_minutes=0.00001")
    dataset, _ = prepared(task, shapes, tmp_path)

    def stopped_at_its_end(folder):
        assert time_training(Run(folder, World()), lambda: False)["first_step"] == 0
        raise Stopped

    for _ in range(2):
        with pytest.raises(Stopped):
            Budget(task, dataset).resolve(Workers(stopped_at_its_end))
    assert list(tmp_path.glob("trainings/*/checkpoints/*"))
    collected = collect(str(tmp_path), keep_days=0)
    assert not collected.doubts and not collected.unregistered and not list(tmp_path.glob("trainings/*/*"))

    answer = Budget(task, prepared(task, shapes, tmp_path)[0]).resolve(here())[1]
    assert (answer.steps, answer.limited_by) == (1, "overhead") and "Raise train.time_budget_minutes" in answer.note


@pytest.mark.long
@pytest.mark.faults
def test_after_a_kill_in_the_trial_two_commands_share_one_trial_and_end_as_a_run_with_max_steps(shapes, tmp_path):
    keys = "train.epochs=8", "model.options.room=8"
    training = Training(shapes, tmp_path / "budget", *keys, "train.time_budget_minutes=10")
    killed = training.start(fault={"in": "step", "at": 3, "do": "SIGKILL", "launcher": True, "seconds": 60})
    killed.communicate()
    said = [process.communicate() for process in (training.start(), training.start())]
    errors = "".join(text for _, text in said)
    assert all(output for output, _ in said), errors
    first, second = sorted((json.loads(output)["training"] for output, _ in said), key=lambda one: one["reused"])
    assert killed.returncode == -9 and second == first | {"reused": True}
    assert errors.count("Timing a short trial") == 1 and "ran out of memory" not in errors
    assert errors.count("The rest of the training will take") == 1
    assert [path.name for path in training.workspace.glob("trainings/*")] == [first["id"]]

    plain, _ = Training(shapes, tmp_path / "plain", *keys, f"train.max_steps={first['budget']['steps']}").run()
    assert (plain["id"], plain["weights_sha256"]) == (first["id"], first["weights_sha256"])
