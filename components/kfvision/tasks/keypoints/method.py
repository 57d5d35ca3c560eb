"""The `Method` of keypoints: its model, each box's crop, and the way from joints to heat maps and back.

Cell i of a heat map stands for the crop's pixel 4 i, whose centre is at 4 i + 0.5.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.plan import Region, SamplePlan, View, Warp
from kfvision.data.prepared.samples import Sample
from kfvision.models.fastpose import STRIDE, FastPose
from kfvision.models.layers import Normalisation
from kfvision.tasks.backbone_method import BackboneMethod
from kfvision.tasks.keypoints.boxes import Box
from kfvision.tasks.keypoints.skeleton import model_sigmas, posed
from kfvision.tasks.keypoints.task import Augment, KeypointsRecipe, similarities
from kfvision.tasks.protocol import Exportable, Prediction

_MARGIN = 1.25
_RIM = 2  # pixels around what is needed, for the filters

_ALPHAPOSE_STATISTICS = (0.406, 0.457, 0.480), (1, 1, 1)

_CROPS_AT_ONCE = 32
_SURE_JOINT = 0.2  # the score from which a joint counts in its person's
_SAME_POSE = 0.9  # the OKS past which two persons are one


class Crop(NamedTuple):
    """A box's crop, and the way between its pixels and the source's."""

    to_source: NDArray[np.float64]  # (3, 3), from the crop's (x, y, 1)
    size: tuple[int, int]

    @classmethod
    def around(
        cls,
        box: Sequence[float],
        sample: Sample,
        size: tuple[int, int],
        scale: float = 1,
        degrees: float = 0,
        flip: bool = False,
    ) -> "Crop":
        low, high = np.clip(np.reshape(box, (2, 2)), 0, sample.source_size[::-1])
        step = np.max(np.maximum(high - low, 1) / size[::-1]) * _MARGIN * scale
        cos, sin = step * math.cos(math.radians(degrees)), step * math.sin(math.radians(degrees))
        turn = np.array([[cos, -sin], [sin, cos]]) * (-1 if flip else 1, 1)
        shift = (low + high) / 2 - turn @ size[::-1] / 2
        return cls(np.vstack([np.column_stack([turn, shift]), (0, 0, 1)]), size)

    @property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self.to_source) < 0)

    @property
    def area(self) -> float:
        return float(abs(np.linalg.det(self.to_source)) * self.size[0] * self.size[1])

    def in_source(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return points @ self.to_source[:2, :2].T + self.to_source[:2, 2]

    def in_crop(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray((points - self.to_source[:2, 2]) @ np.linalg.inv(self.to_source[:2, :2]).T)

    def view(self, sample: Sample) -> View:
        """What it covers is shrunk first. A warp alone would alias, and differently on a shard and on its source."""
        to_stored = np.diag([*np.divide(sample.size, sample.source_size)[::-1], 1]) @ self.to_source
        height, width = self.size
        corners = to_stored[:2] @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
        step, limits = math.sqrt(abs(np.linalg.det(to_stored))), np.array(sample.size[::-1])
        low = np.clip(np.floor(corners.min(1) - _RIM * max(1, step)), 0, limits - 1)
        sides = np.clip(np.ceil(corners.max(1) + _RIM * max(1, step)), low + 1, limits) - low
        resized = np.maximum(1, np.round(sides / max(1, step)))
        to_stored[:2, 2] -= low
        first, second = (to_stored[:2] * (resized / sides)[:, None]).tolist()
        region = Region(int(low[1]), int(low[0]), int(sides[1]), int(sides[0]))
        return View(region, (int(resized[1]), int(resized[0])), warp=Warp((tuple(first), tuple(second)), self.size))


class KeypointsMethod(BackboneMethod):
    recipe: KeypointsRecipe
    strides = (32,)

    def __init__(self, recipe: KeypointsRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes)
        data = recipe.data
        self._size, self._sigmas = (data.size, data.width), model_sigmas(data)
        self._joints = list(self._sigmas)
        self._label_shift = 0.5 if data.pixel_indices else 0  # crops are cut where a pixel's centre is at 0.5
        if recipe.model.normalisation == "alphapose":
            self.normalised = Normalisation(*_ALPHAPOSE_STATISTICS)
        swaps = {one: other for pair in data.flip_pairs or () for one, other in (pair, pair[::-1])}
        knows_pairs = data.flip_pairs is not None and swaps.keys() <= self._sigmas.keys()
        self._partners = [self._joints.index(swaps.get(name, name)) for name in self._joints] if knows_pairs else None

    def build_model(self) -> nn.Module:
        return FastPose(self.backbone(), len(self._joints), self.recipe.model.squeeze_excite)

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        person = posed(sample.label)[sample.item]
        crop = _random_crop(person["box"], sample, self._size, self.recipe.augment, self._partners is not None, random)
        joints = np.array([person["joints"].get(name, (0, 0, 0))[:3] for name in self._joints], float)
        if crop.is_mirrored:
            joints = joints[self._partners]
        points = crop.in_crop(joints[:, :2] + self._label_shift)
        targets = {"points": points.astype(np.float32), "is_labelled": joints[:, 2] > 0}
        return SamplePlan((crop.view(sample),), {name: values[None] for name, values in targets.items()})

    def plan_inference(self, sample: Sample) -> SamplePlan:
        return SamplePlan(tuple(crop.view(sample) for _, crop in self._crops(sample)), {})

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"heatmaps": len(batch.plans) * len(self._joints)}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        maps, section = model(self.normalised(batch.images)), self.recipe.loss
        wanted = gaussians(batch.targets["points"], maps.shape[2:], section.sigma, section.exact_peaks)
        is_counted = batch.targets["is_labelled"] & (wanted.amax((2, 3)) > 0)
        return {"heatmaps": ((maps - wanted).square().mean((2, 3)) * is_counted).sum() / 2}

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        finder, pieces = self._finder(model), batch.images.split(_CROPS_AT_ONCE) if len(batch.images) else ()
        found = (joints for piece in pieces for joints in finder(piece)[0].cpu().double().numpy())
        predictions = []
        for sample in batch.samples:
            crops = self._crops(sample)
            persons = [(self._person(box, crop, next(found)), crop.area) for box, crop in crops]
            predictions.append({"persons": self._distinct(persons)})
        return predictions

    @contextmanager
    def recording_features(self, model: nn.Module) -> Iterator[list[Tensor]]:
        with super().recording_features(model) as means:
            yield means
        if self.recipe.model.flip_test:
            del means[1::2]  # of the mirrored crops

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        steps = {"crop": list(self._size), "margin": _MARGIN, "joints": self._joints}
        return Exportable(self._finder(model), (3, *self._size), ("joints", "heatmaps"), steps, may_differ=0.1)

    def _finder(self, model: nn.Module) -> nn.Module:
        return _JointFinder(model, self.normalised, self._partners if self.recipe.model.flip_test else None)

    def _crops(self, sample: Sample) -> list[tuple[Box, Crop]]:
        boxes = [{"box": [0, 0, *sample.source_size[::-1]]}] if sample.extra is None else sample.extra
        return [(box, Crop.around(box["box"], sample, self._size)) for box in boxes]

    def _person(self, box: Box, crop: Crop, joints: NDArray[np.float64]) -> Prediction:
        scores, points = joints[:, 2], crop.in_source(joints[:, :2]) - self._label_shift
        sure, said = scores[scores > _SURE_JOINT], str(box.get("label", self.classes[0]))
        alike = (name for name in self.classes if name.casefold() == said.casefold())
        name, ids = said if said in self.classes else next(alike, said), self.recipe.data.category_ids
        return {
            "label": name,
            "score": round(float(box.get("score", 1) * sure.mean()), 7) if len(sure) else 0.0,
            "box": box["box"],
            "joints": dict(
                zip(self._joints, np.column_stack([points.round(2), scores.round(4)]).tolist(), strict=True)
            ),
        } | ({"category_id": ids[name]} if name in ids else {})

    def _distinct(self, persons: list[tuple[Prediction, float]]) -> list[Prediction]:
        """The best first, without those that repeat a better one's pose. Each comes with its crop's area."""
        persons = sorted(persons, key=lambda pair: -pair[0]["score"])
        points = np.array([list(one["joints"].values()) for one, _ in persons])
        areas, kept = np.array([area for _, area in persons]), list[int]()
        for at, (one, area) in enumerate(persons):
            rivals = [other for other in kept if persons[other][0]["label"] == one["label"]]
            distances = ((points[rivals, :, :2] - points[at, :, :2]) ** 2).sum(2)
            alike = similarities(distances, (areas[rivals, None] + area) / 2, list(self._sigmas.values())).mean(1)
            if not (alike > _SAME_POSE).any():
                kept.append(at)
        return [persons[at][0] for at in kept]


def gaussians(points: Tensor, shape: tuple[int, int], sigma: float, exact_peaks: bool) -> Tensor:
    """From (..., 2) in the crop's pixels to (..., rows, columns). A map is empty if its patch lies outside."""
    places = (points - 0.5) / STRIDE
    cells = (places + 0.5).floor()
    profiles = []
    for axis, count in ((1, shape[0]), (0, shape[1])):
        steps = torch.arange(count, device=points.device)
        distances = steps - (places if exact_peaks else cells)[..., axis, None]
        profiles.append(
            (-(distances**2) / (2 * sigma**2)).exp() * ((steps - cells[..., axis, None]).abs() <= 3 * sigma)
        )
    return profiles[0][..., None] * profiles[1][..., None, :]


