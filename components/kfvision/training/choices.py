"""What each `auto` of a recipe means on this kind of device. It is settled at the first start and kept."""

from dataclasses import asdict, dataclass
from typing import Literal

import torch

from kfvision.errors import InputError
from kfvision.loading.feed import LoaderName
from kfvision.machine import has_dali
from kfvision.recipe.schema import Recipe
from kfvision.training.folder import TrainingFolder
from kfvision.training.world import World


@dataclass(frozen=True)
class Choices:
    loader: LoaderName
    precision: Literal["fp32", "bf16"]
    memory_format: Literal["channels_last", "contiguous"]

    @property
    def torch_memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.memory_format == "channels_last" else torch.contiguous_format

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.precision == "bf16")


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def choose(recipe: Recipe, device: torch.device) -> Choices:
    """Fixed rules, from benchmarks/. Timing the options at each start would make two equal runs differ."""
    on_gpu = device.type == "cuda"
    loader, precision, memory_format = recipe.data.loader, recipe.train.precision, recipe.train.memory_format
    if loader == "auto":
        loader = "dali" if on_gpu and has_dali() else "torch"
    if precision == "auto":
        precision = "bf16" if has_bf16(device) else "fp32"
    if memory_format == "auto":
        memory_format = "contiguous" if on_gpu and precision == "fp32" else "channels_last"
    return Choices(loader, precision, memory_format)


def settle_choices(recipe: Recipe, folder: TrainingFolder, world: World) -> Choices:
    stored = folder.read_choices()
    choices = Choices(**world.gather(stored or asdict(choose(recipe, world.device)))[0])
    if stored is None and world.is_main:
        folder.write_choices(asdict(choices))
    if choices.loader == "dali" and not has_dali():
        raise InputError(
            "This training began with the DALI loader, which is not installed. Install it, or use --fresh."
        )
    return choices
