"""Each feature of a step against a plain loop, a peer library or a hand-worked case."""

import copy
from random import Random

import pytest
import timm
import torch
from scipy.stats import beta, kstest
from timm.loss import SoftTargetCrossEntropy
from timm.optim import param_groups_weight_decay
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torch.optim.swa_utils import update_bn

from batch_loading import step_inputs
from helpers import SMALL_NET, batches_of, curve, start_run, tiny_task, train_here
from kfvision.data.loading.batch import mix_images
from kfvision.data.loading.plan import MixPlan, plan_mix
from kfvision.errors import InputError
from kfvision.launch.preflight import check_own_devices
from kfvision.recipe.schema import MixSection
from kfvision.system.devices import choose_device
from kfvision.tasks.protocol import Method
from kfvision.training.batch_norm import estimating_statistics
from kfvision.training.distributed import World
from kfvision.training.ema import ModelEma
from kfvision.training.mixed_precision import convert_to_fp8
from kfvision.training.optimizer import parameter_groups

PLAIN = SMALL_NET, "schedule.name=constant", "schedule.warmup_epochs=0", "optimizer.lr=0.05", "train.max_steps=4"
SGD = *PLAIN, "optimizer.name=SGD", "optimizer.weight_decay=0"


def plain_loop(run, make_optimizer, loss=cross_entropy, before_update=lambda model: None):
    """Gives the weights after each step."""
    model, states = copy.deepcopy(run.learner.model), []
    optimizer = make_optimizer(model)
    for images, labels in batches_of(run, range(1, 5)):
        optimizer.zero_grad()
        loss(model(images), labels).backward()
        before_update(model)
        optimizer.step()
        states.append(copy.deepcopy(model.state_dict()))
    return states


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def assert_ends_at(run, expected, tolerance=1e-5):
    torch.testing.assert_close(run.learner.model.state_dict(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "overrides", "arguments"),
    [
        ("SGD", ["optimizer.options.nesterov=true"], {"momentum": 0.9, "nesterov": True}),
        ("rmsprop", ["optimizer.options={alpha: 0.9, eps: 1e-3}"], {"momentum": 0.9, "alpha": 0.9, "eps": 1e-3}),
        ("Adam", ["optimizer.momentum=0.5", "optimizer.options.eps=1e-3"], {"betas": (0.5, 0.999), "eps": 1e-3}),
        ("Adadelta", [], {}),
    ],
)
def test_an_optimizer_by_name(new_dataset, name, overrides, arguments):
    task, kind = (
        tiny_task(*PLAIN, f"optimizer.name={name}", *overrides),
        getattr(torch.optim, name.replace("rms", "RMS")),
    )
    expected = plain_loop(
        start_run(task, new_dataset()), lambda m: kind(m.parameters(), 0.05, weight_decay=0.05, **arguments)
    )
    assert_ends_at(train_here(task, new_dataset()), expected[-1], 1e-4)


def test_groups_scale_the_rate_and_the_first_match_wins(new_dataset):
    groups = (
        "optimizer.groups=[{match: stem.0, lr_scale: 9}, {match: [stem, 'b?dy'], lr_scale: 0.1, weight_decay: 0.5}]"
    )
    task = tiny_task(*SGD, groups, "optimizer.groups.0.lr_scale=2")

    def by_hand(model):
        slow = {"params": [*model.stem[1].parameters(), *model.body.parameters()], "lr": 0.005, "weight_decay": 0.5}
        return torch.optim.SGD(
            [{"params": model.stem[0].weight, "lr": 0.1}, slow, {"params": model.head.parameters()}], 0.05, 0.9
        )

    assert_ends_at(train_here(task, new_dataset()), plain_loop(start_run(task, new_dataset()), by_hand)[-1])


def test_norms_and_the_head_have_rates_of_their_own_times_their_groups(new_dataset):
    scales = (
        "optimizer.norm_lr_scale=2",
        "optimizer.head_lr_scale=4",
        "optimizer.groups=[{match: stem.1, lr_scale: 0.5}]",
    )
    task = tiny_task(*SGD, *scales)

    def by_hand(model):
        plain = {"params": [*model.stem.parameters(), model.body[0].weight]}
        faster = {"params": model.body[1].parameters(), "lr": 0.1}, {"params": model.head.parameters(), "lr": 0.2}
        return torch.optim.SGD([plain, *faster], 0.05, 0.9)

    assert_ends_at(train_here(task, new_dataset()), plain_loop(start_run(task, new_dataset()), by_hand)[-1])


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_efficientnet_gn"])
def test_no_decay_on_biases_and_norms_as_timm_has_it(name):
    model, section = (
        timm.create_model(name),
        tiny_task("optimizer.decay_biases=false", "optimizer.decay_norms=false").recipe.optimizer,
    )
    ours, theirs = parameter_groups(section, model), param_groups_weight_decay(model, 0.05)
    assert {g["weight_decay"]: set(g["params"]) for g in ours} == {g["weight_decay"]: set(g["params"]) for g in theirs}


