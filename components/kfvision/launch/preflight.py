"""Builds a recipe's model, optimizer and LR schedule once, so that a fault in them is named before any work starts.

This runs in the caller's process. The answer is stored in the workspace, so the same recipe needs no torch again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.recipe.schema import Recipe
from kfvision.storage import Store
from kfvision.storage.records import read_record, read_sound_record, write_record
from kfvision.system import user_code
from kfvision.system.machine import may_have_accelerator
from kfvision.tasks.protocol import Method, Task
from kfvision.training.intervals import Intervals
from kfvision.training.selection import ModelSelection
from kfvision.workspace import Workspace

if TYPE_CHECKING:
    import torch

_USUAL_BACKENDS = ("inductor", "cudagraphs", "aot_eager", "eager")
_BACKEND_PACKAGES = {"tvm": "tvm", "onnxrt": "onnxruntime", "openxla": "torch_xla", "openxla_eval": "torch_xla"}
_FP8_NEEDS_A_GPU = "train.precision is fp8, which needs a GPU of compute capability 8.9 or more. Use bf16."
SOME_CLASSES = ("a", "b")  # the data's are not known yet


def resolved_model(task: Task, workspace: Workspace) -> dict[str, Any]:
    """The recipe's `model` section, with the values of today for whatever could resolve differently later."""
    resolved = resolve_once(workspace.weights(), _checked_keys(task), lambda: check_parts(task))
    return task.recipe.model.model_dump(mode="json") | resolved


def resolve_once(
    store: Store, question: object, find: Callable[[], dict[str, Any]], anew: bool = False
) -> dict[str, Any]:
    """The answer that was stored for this question, or else a new one."""
    key = f"resolved/{content_id(question)}.json"
    answer = None if anew else read_sound_record(store, key, "starting-point")
    if answer is None:
        write_record(store, key, "starting-point", find())
        answer = read_record(store, key, "starting-point")
    return answer


def check_parts(task: Task) -> dict[str, Any]:
    """Gives what the task resolved of the `model` section."""
    import torch

    from kfvision.training.fine_tuning import freeze_layers
    from kfvision.training.mixed_precision import convert_to_fp8
    from kfvision.training.optimizer import build_optimizer, matching

    recipe = task.recipe
    with isolated_torch():
        try:
            method = task.method(SOME_CLASSES)
        except TypeError as error:  # a user's subclass that lacks a member
            raise InputError(f"The task '{recipe.task}' cannot make its Method: {error}. Correct the class.") from error
        resolved, model = method.resolve_model(), method.build_model()
        matching(model.state_dict(), recipe.model.reset, "model.reset")
        freeze_layers(model, recipe.model)
        if recipe.has_probe():
            method.probe()
        optimizer = build_optimizer(method, model, torch.device("cpu"))
        if _is_unusual(task):
            _try_model(method, model)
        if recipe.optimizer.options or recipe.optimizer.name.lower() not in ("sgd", "adam", "adamw"):
            _try_optimizer(optimizer)
        if recipe.train.precision == "fp8":
            convert_to_fp8(model, emulate=True)
        _try_schedule(task)
        if recipe.train.compile:
            _check_backend(recipe.train.compile)
    return resolved


def _is_unusual(task: Task) -> bool:
    """Whether a built-in model may fail on its first batch. A trial takes seconds, so the usual ones are spared it."""
    recipe = task.recipe
    return not recipe.import_paths() and (bool(recipe.model.options) or _is_one_at_a_time(recipe))


def _is_one_at_a_time(recipe: Recipe) -> bool:
    return recipe.train.batch_size < 2 * recipe.train.accumulate


def _try_model(method: Method, model: "torch.nn.Module") -> None:
    import torch

    from kfvision.training.batch_norm import batch_norms, frozen_layers

    recipe = method.recipe
    exportable = method.for_export(model, (recipe.data.size, recipe.data.size))
    exportable.module.eval()
    if _is_one_at_a_time(recipe):
        for layer in set(batch_norms(model)) - set(map(model.get_submodule, frozen_layers(model, recipe.model))):
            layer.train()
    try:
        with torch.no_grad():
            exportable.module(torch.zeros(1, *exportable.image_shape, dtype=torch.uint8))
    except (RuntimeError, ValueError, TypeError, AssertionError, IndexError) as error:
        remedy = "Check model.options"
        if "more than 1 value per channel" in str(error):
            remedy = "Its BatchNorm needs two samples at a time. Raise train.batch_size, or lower train.accumulate"
        raise InputError(f"{recipe.model.name} fails on its first batch: {error}. {remedy}.") from error


