"""Keypoints' half of the protocol that needs torch."""

from collections.abc import Sequence
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kfvision.datasets.samples import Box, Sample
from kfvision.loading.batch import Batch
from kfvision.loading.plan import SamplePlan
from kfvision.models.fastpose import FastPose
from kfvision.models.normalisation import Normalisation
from kfvision.tasks.backbone_method import BackboneMethod
from kfvision.tasks.keypoints import heatmaps
from kfvision.tasks.keypoints.config import KeypointsRecipe
from kfvision.tasks.keypoints.crops import MARGIN, Crop, random_crop
from kfvision.tasks.keypoints.metric import similarities
from kfvision.tasks.keypoints.skeleton import model_sigmas, posed
from kfvision.tasks.protocol import Exportable, Prediction

_CROPS_AT_ONCE = 32
_SURE_JOINT = 0.2  # the score from which a joint counts in its person's
_SAME_POSE = 0.9  # the OKS past which two persons are one


class KeypointsMethod(BackboneMethod):
    recipe: KeypointsRecipe
    strides = (32,)

    def __init__(self, recipe: KeypointsRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes)
        data = recipe.data
        self._size, self._sigmas = (data.size, data.width), model_sigmas(data)
        self._joints = list(self._sigmas)
        swaps = {one: other for pair in data.flip_pairs or () for one, other in (pair, pair[::-1])}
        knows_pairs = data.flip_pairs is not None and swaps.keys() <= self._sigmas.keys()
        self._partners = [self._joints.index(swaps.get(name, name)) for name in self._joints] if knows_pairs else None

    def build_model(self) -> nn.Module:
        return FastPose(self.backbone(), len(self._joints), self.recipe.model.squeeze_excite)

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        person = posed(sample.label)[sample.item]
        crop = random_crop(person["box"], sample, self._size, self.recipe.augment, self._partners is not None, random)
        joints = np.array([person["joints"].get(name, (0, 0, 0))[:3] for name in self._joints], float)
        if crop.is_mirrored:
            joints = joints[self._partners]
        targets = {"points": crop.in_crop(joints[:, :2]).astype(np.float32), "is_labelled": joints[:, 2] > 0}
        return SamplePlan((crop.view(sample),), {name: values[None] for name, values in targets.items()})

    def plan_inference(self, sample: Sample) -> SamplePlan:
        return SamplePlan(tuple(crop.view(sample) for _, crop in self._crops(sample)), {})

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"heatmaps": len(batch.plans) * len(self._joints)}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        maps, section = model(self.normalised(batch.images)), self.recipe.loss
        wanted = heatmaps.gaussians(batch.targets["points"], maps.shape[2:], section.sigma, section.exact_peaks)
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

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        steps = {"crop": list(self._size), "margin": MARGIN, "joints": self._joints}
        return Exportable(self._finder(model), (3, *self._size), ("joints", "heatmaps"), steps, may_differ=0.1)

    def _finder(self, model: nn.Module) -> nn.Module:
        return _JointFinder(model, self.normalised, self._partners if self.recipe.model.flip_test else None)

    def _crops(self, sample: Sample) -> list[tuple[Box, Crop]]:
        boxes = [{"box": [0, 0, *sample.source_size[::-1]]}] if sample.boxes is None else sample.boxes
        return [(box, Crop.around(box["box"], sample, self._size)) for box in boxes]

    def _person(self, box: Box, crop: Crop, joints: NDArray[np.float64]) -> Prediction:
        scores, points = joints[:, 2], crop.in_source(joints[:, :2])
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


class _JointFinder(nn.Module):
    """From crops to each joint's x, y and score, and the heat maps."""

    def __init__(self, model: nn.Module, normalised: Normalisation, partners: list[int] | None) -> None:
        super().__init__()
        self.model, self._normalised, self._partners = model, normalised, partners

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        crops = self._normalised(crops)
        maps = self.model(crops)
        if self._partners:
            maps = torch.lerp(maps, heatmaps.mirrored_back(self.model(crops.flip(-1)), self._partners), 0.5)
        return heatmaps.peaks(maps), maps