def test_accumulation_equals_one_large_batch(new_dataset):
    overrides = *SGD, "model.options.norm=group"
    expected = plain_loop(start_run(tiny_task(*overrides), new_dataset()), sgd)[-1]
    assert_ends_at(train_here(tiny_task(*overrides, "train.accumulate=3"), new_dataset()), expected)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 1e-4), ("bf16", 1e-3)])
def test_clipping_in_each_precision(new_dataset, precision, tolerance):
    def clip(model):
        norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
        assert norm > 0.1
        for parameter in model.parameters():
            parameter.grad *= 0.1 / norm

    task = tiny_task(*SGD, "model.options.norm=group", "optimizer.clip_norm=0.1", f"train.precision={precision}")
    run, types = start_run(task, new_dataset()), set()
    run.learner.model.head.register_forward_hook(lambda *call: types.add(call[2].dtype))
    expected = plain_loop(start_run(task, new_dataset()), sgd, before_update=clip)[-1]
    for step, (micro_batches, _) in enumerate(step_inputs(run, range(1, 5)), 1):
        run.learner.step(step, micro_batches, run.learner.counts(micro_batches), 0.05)
    assert_ends_at(run, expected, tolerance)
    assert types == {{"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[precision]}


def test_an_overflow_in_fp16_skips_the_step_and_halves_the_scale(new_dataset):
    run = start_run(tiny_task(*SGD, "train.precision=fp16", "model.options.norm=group"), new_dataset())
    before, ((micro_batches, _),) = copy.deepcopy(run.learner.model.state_dict()), step_inputs(run, [1])
    overflow = run.learner.model.head.bias.register_hook(lambda gradient: gradient * torch.inf)
    run.learner.step(1, micro_batches, run.learner.counts(micro_batches), 0.05)
    assert_ends_at(run, before, 0)
    assert run.learner.scaler.get_scale() == 512

    overflow.remove()
    run.learner.step(2, micro_batches, run.learner.counts(micro_batches), 0.05)
    for name, parameter in run.learner.model.named_parameters():  # the first real step has no momentum yet
        torch.testing.assert_close(parameter.detach(), before[name] - 0.05 * parameter.grad)


def test_sgd_takes_a_parameter_whose_first_gradient_comes_late(new_dataset):
    dataset = new_dataset()
    first = train_here(tiny_task(*SGD, "model.freeze=stem"), dataset)
    second = train_here(tiny_task(*SGD, "train.max_steps=6", f"train.resume_from={first.job.id}@last"), dataset)
    assert not second.learner.model.stem[0].weight.equal(first.learner.model.stem[0].weight)


def test_fp8_layers_keep_their_names_and_stay_close_in_emulation():
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 3))
    converted, values = copy.deepcopy(plain), torch.randn(16, 32)
    convert_to_fp8(converted, emulate=True)
    assert converted.state_dict().keys() == plain.state_dict().keys()
    assert 0.005 < (converted(values) - plain(values)).norm() / plain(values).norm() < 0.1
    with pytest.raises(InputError, match="no linear layer"):
        convert_to_fp8(plain[1:])
    with pytest.raises(InputError, match=r"fp8, which needs a GPU"):
        check_own_devices(tiny_task(SMALL_NET, "train.precision=fp8"), workers=1)


@pytest.mark.parametrize(
    ("overrides", "loss"),
    [
        (["loss.label_smoothing=0.2"], lambda logits, labels: cross_entropy(logits, labels, label_smoothing=0.2)),
        (["loss.weights.cross_entropy=0.3"], lambda logits, labels: 0.3 * cross_entropy(logits, labels)),
        (
            ["loss.name=binary_cross_entropy"],
            lambda x, y: 3 * binary_cross_entropy_with_logits(x, one_hot(y, 3).float()),
        ),
    ],
)
def test_losses(new_dataset, overrides, loss):
    task = tiny_task(*SGD, *overrides)
    assert_ends_at(train_here(task, new_dataset()), plain_loop(start_run(task, new_dataset()), sgd, loss)[-1])


def test_a_weight_for_a_loss_that_is_not_there_is_named(new_dataset):
    with pytest.raises(InputError, match="'giou', but the losses are: cross_entropy"):
        train_here(tiny_task(*SGD, "loss.weights.giou=2"), new_dataset())


@pytest.mark.parametrize(("warmup", "expected"), [(False, [1.0, 2.9, 5.61]), (True, [90 / 11, 375 / 22, 26.0140])])
def test_the_moving_average_of_10_20_30(warmup, expected):
    """From 0 with a decay of 0.9. With warm-up the decays are 2/11, 3/12 and 4/13."""
    layer = torch.nn.BatchNorm1d(1)
    average = ModelEma(layer, 0.9, warmup)
    for step, value in enumerate(expected, 1):
        layer.bias.data.fill_(10 * step)
        layer.running_mean.fill_(10 * step)
        average.update(step)
        assert [average.model.bias.item(), average.model.running_mean.item()] == pytest.approx([value] * 2, abs=1e-3)


