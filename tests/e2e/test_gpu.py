"""The trainer on a CUDA device. Those of the loaders are beside their tests on the CPU."""

import json
import subprocess
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from helpers import SMALL_NET, curve, prepared, start_run, tiny_task, train_here
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.launch.spec import check_early
from kfvision.models import salience_detr
from kfvision.system.machine import has_dali
from kfvision.tasks.detect import losses
from real_workers import Training
from tiny_tasks import TINY_TASKS

pytestmark = pytest.mark.gpu

GPU = "cuda:0"
EVERYTHING = (
    "ema.decay=0.9",
    "mix.mixup_alpha=0.2",
    "mix.cutmix_alpha=1",
    "train.accumulate=2",
    "optimizer.clip_norm=1",
)


@pytest.fixture(scope="module", params=list(TINY_TASKS))
def tiny(request, tmp_path_factory):
    one = TINY_TASKS[request.param]
    return SimpleNamespace(recipe=one.recipe, task=one.task, data=one.write(tmp_path_factory.mktemp(request.param)))


@pytest.mark.parametrize(("asked", "used"), [("auto", "bf16"), ("fp16", "fp16"), ("fp32", "fp32")])
def test_it_learns_in_each_precision(new_dataset, asked, used):
    run = train_here(tiny_task("train.epochs=15", f"train.precision={asked}"), new_dataset(), device=GPU)
    result = run.folder.read_result()
    assert (result["precision"], result["loader"]) == (used, "dali" if has_dali() else "torch")
    assert result["val_metrics"]["top1"] > 0.9 and min(curve(run, "device_memory_mb").values()) > 0


def test_its_losses_are_those_of_the_cpu(new_dataset):
    task = tiny_task(SMALL_NET, "train.max_steps=8", "log.every_steps=1", "data.loader=torch", *EVERYTHING)
    on_gpu, on_cpu = (curve(train_here(task, new_dataset(), device=device), "loss") for device in (GPU, "cpu"))
    assert on_gpu == pytest.approx(on_cpu, abs=5e-3)  # cuDNN convolves in TF32


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_deterministic_run_resumes_to_the_same_bits(new_dataset, precision):
    task = tiny_task(
        "train.deterministic=true", f"train.precision={precision}", "model.options.drop_rate=0.2", *EVERYTHING
    )
    unbroken, dataset = train_here(task, new_dataset(), device=GPU).folder.read_result(), new_dataset()
    train_here(task, dataset, stop_after=7, device=GPU)
    resumed = train_here(task, dataset, device=GPU).folder.read_result()
    assert resumed["resumed_from_step"] == 7 and resumed["weights_sha256"] == unbroken["weights_sha256"]


@pytest.mark.parametrize(("first", "then"), [(GPU, "cpu"), ("cpu", GPU)])
def test_a_checkpoint_resumes_on_the_other_kind_of_device(new_dataset, first, then):
    task, dataset = tiny_task(SMALL_NET, "train.max_steps=8", "log.every_steps=1", "data.loader=torch"), new_dataset()
    train_here(task, dataset, stop_after=4, device=first)
    moved = train_here(task, dataset, device=then)
    assert moved.resumed_from_step == 4
    assert curve(moved, "loss") == pytest.approx(curve(train_here(task, new_dataset()), "loss"), abs=5e-3)


def test_each_task_trains_as_on_the_cpu(tiny, tmp_path):
    def train(name, *settings, device=GPU):
        return train_here(task := tiny.task(*settings), prepared(task, tiny.data, tmp_path / name)[0], device=device)

    settings = "train.max_steps=1", "data.loader=torch"
    on_cpu = curve(train("cpu", *settings, device="cpu"), "loss")
    assert curve(train("gpu", *settings), "loss") == pytest.approx(on_cpu, rel=0.05)
    assert train("gpu", "train.precision=bf16").folder.read_result()["steps"] == 8


def test_each_task_is_deterministic_on_request_or_is_refused(tiny, tmp_path):
    task = tiny.task("train.deterministic=true", "train.precision=bf16")
    datasets = [prepared(task, tiny.data, tmp_path / name)[0] for name in ("first", "second")]
    if task.not_deterministic_on_cuda:
        with pytest.raises(InputError, match="CUDA cannot"):
            check_early(task, datasets[0].workspace)
        with pytest.raises(RuntimeError, match="deterministic implementation"):  # so the refusal is still needed
            train_here(task, datasets[0], device=GPU)
    else:
        first, second = (train_here(task, dataset, device=GPU).folder.read_result() for dataset in datasets)
        assert first["weights_sha256"] == second["weights_sha256"]


