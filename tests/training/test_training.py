import hashlib
import json
import math

import numpy as np
import pytest
import timm
import torch

from batch_loading import step_inputs
from helpers import DALI, SMALL_NET, curve, manifest, scalars, start_run, tiny_task, train_here
from kfvision.errors import InputError
from kfvision.launch.spec import check_early
from kfvision.tasks import load_task
from kfvision.tasks.classify.task import Classify
from kfvision.workspace import Workspace


def hashes(run):
    result = run.folder.read_result()
    return result["weights_sha256"], result["plan_sha256"]


def test_the_loop_learns_what_a_plain_one_does(new_dataset):
    task = tiny_task("optimizer.name=SGD", "optimizer.lr=0.01", "schedule.warmup_epochs=0", "train.max_steps=4")
    dataset = new_dataset()
    unused = start_run(task, dataset)
    network = timm.create_model("test_resnet", num_classes=3)
    network.load_state_dict(unused.learner.model.state_dict())
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    keys, plan_hash = [row["key"] for row in manifest(dataset) if row["split"] == "train"], hashlib.sha256().digest()
    for (batch,), numbers in step_inputs(unused, range(1, 5)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network((batch.images / 255 - 0.5) / 0.5), batch.targets["class"]).backward()
        optimizer.step()
        scheduler.step()
        plan_hash = hashlib.sha256(plan_hash + b"".join(keys[number] for number in numbers)).digest()

    run = train_here(task, dataset)
    torch.testing.assert_close(run.learner.model.state_dict(), network.state_dict(), atol=1e-4, rtol=1e-3)
    assert hashes(run)[1] == plan_hash.hex()


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.name=test_resnet", "model.options.drop_rate=0.3", "schedule.warmup_epochs=1"],
        pytest.param(["optimizer.name=SGD", "data.loader=dali"], marks=DALI.marks),
        ["train.precision=fp16", "ema.decay=0.9", "mix.cutmix_alpha=1", "train.precise_bn_batches=2"],
        ["schedule.name=OneCycleLR", "schedule.unit=steps", "select.step=best", "train.accumulate=3"],
        ["schedule.name=ReduceLROnPlateau", "schedule.options.patience=0", "validation.every_steps=2"],
        *([f"optimizer.name={name}"] for name in ("Adagrad", "Adafactor", "ASGD", "NAdam", "RMSprop")),
    ],
    ids=lambda overrides: overrides[0],
)
def test_a_resumed_run_ends_with_the_same_bits_and_rates(new_dataset, overrides):
    task, dataset = tiny_task(SMALL_NET, "log.every_steps=1", *overrides), new_dataset()
    for step in (2, 5, 11):  # in warm-up, at an epoch's end, and in the middle of one
        assert train_here(task, dataset, stop_after=step).folder.read_result() is None
    resumed, unbroken = train_here(task, dataset), train_here(task, new_dataset())
    assert resumed.resumed_from_step == 11 and hashes(resumed) == hashes(unbroken)
    for name in ("lr", "loss", "val_top1"):
        assert curve(resumed, name) == curve(unbroken, name)
    assert resumed.learner.scaler.state_dict() == unbroken.learner.scaler.state_dict()


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ([], [10, 20, 30]),
        (["validation.every_epochs=2"], [20, 30]),
        (["validation.every_epochs=null"], [30]),
        (["validation.every_steps=12"], [12, 24, 30]),
        (["train.epoch_share=0.25"], [3, 5, 8]),
        (["train.max_steps=12"], [10, 12]),
    ],
)
def test_the_whole_val_split_is_scored_at_its_intervals(new_dataset, overrides, steps):
    dataset = new_dataset()
    assert 77 < dataset.split_sizes["train"] <= 80 and dataset.split_sizes["val"] % 8
    run = train_here(tiny_task(SMALL_NET, "train.batch_size=8", *overrides), dataset)
    assert curve(run, "val_samples") == dict.fromkeys(steps, dataset.split_sizes["val"])


