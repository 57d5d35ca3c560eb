"""Layout's half of the protocol that needs torch."""

from random import Random

import numpy as np
from torch import Tensor, nn

from kfvision.datasets.samples import Sample
from kfvision.images import UnreadableImage
from kfvision.loading.batch import Batch
from kfvision.loading.plan import Region, SamplePlan, View
from kfvision.models.backbone import freeze_stages
from kfvision.models.lgt_net.horizon import STRIDES
from kfvision.models.lgt_net.model import LgtNet
from kfvision.models.normalisation import Normalisation
from kfvision.tasks.backbone_method import BackboneMethod
from kfvision.tasks.layout import geometry
from kfvision.tasks.layout.changes import changed_panoramas, random_change
from kfvision.tasks.layout.config import LayoutRecipe
from kfvision.tasks.layout.losses import layout_losses
from kfvision.tasks.layout.walls import fit_walls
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
        change = random_change(self.recipe.augment, columns, random)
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


class _Measurer(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation) -> None:
        super().__init__()
        self.model, self._normalised = model, normalised

    def forward(self, panoramas: Tensor) -> tuple[Tensor, Tensor]:
        depths, ratios = self.model(self._normalised(panoramas))
        return depths.abs().clamp(min=_NEAREST), ratios.abs().clamp(min=_NEAREST)