def mirrored_back(maps: Tensor, partners: list[int]) -> Tensor:
    """The maps of a mirrored crop as those of the plain one. Cells are not centred in the crop, hence the shift."""
    maps = maps.flip(-1)[:, partners]
    return torch.cat([maps[..., :1], maps[..., :-1]], -1)


def peaks(maps: Tensor) -> Tensor:
    """x and y in the crop's pixels, and the score. A peak moves a quarter cell towards its higher neighbour."""
    rows, columns = maps.shape[-2:]
    scores, places = maps.flatten(-2).max(-1, keepdim=True)
    x, y = places % columns, places // columns
    flat = pad(maps.flatten(-2), (columns, columns))
    slopes = [
        flat.gather(-1, places + columns + step) - flat.gather(-1, places + columns - step) for step in (1, columns)
    ]
    is_inside = (x > 1) & (x < columns - 1) & (y > 1) & (y < rows - 1)
    cells = (torch.cat([x, y], -1) + 0.25 * torch.cat(slopes, -1).sign() * is_inside) * (scores > 0)
    return torch.cat([cells * STRIDE + 0.5, scores], -1)


def _random_crop(
    box: Sequence[float], sample: Sample, size: tuple[int, int], augment: Augment, may_flip: bool, random: Random
) -> Crop:
    scale = 1 + augment.scale * max(-1, min(1, random.normalvariate(0, 1)))
    degrees = augment.rotation * max(-2, min(2, random.normalvariate(0, 1))) * (random.random() < augment.rotated)
    return Crop.around(box, sample, size, scale, degrees, flip=random.random() < 0.5 and augment.flip and may_flip)


class _JointFinder(nn.Module):
    """From crops to each joint's x, y and score, and the heat maps."""

    def __init__(self, model: nn.Module, normalised: Normalisation, partners: list[int] | None) -> None:
        super().__init__()
        self.model, self._normalised, self._partners = model, normalised, partners

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        crops = self._normalised(crops)
        maps = self.model(crops)
        if self._partners:
            maps = torch.lerp(maps, mirrored_back(self.model(crops.flip(-1)), self._partners), 0.5)
        return peaks(maps), maps
