"""What a step of each task would ask of a GPU, seen on a CPU."""

import copy

import pytest
import torch
from torchao.float8.float8_linear import Float8Linear

from device_waits import watching
from helpers import prepared, start_run
from kfvision.errors import InputError
from kfvision.launch.preflight import check_determinism
from kfvision.models.glore import AveragePool, Convolution, MaxPool
from kfvision.steps.snapshot import snapshot
from kfvision.training.mixed_precision import convert_to_fp8
from real_workers import Training
from tiny_tasks import TINY_TASKS

EXTRAS = {
    "classify": ("mix.mixup_alpha=0.2", "mix.cutmix_alpha=1"),
    "multilabel": ("mix.mixup_alpha=0.2", "train.balance=classes"),
    "detect": ("augment.keep_aspect=true",),
    "video": ("model.name=resnet10t", "model.options=null", "data.motion_only=false", "data.size=32"),
}
# From the documentation of torch.use_deterministic_algorithms. Bilinear resizing is left out, which torch replaces.
NOT_DETERMINISTIC_ON_CUDA = {
    *("grid_sampler_2d_backward", "avg_pool3d_backward", "max_pool3d_with_indices_backward", "nll_loss2d_forward"),
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward", "adaptive_max_pool2d_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "upsample_bicubic2d_backward", "histc", "median"),
}


@pytest.fixture(scope="module", params=list(TINY_TASKS))
def stepped(request, tmp_path_factory):
    """The run, and what was seen in its second step."""
    tiny, folder = TINY_TASKS[request.param], tmp_path_factory.mktemp(request.param)
    everything = "ema.decay=0.9", "optimizer.clip_norm=1", "train.accumulate=2", "train.deterministic=true"
    task = tiny.task(*everything, "train.device=cpu", "train.precision=bf16", *EXTRAS.get(request.param, ()))
    run = start_run(task, prepared(task, tiny.write(folder / "data"), folder / "ws")[0])
    try:
        run.start_loading()
        for step in (1, 2):
            inputs, _ = run.next_inputs()
            with watching() as watch:
                run.learner.step(step, inputs.micro_batches, run.agree(inputs, False).counts, 1e-4)
    finally:
        torch.use_deterministic_algorithms(False)
        run.close()
    return run, watch, inputs.micro_batches[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda values: values.sum().item(),
        lambda values: values[values > 0],
        lambda values: values[[0, 1]],
        lambda values: values.nonzero(),
        lambda values: values.new_tensor([1.0]),
        lambda values: torch.tensor([1.0], device=values.device),
        lambda values: torch.ones(1).to(values.device),
        lambda values: values.repeat_interleave(values.long()),
    ],
)
def test_each_kind_of_wait_is_seen(call):
    with watching() as watch:
        call(torch.ones(3))
    assert watch.waits == {"elsewhere": 1}


def test_a_step_waits_only_for_detections_suppression_and_matching(stepped):
    run, watch, _ = stepped
    # One for each of the four images. In each of two pieces, one copy and NumPy's view of it.
    assert watch.waits == ({"_survivors": 4, "hungarian_pairs": 4} if run.task.recipe.task == "detect" else {})


def test_a_task_says_so_if_cuda_cannot_train_it_deterministically(stepped):
    run, watch, _ = stepped
    assert "convolution_backward" in watch.kernels
    assert bool(watch.kernels & NOT_DETERMINISTIC_ON_CUDA) == bool(run.task.not_deterministic_on_cuda)


def test_fp8_takes_the_place_of_bf16_and_never_of_fp32(stepped):
    run, _, batch = stepped
    model, in_fp32 = copy.deepcopy(run.learner.model), set()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(
                lambda *_, name=name: None if torch.is_autocast_enabled("cpu") else in_fp32.add(name)
            )
    run.learner.loss_sums(model, batch)
    assert bool(in_fp32) == (run.task.recipe.task in ("detect", "video", "layout"))

    model.fitting = torch.nn.Linear(16, 16)
    convert_to_fp8(model, emulate=True)
    converted = {name for name, layer in model.named_modules() if isinstance(layer, Float8Linear)}
    assert "fitting" in converted and not converted & in_fp32


@pytest.mark.parametrize("pool", [MaxPool(), AveragePool(1), AveragePool(2)])
def test_videos_deterministic_pooling_gives_the_same(pool):
    maps = torch.randn(2, 3, 5, 7, 8)
    usual = pool(maps)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(pool(maps), usual)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("frames", [1, 2, 3])
def test_a_convolution_over_few_frames_has_the_gradient_of_fp32_in_bf16(frames):
    layer, clips = Convolution(32, 16, (3, 1, 1), padding=(1, 0, 0)), torch.randn(4, 32, frames, 4, 4)
    (exact,) = torch.autograd.grad(layer(clips).square().sum(), layer.weight)
    with torch.autocast("cpu"):
        total = layer(clips).float().square().sum()
    assert (torch.autograd.grad(total, layer.weight)[0] - exact).norm() < 0.02 * exact.norm()


def test_deterministic_detection_on_cuda_is_refused_before_any_picture_is_read(tmp_path):
    tiny = TINY_TASKS["detect"]
    with pytest.raises(InputError, match=r"grid_sample.*train\.deterministic=false"):
        snapshot(
            tiny.task("train.deterministic=true", "train.device=cuda"),
            str(tiny.write(tmp_path / "data")),
            str(tmp_path / "ws"),
        )
    assert not list(tmp_path.glob("ws/shards/*"))
    with pytest.raises(InputError, match="grid_sample"):
        check_determinism(tiny.task("train.deterministic=true"), has_cuda=lambda: True)
    for settings in (("train.deterministic=true", "train.device=cpu"), ()):
        check_determinism(tiny.task(*settings), has_cuda=lambda: True)


@pytest.mark.faults
def test_a_models_own_kernel_that_is_not_deterministic_is_the_recipes_fault(shapes, tmp_path):
    fault = {"in": "step", "at": 1, "do": "put"}
    _, said = Training(shapes, tmp_path, "train.deterministic=true").run(fault=fault, status=2)
    assert "put_ has no deterministic" in said and "train.deterministic=false" in said
