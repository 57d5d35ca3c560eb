"""What each `auto` of a recipe means on this device, and how many micro-batches a step has. A restart keeps them."""

import math
import os
from dataclasses import dataclass, replace
from typing import Literal

import torch

from kfvision.data.loading.feed import LoaderName
from kfvision.errors import InputError
from kfvision.recipe.schema import Precision, Recipe, TrainSection
from kfvision.system.devices import has_bf16, has_fp8
from kfvision.system.machine import has_dali
from kfvision.training.distributed import World
from kfvision.training.training_folder import STEP, VALIDATION, Limits, TrainingFolder

_KEPT = ("loader", "precision", "memory_format")  # the others follow from the number of workers


@dataclass(frozen=True)
class ResolvedSettings:
    loader: LoaderName
    precision: Precision
    memory_format: Literal["channels_last", "contiguous"]
    micro_batches: int  # of a worker's share of a step: `train.accumulate`, or more if memory has run out
    val_batch_size: int  # on each worker

    @property
    def torch_memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.memory_format == "channels_last" else torch.contiguous_format


def resolve_settings(recipe: Recipe, folder: TrainingFolder, world: World) -> ResolvedSettings:
    """The first worker's, since the nodes may have a workspace each."""
    stored, limits = folder.read_auto_settings(), folder.read_limits()
    kept = {name: stored[name] for name in _KEPT} if stored else {}
    mine = replace(
        choose(recipe, world.device),
        **kept,
        micro_batches=count_micro_batches(recipe.train, world.size, limits),
        val_batch_size=val_batch_size(recipe.train, world.size, limits),
    )
    settings = world.gather(mine)[0]
    if settings.precision == "fp8" and not has_fp8(world.device):
        raise InputError("train.precision is fp8, which needs a GPU of compute capability 8.9 or more. Use bf16.")
    if stored is None and world.is_main:
        folder.write_auto_settings({name: getattr(settings, name) for name in _KEPT})
    if settings.loader == "dali" and not has_dali():
        raise InputError(
            "This training began with the DALI loader, which is not installed. Install it, or use --fresh."
        )
    return settings


def choose(recipe: Recipe, device: torch.device) -> ResolvedSettings:
    """The rules are fixed, because timing the options at each start would make two equal runs differ."""
    on_gpu = device.type == "cuda"
    loader, precision, memory_format = recipe.data.loader, recipe.train.precision, recipe.train.memory_format
    if loader == "auto":
        loader = "dali" if on_gpu and has_dali() else "torch"
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    if memory_format == "auto":
        gains = device.type == "cpu" or (on_gpu and precision != "fp32")
        memory_format = "channels_last" if gains else "contiguous"
    return ResolvedSettings(
        loader, precision, memory_format, recipe.train.accumulate, val_batch_size(recipe.train, 1, {})
    )


def set_kernel_rules(train: TrainSection) -> None:
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(train.deterministic)
    torch.backends.cudnn.benchmark = train.cudnn_autotune and not train.deterministic


def count_micro_batches(train: TrainSection, workers: int, limits: Limits) -> int:
    """The same on each worker, and none of them empty, since `train.sync_bn` joins the workers' micro-batches.

    Running out of memory sets the limits. They count samples, so that they hold on any number of workers.
    """
    needed = math.ceil(micro_batch_size(train, workers, 1) / limits.get(STEP, train.batch_size))
    return max(train.accumulate, min(needed, train.batch_size // workers))


def micro_batch_size(train: TrainSection, workers: int, micro_batches: int) -> int:
    """Of the largest one."""
    return math.ceil(train.batch_size / (workers * micro_batches))


def val_batch_size(train: TrainSection, workers: int, limits: Limits) -> int:
    smallest = max(1, train.batch_size // (workers * count_micro_batches(train, workers, limits)))
    return min(smallest, limits.get(VALIDATION, smallest))
