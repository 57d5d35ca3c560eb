"""The five published schedules at their milestones, and torch's by name."""

import math

import pytest
import torch

from kfvision.errors import InputError
from kfvision.tasks import load_task
from kfvision.training.intervals import Intervals
from kfvision.training.lr_schedule import LrSchedule, check_whole_schedule
from kfvision.training.selection import ModelSelection

IMAGENET = 1_281_167


def schedule_of(recipe, samples, *overrides):
    task = load_task(recipe, overrides)
    intervals = Intervals(task.recipe, samples)
    return LrSchedule(intervals, ModelSelection(task)), intervals


def assert_rates(schedule, expected):
    assert {step: schedule.lr(step) for step in expected} == pytest.approx(expected, rel=1e-4)


def test_resnet50():
    schedule, intervals = schedule_of("resnet50-imagenet", IMAGENET)
    assert intervals.steps == 600_548  # 120 x 1,281,167 / 256
    assert_rates(
        schedule, {1: 0.1, 150_137: 0.1, 150_138: 0.01, 300_274: 0.01, 300_275: 0.001, 450_412: 1e-4, 600_548: 1e-4}
    )
    optimizer = intervals.recipe.optimizer
    assert (optimizer.name, optimizer.momentum, optimizer.weight_decay, optimizer.decay_norms) == (
        "SGD",
        0.9,
        1e-4,
        True,
    )


def test_resnet50_vd():
    schedule, intervals = schedule_of("resnet50vd-imagenet", IMAGENET)
    assert intervals.steps == 1_000_912 and schedule.lr(1_000_912) < 1e-10
    assert_rates(schedule, {1: 0.1, 250_229: 0.05 * (1 + math.sqrt(0.5)), 500_457: 0.05})
    recipe = intervals.recipe
    assert (recipe.optimizer.weight_decay, recipe.loss.label_smoothing, recipe.mix.mixup_alpha) == (7e-5, 0.1, 0.2)


def test_glore_in_samples_and_quarter_epochs():
    overrides = "train.batch_size=64", "optimizer.lr=0.05", "train.epoch_share=0.25", "train.epochs=400"
    overrides += (
        "schedule={unit: samples, milestones: [10.8e6, 15.6e6, 20.4e6], warmup_steps: 1500, warmup_from: 0.1}",
    )
    schedule, intervals = schedule_of("resnet50-imagenet", 240_000, *overrides)
    assert intervals.steps * 64 == 24e6 and [intervals.validates(step) for step in (937, 938, 1875)] == [
        False,
        True,
        True,
    ]
    assert_rates(
        schedule, {750: 0.0275, 1500: 0.05, 168_750: 0.05, 168_751: 5e-3, 243_751: 5e-4, 318_750: 5e-4, 318_751: 5e-5}
    )