@contextmanager
def waits_are(mode):
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_waits_only_for_detections_suppression_and_matching(tiny, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(salience_detr, "nms", waits_are("default")(salience_detr.nms))
    monkeypatch.setattr(losses, "hungarian_pairs", waits_are("default")(losses.hungarian_pairs))
    settings = [one for one in EVERYTHING if tiny.recipe == "digits" or not one.startswith("mix.")]
    task = tiny.task(f"train.precision={precision}", "data.loader=torch", *settings)
    with closing(start_run(task, prepared(task, tiny.data, tmp_path)[0], GPU)) as run:
        run.start_loading()

        def step(number):
            inputs, _ = run.next_inputs()
            return run.learner.step(number, inputs.micro_batches, run.agree(inputs, False).counts, 1e-4)

        step(1)
        with waits_are("error"):
            last = [step(number) for number in range(2, 9)][-1]
            with pytest.raises(RuntimeError, match="synchronizing"):
                sum(last.values()).item()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_has_the_losses_of_an_eager_one(new_dataset, mode):
    settings = (SMALL_NET, "train.max_steps=12", "log.every_steps=3", *EVERYTHING)
    eager = train_here(tiny_task(*settings), new_dataset(), device=GPU)
    task = tiny_task(*settings, "train.compile=inductor", f"train.compile_mode={mode}")
    assert curve(train_here(task, new_dataset(), device=GPU), "loss") == pytest.approx(curve(eager, "loss"), abs=5e-3)


def test_fp8_follows_bf16(new_dataset):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs compute capability 8.9")
    settings = ("model.name=test_vit", "train.epochs=6", "optimizer.lr=0.001")
    bf16, fp8 = (
        curve(train_here(tiny_task(*settings, f"train.precision={name}"), new_dataset(), device=GPU), "loss")
        for name in ("bf16", "fp8")
    )
    assert fp8 != bf16 and fp8 == pytest.approx(bf16, abs=0.05) and fp8[max(fp8)] < fp8[min(fp8)]


def test_a_trace_holds_the_devices_kernels(new_dataset):
    run = train_here(tiny_task("profile.start_step=2", "train.max_steps=8"), new_dataset(), device=GPU)
    events = json.loads(run.folder.store.read("profile/rank-0.json"))["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)


def test_predictions_are_those_of_the_cpu(new_dataset, shapes, monkeypatch):
    bundle = Bundle(train_here(tiny_task(), new_dataset(), device=GPU).folder.bundle)
    files = [path.read_bytes() for path in sorted(shapes.rglob("*.png"))]
    on_gpu = list(Predictor(bundle).predict(files))
    monkeypatch.setattr("kfvision.inference.predictor.choose_device", lambda: torch.device("cpu"))
    for ours, theirs in zip(on_gpu, Predictor(bundle).predict(files), strict=True):
        assert ours["label"] == theirs["label"] and ours["score"] == pytest.approx(theirs["score"], abs=1e-4)


def test_a_real_worker_gets_the_device_and_survives_a_kill(shapes, tmp_path):
    settings = ("train.deterministic=true", "checkpoint.every_steps=4", *EVERYTHING)
    unbroken, _ = Training(shapes, tmp_path / "unbroken", *settings).run()
    fault = {"in": "step", "at": 21, "do": "SIGKILL", "once": str(tmp_path / "once")}
    killed, _ = Training(shapes, tmp_path / "killed", *settings).run(fault=fault)
    assert (killed["device"], killed["restarts"]) == ("cuda", 1) and killed["resumed_from_step"] > 0
    assert killed["weights_sha256"] == unbroken["weights_sha256"]


def test_a_worker_whose_device_runs_out_of_memory_takes_more_micro_batches(shapes, tmp_path):
    result, said = Training(shapes, tmp_path, "model.options.room=8", "faults.restarts=0").run()
    assert (result["device"], result["pieces"]) == ("cuda", 2) and "ran out of memory in a step" in said


def test_with_sync_bn_two_gpus_match_one(shapes, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    settings = "optimizer.name=SGD", "optimizer.lr=0.05", "train.max_steps=10", "train.precision=fp32"

    def weights(name, procs, *more):
        result, _ = Training(shapes, tmp_path / name, *settings, *more, NVIDIA_TF32_OVERRIDE="0").run(procs)
        assert (result["device"], result["workers"]) == ("cuda", procs)
        return load_file(f"{result['bundle']}/weights.safetensors")

    one = weights("one", 1)
    torch.testing.assert_close(weights("synced", 2, "train.sync_bn=true"), one, atol=1e-4, rtol=0)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(weights("apart", 2), one, atol=1e-4, rtol=0)


def test_the_preflight_makes_no_cuda_context():
    code = (
        "import torch; from kfvision.launch.preflight import check_parts; from kfvision.tasks import load_task;"
        "torch.set_default_device('cuda'); check_parts(load_task('digits')); assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