def test_the_ema_follows_the_steps_and_is_scored_beside_them(new_dataset):
    task = tiny_task(*SGD, "ema.decay=0.75", "ema.warmup=false")
    unused = start_run(task, new_dataset())
    expected = unused.learner.model.head.weight.detach().clone()
    for state in plain_loop(unused, sgd):
        expected = 0.75 * expected + 0.25 * state["head.weight"]
    run = train_here(task, new_dataset())
    torch.testing.assert_close(run.learner.models["ema"].head.weight, expected)
    assert curve(run, "val_ema_top1").keys() == curve(run, "val_top1").keys() == {4}


def test_precise_bn_of_two_hand_worked_batches():
    layer = torch.nn.BatchNorm1d(1)
    with estimating_statistics(layer, World(), 1):
        layer(torch.tensor([[1.0], [3.0]]))  # mean 2, variance 2
        layer(torch.tensor([[4.0], [8.0]]))  # mean 6, variance 8
    assert (layer.running_mean.item(), layer.running_var.item(), layer.momentum) == (4, 5, 0.1)
    with pytest.raises(KeyboardInterrupt), estimating_statistics(layer, World(), 1):
        raise KeyboardInterrupt
    assert (layer.running_mean.item(), layer.running_var.item()) == (4, 5)


def test_precise_bn_in_a_run_is_torchs_and_moves_no_weight(new_dataset):
    expected = train_here(tiny_task(*SGD), new_dataset())
    update_bn(batches_of(expected, range(1, 4)), expected.learner.model)
    run = train_here(tiny_task(*SGD, "train.precise_bn_batches=3"), new_dataset())
    assert_ends_at(run, expected.learner.model.state_dict())


def test_mixup_blends_neighbours_and_its_loss_is_timms(new_dataset):
    overrides = *SGD, "train.batch_size=5", "loss.label_smoothing=0.1", "model.options.norm=group"
    (([plain], _),) = step_inputs(start_run(tiny_task(*overrides), new_dataset()), [2])
    run = start_run(tiny_task(*overrides, "mix.mixup_alpha=5", "train.accumulate=2"), new_dataset())
    ((micro_batches, _),) = step_inputs(run, [2])
    share, partners, labels = micro_batches[0].mix.own_share, [1, 0, 3, 2, 3], plain.targets["class"]
    blend = share * plain.images + (1 - share) * plain.images[partners]
    assert (torch.cat([part.images for part in micro_batches]) - blend).abs().max() <= 0.501 and 0.1 < share < 0.9

    model, logits = run.learner.model, []
    model.register_forward_hook(lambda *call: logits.append(call[2]))
    ours = sum(run.method.mixed_losses(model, part, part.mix)["cross_entropy"] for part in micro_batches) / 5
    smoothed = timm.data.mixup.one_hot(labels, 3, on_value=0.9 + 0.1 / 3, off_value=0.1 / 3)
    assert not torch.equal(labels, labels[partners])
    torch.testing.assert_close(
        ours, SoftTargetCrossEntropy()(torch.cat(logits), share * smoothed + (1 - share) * smoothed[partners])
    )
    any_tasks = (
        sum(Method.mixed_losses(run.method, model, part, part.mix)["cross_entropy"] for part in micro_batches) / 5
    )
    torch.testing.assert_close(any_tasks, ours)


def test_cutmix_weighs_the_labels_by_the_box_that_is_really_pasted():
    own, partner = torch.zeros(2, 3, 8, 16, dtype=torch.uint8), torch.ones(2, 3, 8, 16, dtype=torch.uint8)
    mixed, share = mix_images(own, partner, MixPlan(0.75, box_centre=(0.5, 1.0)))  # half of the box is outside
    assert share == 0.875 and mixed[..., 2:6, 12:].all() and mixed.sum() == 2 * 3 * 16 and not own.any()


def test_mixing_draws_anew_at_each_step():
    plans = [plan_mix(MixSection(mixup_alpha=0.2, cutmix_alpha=1, probability=0.8), Random(n)) for n in range(4000)]
    for alpha, cuts in ((0.2, False), (1, True)):
        shares = [plan.own_share for plan in plans if plan and bool(plan.box_centre) == cuts]
        assert len(shares) == pytest.approx(1600, abs=120) and kstest(shares, beta(alpha, alpha).cdf).pvalue > 0.001


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with only a CPU")
def test_devices_that_are_not_there():
    assert choose_device("auto", 1, 2, 2).type == "cpu"
    for kind in ("cuda", "mps", "npu"):
        with pytest.raises(InputError, match=f"train.device is '{kind}', and this machine has none"):
            choose_device(kind)