@pytest.mark.parametrize(("samples", "warmup"), [(117_264, 1000), (8000, 500)])
def test_salience_detr_warms_up_for_the_shorter_of_1000_steps_and_an_epoch(samples, warmup):
    overrides = "train={batch_size: 16, epochs: 12}", "optimizer.lr=1e-4", "schedule.milestones=10"
    overrides += ("schedule={warmup_steps: 1000, warmup_epochs: 1, warmup_from: 0.001}",)
    schedule, drop = schedule_of("resnet50-imagenet", samples, *overrides)[0], samples * 10 // 16
    assert_rates(schedule, {warmup // 2: 5.005e-5, warmup: 1e-4, drop: 1e-4, drop + 1: 1e-5})


def test_fastpose():
    overrides = "train={batch_size: 512, epochs: 270}", "optimizer.lr=1e-3", "schedule.milestones=[170, 200]"
    schedule, _ = schedule_of("resnet50-imagenet", 512 * 292, *overrides)
    assert_rates(schedule, {170 * 292: 1e-3, 170 * 292 + 1: 1e-4, 200 * 292: 1e-4, 200 * 292 + 1: 1e-5})


def test_lgt_net_through_a_torch_scheduler():
    overrides = "train={batch_size: 6, epochs: 1000}", "optimizer.lr=3e-4", "schedule.warmup_epochs=0"
    schedule, _ = schedule_of(
        "digits", 1647, *overrides, "schedule={name: StepLR, options: {step_size: 20, gamma: 0.9}}"
    )
    assert_rates(schedule, {1: 3e-4, 5490: 3e-4, 5491: 2.7e-4, 10_981: 2.43e-4, 274_500: 3e-4 * 0.9**49})


def test_warm_up_is_at_most_half_of_the_training():
    overrides = "train.max_steps=12", "optimizer.lr=2", "schedule.warmup_epochs=0"
    assert_rates(schedule_of("digits", 999, *overrides, "schedule.warmup_steps=4")[0], {1: 0.5, 4: 2, 5: 2, 9: 1})
    assert_rates(schedule_of("digits", 999, *overrides, "schedule.warmup_steps=99")[0], {3: 1, 6: 2})


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("OneCycleLR", "{pct_start: 0.2}", {"max_lr": 0.005, "total_steps": 20, "pct_start": 0.2}),
        ("CosineAnnealingLR", "{eta_min: 1e-4}", {"T_max": 20, "eta_min": 1e-4}),
        ("CosineAnnealingWarmRestarts", "{T_0: 6}", {"T_0": 6}),
        ("CyclicLR", "{base_lr: 1e-3, step_size_up: 4}", {"base_lr": 1e-3, "max_lr": 0.005, "step_size_up": 4}),
        ("PolynomialLR", "{total_iters: 15, power: 2}", {"total_iters": 15, "power": 2}),
    ],
)
def test_a_torch_scheduler_gives_its_own_rates_from_any_step(name, ours, theirs):
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.005), {}
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **theirs)
    for step in range(1, 21):
        expected[step] = optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()
    overrides = "train.max_steps=20", f"schedule={{name: {name}, unit: steps, warmup_epochs: 0, options: {ours}}}"
    assert_rates(schedule_of("digits", 999, *overrides)[0], expected)
    assert_rates(schedule_of("digits", 999, *overrides)[0], {13: expected[13]})


def test_the_rate_drops_on_a_plateau():
    overrides = "schedule={name: ReduceLROnPlateau, warmup_epochs: 0, options: {patience: 1, factor: 0.5}}"
    schedule, _ = schedule_of("digits", 999, overrides)
    seen = [{"step": n, "metrics": {"raw": {"top1": top1}}} for n, top1 in enumerate([0.5, 0.6, 0.6, 0.55, 0.7])]
    assert [schedule.lr(count, seen[:count]) for count in range(1, 6)] == [0.005, 0.005, 0.005, 0.0025, 0.0025]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("MultiStepLR", "{milestones: '1,2'}", "list of whole numbers"),
        ("MultiStepLR", "{milestones: [0.5, 1.5]}", "list of whole numbers"),
        ("ExponentialLR", "{gamma: -0.9}", "at step 11: the rate becomes -0.0045"),
        ("ExponentialLR", "{gamma: '0,9'}", "at step 11"),
        ("OneCycleLR", "{total_steps: 2}", "at step 31"),
        ("StepLR", "{step_size: 0}", "at step 11"),
    ],
)
def test_a_torch_schedule_that_would_go_wrong_on_the_way_is_refused_at_the_start(name, options, expected):
    task = load_task("digits", [f"schedule.name={name}", f"schedule.options={options}"])
    with pytest.raises(InputError, match=expected):
        check_whole_schedule(Intervals(task.recipe, 640), ModelSelection(task))


def test_a_polynomial_schedule_spans_the_run():
    schedule, _ = schedule_of("digits", 640, "schedule.name=PolynomialLR", "train.epochs=8", "schedule.warmup_epochs=0")
    assert_rates(schedule, {1: 0.005, 41: 0.0025, 80: 0.005 / 8})


def test_linear_falls_in_a_straight_line_from_the_end_of_the_warm_up():
    overrides = "train.epochs=1", "train.batch_size=1", "optimizer.lr=1", "schedule.warmup_epochs=0.25"
    assert_rates(schedule_of("classify-resnet-small", 14, *overrides)[0], {2: 0.5, 4: 1, 5: 1, 10: 0.5, 14: 0.1})


@pytest.mark.parametrize(
    ("samples", "overrides", "steps"),
    [(64, [], 50), (3200, [], 100), (64, ["train.epochs=3"], 6), (64, ["train.max_steps=7"], 7)],
)
def test_auto_epochs_are_one_or_fifty_steps_unless_the_user_says_otherwise(samples, overrides, steps):
    intervals = schedule_of("classify-resnet-small", samples, *overrides)[1]
    assert intervals.steps == steps
    assert sum(map(intervals.validates, range(steps + 1))) == (3 if steps == 6 else 1)
