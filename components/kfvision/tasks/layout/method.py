"""Room layout's `Method`: its model, the augmentation of panoramas, and its losses."""

import math
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.plan import Region, SamplePlan, View
from kfvision.data.prepared.samples import Sample
from kfvision.media.images import UnreadableImage
from kfvision.models.backbone import freeze_stages
from kfvision.models.layers import Normalisation
from kfvision.models.lgt_net import STRIDES, LgtNet, wrapped
from kfvision.tasks.backbone_method import BackboneMethod
from kfvision.tasks.layout import geometry
from kfvision.tasks.layout.geometry import Floats, fit_walls, turned
from kfvision.tasks.layout.task import Augment, LayoutRecipe
from kfvision.tasks.protocol import Exportable, Prediction

_NEAREST = 0.01  # camera heights; so that any prediction is a room around the camera
_AT_ONCE = 8


class LayoutMethod(BackboneMethod):
    recipe: LayoutRecipe
    strides = STRIDES

    def build_model(self) -> nn.Module:
        section, backbone = self.recipe.model, self.backbone()
        if section.pretrained:
            freeze_stages(backbone, section.frozen_stages)
        return LgtNet(backbone, self.recipe.data.size, section.blocks, section.heads, section.hidden, section.window)

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        columns = 2 * self.recipe.data.size
        change = _random_change(self.recipe.augment, columns, random)
        depths = geometry.depths_of(change.of_floor(np.array(sample.label["floor"])), columns // STRIDES[0])
        targets = {"depths": depths, "ratio": sample.label["ratio"], "change": change}
        return SamplePlan(self._views(sample), {name: np.array([one], np.float32) for name, one in targets.items()})

    def plan_inference(self, sample: Sample) -> SamplePlan:
        if fault := geometry.aspect_fault(*sample.source_size):
            raise UnreadableImage(fault)
        return SamplePlan(self._views(sample), {})

    def counts(self, batch: Batch) -> dict[str, float]:
        return dict.fromkeys(("depth", "ratio", "normal", "gradient"), len(batch.plans))

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        depths, ratios = model(self.normalised(changed_panoramas(batch.images, batch.targets["change"])))
        return layout_losses(depths, ratios, batch.targets["depths"], batch.targets["ratio"])

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        outputs = map(_Measurer(model, self.normalised), batch.images.split(_AT_ONCE))
        rooms = (room for depths, ratios in outputs for room in zip(depths.tolist(), ratios.tolist(), strict=True))
        return [self._room(*room, sample) for room, sample in zip(rooms, batch.samples, strict=True)]

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        data = self.recipe.data
        steps = {"resize": [data.size, 2 * data.size], "interpolation": data.interpolation}
        return Exportable(_Measurer(model, self.normalised), (3, data.size, 2 * data.size), ("depths", "ratio"), steps)

    def _views(self, sample: Sample) -> tuple[View]:
        return (View(Region(0, 0, *sample.size), (self.recipe.data.size, 2 * self.recipe.data.size)),)

    def _room(self, predicted_depths: list[float], ratio: float, sample: Sample) -> Prediction:
        depths = np.nan_to_num(predicted_depths, nan=_NEAREST, posinf=_NEAREST)
        ratio = ratio if np.isfinite(ratio) else _NEAREST
        floor, (height, width) = fit_walls(geometry.floor_of(depths), self.recipe.model.walls), sample.source_size
        return {
            "corners": (geometry.corners_of(floor, ratio) * (width, height, height) - 0.5).round(2).tolist(),
            "floor": floor.round(5).tolist(),
            "ratio": round(ratio, 5),
            "depths": depths.round(5).tolist(),
        }


def changed_panoramas(panoramas: Tensor, changes: Tensor) -> Tensor:
    """Floats from 0 to 255. `changes` has a `_Change` in each row. All three moves take one resampling."""
    rows, columns = panoramas.shape[2:]
    stretch_x, stretch_z, angle, mirror, gamma = changes.T[..., None, None]
    across, down = ((torch.arange(n, device=changes.device) + 0.5) / n - 0.5 for n in (columns, rows))
    longitude = 2 * math.pi * across * mirror - angle
    x, z = longitude.sin() / stretch_x, longitude.cos() / stretch_z
    source_y = torch.atan2((math.pi * down[:, None]).tan(), torch.hypot(x, z)) * 2 / math.pi
    source_x = torch.atan2(x, z) / math.pi * columns / (columns + 2)
    places = torch.stack([source_x.expand_as(source_y), source_y], -1)
    moved = grid_sample(wrapped(panoramas, 1).float(), places, padding_mode="border", align_corners=False)
    return moved.div_(255).pow_(gamma[..., None]).mul_(255)


def layout_losses(depths: Tensor, ratios: Tensor, true_depths: Tensor, true_ratios: Tensor) -> dict[str, Tensor]:
    """LGT-Net's four losses as sums over the samples, with the published factors."""
    ours, theirs = _along_the_walls(depths), _along_the_walls(true_depths)
    slips = (ours - theirs)[..., 1]
    return {
        "depth": 0.9 * (depths - true_depths).abs().mean(1).sum(),
        "ratio": 0.1 * (ratios - true_ratios).abs().sum(),
        "normal": 0.1 * (1 - (ours * theirs).sum(2)).mean(1).sum(),
        "gradient": 0.1 * (slips.roll(1, 1) - slips.roll(-1, 1)).abs().mean(1).sum(),
    }


class _Change(NamedTuple):
    """An augmentation. It changes the floor plan on the host, and the panorama on the device."""

    stretch_x: float
    stretch_z: float
    angle: float
    mirror: float  # -1 or 1
    gamma: float

    def of_floor(self, floor: Floats) -> Floats:
        return turned(floor * (self.stretch_x, self.stretch_z), self.angle) * (self.mirror, 1)


def _random_change(augment: Augment, columns: int, random: Random) -> _Change:
    x, z, gamma = (
        random.uniform(1, most) ** random.choice((1, -1))
        for most in (augment.max_stretch, augment.max_stretch, augment.max_gamma)
    )
    angle = 2 * math.pi * random.randrange(columns) / columns * augment.roll
    return _Change(x, z, angle, -1 if random.random() < 0.5 and augment.flip else 1, gamma)


def _along_the_walls(depths: Tensor) -> Tensor:
    """The unit vector from each floor point to the next."""
    angles = 2 * math.pi * ((torch.arange(depths.shape[1], device=depths.device) + 0.5) / depths.shape[1] - 0.5)
    points = depths[..., None] * torch.stack([angles.sin(), angles.cos()], 1)
    steps = points.roll(-1, 1) - points
    return steps * (steps.square().sum(2, keepdim=True) + 1e-10).rsqrt()


class _Measurer(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation) -> None:
        super().__init__()
        self.model, self._normalised = model, normalised

    def forward(self, panoramas: Tensor) -> tuple[Tensor, Tensor]:
        depths, ratios = self.model(self._normalised(panoramas))
        return depths.abs().clamp(min=_NEAREST), ratios.abs().clamp(min=_NEAREST)