def test_curves_tensorboard_the_trace_and_the_benchmark_log(new_dataset):
    overrides = "log.every_steps=3", "log.tensorboard=true", "profile.start_step=4", "profile.steps=2"
    run = train_here(tiny_task(SMALL_NET, *overrides), new_dataset())
    path = run.folder.store.local_path
    assert scalars(path("tensorboard/all"), "loss") == pytest.approx(curve(run, "loss"))
    assert all(0 < share < 1 for share in curve(run, "data_wait_share").values())
    assert all(100 < megabytes < 20_000 for megabytes in curve(run, "memory_mb").values())
    events = json.loads(path("profile/rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == 2
    log = json.loads(path("benchmark.json").read_text())
    assert {one["step"]: one["metrics"]["raw"]["top1"] for one in log["validations"]} == curve(run, "val_top1")
    assert (
        log["best_samples_per_second"] >= log["samples_per_second"] and log["parameters"] == 216 + 16 + 1152 + 32 + 51
    )


def test_a_compiled_model_learns_what_an_eager_one_does(new_dataset):
    frames = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    eager, compiled = (train_here(tiny_task(SMALL_NET, *o), new_dataset()) for o in ([], ["train.compile=aot_eager"]))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > frames
    torch.testing.assert_close(compiled.learner.model.state_dict(), eager.learner.model.state_dict())


def test_deterministic_mode_refuses_a_kernel_that_is_not(new_dataset):
    try:
        start_run(tiny_task(SMALL_NET, "train.deterministic=true"), new_dataset())
        assert not torch.backends.cudnn.benchmark
        with pytest.raises(RuntimeError, match="deterministic"):
            torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("name", "parameters"), [("resnet50-imagenet", 25_557_032), ("resnet50vd-imagenet", 25_576_264)]
)
def test_published_parameter_counts(name, parameters):
    model = load_task(name).method([str(number) for number in range(1000)]).build_model()
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize("name", ["resnet50-vd", "test_vit", "test_convnext", "test_efficientnet"])
def test_other_timm_families_train_at_our_size(new_dataset, name):
    run = train_here(tiny_task(f"model.name={name}", "train.max_steps=1", "train.precision=bf16"), new_dataset())
    assert run.folder.read_result()["steps"] == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.name=resnet5O"], "Did you mean 'resnet50'"),
        (["model.name=resnet18.nope"], "resnet18.a1_in1k"),
        (["model.name=vgg11", "data.size=8"], "does not take data.size 8"),
        (["model.options.widht=3"], "widht.*model.options"),
        (["model.options.pretrained=true"], "Use model.pretrained"),
        (["model.name=no_such_module:build"], "cannot be found.*PYTHONPATH"),
        (["model.name=small_net:nothing"], "cannot be imported"),
        (["model.name=builtins:dict"], "no torch module"),
        ([SMALL_NET, "model.pretrained=true"], "no published weights"),
        (["model.pretrained=ture"], "ture does not exist"),
        (["model.freeze=layer9"], "model.freeze: 'layer9' matches nothing"),
        (["retrain.start=champion", "model.reset=head"], "model.reset: 'head' matches nothing.*fc"),
        (["model.freeze=*"], "Every layer is frozen"),
        (["optimizer.groups=[{match: stem}]"], r"optimizer.groups.0.match: 'stem' matches nothing"),
        (["optimizer.name=AdamV"], "Did you mean 'Adam"),
        (["optimizer.name=LBFGS"], "Choose another"),
        (["optimizer.name=Rprop"], "has no weight decay"),
        (["optimizer.options.nesterov=true"], "no argument of AdamW"),
        (["optimizer.options.amsgrad=maybe"], "true or false"),
        (["optimizer.options.lr=1"], "Set optimizer.lr"),
        (["schedule.name=cosin"], "Did you mean 'cosine'"),
        (["schedule.name=StepLR"], "step_size.*schedule.options"),
        (["train.compile=inducter"], "no backend"),
        (["checkpoint.best_by=[top1, top3]"], "'top3', but the metrics are: top1, top5"),
    ],
)
def test_a_part_that_cannot_be_built_is_named_before_any_work(tmp_path, overrides, expected):
    with pytest.raises(InputError, match=expected):
        check_early(tiny_task(*overrides), Workspace.create(str(tmp_path)))


def test_a_tasks_numpy_and_nan_metrics_do_not_end_the_run(new_dataset, monkeypatch):
    figures = iter([(0.5, math.nan), (math.nan, 0.25), (0.25, 0.25)])
    monkeypatch.setattr(
        Classify, "metrics", lambda *_: dict(zip(("top1", "top5"), np.float32(next(figures)), strict=True))
    )
    run = train_here(tiny_task(SMALL_NET, "select.step=best"), new_dataset())
    assert list(curve(run, "val_top1").values()) == [0.5, 0.25]
    assert run.folder.read_result()["val_metrics"].keys() == {"top1", "samples"}