def _try_optimizer(optimizer: "torch.optim.Optimizer") -> None:
    """torch checks some options only in a step."""
    import torch

    from kfvision.training.optimizer import OPTION_ERRORS

    if optimizer.defaults.get("capturable"):  # it steps only on a GPU
        return
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        parameter.grad = torch.zeros_like(parameter)
    try:
        optimizer.step()
    except (*OPTION_ERRORS, AssertionError) as error:
        raise InputError(
            f"{type(optimizer).__name__} fails in its first step: {error}. Check optimizer.name and optimizer.options."
        ) from error


def _try_schedule(task: Task) -> None:
    """The training's length is not known yet, so this goes only as far as the first change of the rate."""
    from kfvision.training.lr_schedule import check_whole_schedule

    recipe = task.recipe.with_train(epochs=100, epoch_share=1, max_steps=None)
    intervals = Intervals(recipe, samples=recipe.train.batch_size)
    check_whole_schedule(intervals, ModelSelection(task), last_step=2)


def _check_backend(name: str) -> None:
    import torch

    remedy = f"Use one such as: {', '.join(_USUAL_BACKENDS)}."
    if name not in torch.compiler.list_backends(()):
        raise InputError(f"train.compile is '{name}', which is no backend. {remedy}")
    if (package := _BACKEND_PACKAGES.get(name)) and not find_spec(package):
        raise InputError(f"train.compile is '{name}', which needs the package {package}. {remedy}")


def check_loss_weights(task: Task, names: Sequence[str]) -> None:
    weights = task.recipe.loss.weights
    if unknown := weights.keys() - set(names):
        raise InputError(f"loss.weights names '{min(unknown)}', but the losses are: {', '.join(names)}.")
    if weights and not any(weights.get(name, 1) for name in names):
        raise InputError("loss.weights is 0 for every loss, so nothing would be learnt. Raise one.")


@contextmanager
def isolated_torch() -> Iterator[None]:
    """Models that are built in the block use up none of the caller's random numbers, and stay off any GPU."""
    import torch

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        yield


def _finds_cuda() -> bool:
    if not may_have_accelerator():
        return False
    from kfvision.system.devices import count_devices  # it imports torch

    return count_devices("cuda") > 0


def check_determinism(task: Task, has_cuda: Callable[[], bool] = _finds_cuda) -> None:
    """`has_cuda` is about the workers' machines."""
    train, kernel = task.recipe.train, task.not_deterministic_on_cuda
    if train.deterministic and kernel and (train.device == "cuda" or (train.device == "auto" and has_cuda())):
        raise InputError(
            f"train.deterministic is set, but the task '{task.recipe.task}' needs {kernel}, which CUDA cannot do "
            "deterministically. Set train.deterministic=false, or train on the CPU: train.device=cpu, and on a "
            "cluster gpus_per_node=0."
        )


def check_own_devices(task: Task, workers: int) -> None:
    """For a training on this machine."""
    train = task.recipe.train
    if train.device not in ("auto", "cpu"):
        from kfvision.system.devices import choose_device, count_devices

        if count_devices(train.device) < workers:
            choose_device(train.device, 0, workers, workers)  # it says what is lacking
    if train.precision == "fp8" and (train.device not in ("auto", "cuda") or not _finds_cuda()):
        raise InputError(_FP8_NEEDS_A_GPU)


def check_cluster_devices(task: Task, gpus_per_node: int, gpu_resource: str) -> None:
    """With no GPUs, the workers train on the CPU whatever train.device says."""
    train = task.recipe.train
    suits = {
        "cpu": False,
        "mps": False,
        "npu": "nvidia" not in gpu_resource,
        "cuda": "ascend" not in gpu_resource.lower(),
    }
    if gpus_per_node and not suits.get(train.device, True):
        raise InputError(
            f"This job has {gpu_resource}, but train.device is '{train.device}'. Use auto, or gpus_per_node=0."
        )
    if train.precision == "fp8" and not gpus_per_node:
        raise InputError(_FP8_NEEDS_A_GPU)


def _checked_keys(task: Task) -> object:
    """All that `check_parts` looks at."""
    recipe, keys = task.recipe, task.recipe.result_keys()
    optimizer = {name: value for name, value in keys.get("optimizer", {}).items() if name != "lr"}
    checked = (recipe.task, keys["model"], recipe.data.size, optimizer, keys.get("schedule"), recipe.train.compile)
    question = checked, keys.get("augment"), user_code.source_sha256(recipe.import_paths())
    # Only where they apply, so that other recipes find the answers that an earlier release stored.
    rare = {"fp8": recipe.train.precision == "fp8", "one at a time": _is_one_at_a_time(recipe)}
    rare["only a probe"] = not recipe.train.epochs
    return (*question, *(name for name, applies in rare.items() if applies))
