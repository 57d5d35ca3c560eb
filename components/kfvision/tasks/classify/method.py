"""Classification's half of the protocol that needs torch."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from kfvision.datasets.manifest import Sample
from kfvision.errors import InputError
from kfvision.loading.batch import Batch
from kfvision.loading.plan import SamplePlan
from kfvision.models import timm_models
from kfvision.models.classifier import Classifier
from kfvision.storage import Store
from kfvision.tasks.classify.config import ClassifyRecipe
from kfvision.tasks.classify.crops import centre_view, random_view
from kfvision.tasks.protocol import Prediction


class ClassifyMethod:
    def __init__(self, recipe: ClassifyRecipe, classes: Sequence[str]) -> None:
        self._recipe, self._classes = recipe, classes
        self._class_numbers = {name: number for number, name in enumerate(classes)}

    def resolve_model(self, weights: Store) -> tuple[dict[str, Any], str | None]:
        model, side = self._recipe.model, self._recipe.data.size
        name = timm_models.full_name(model.name)
        try:
            with torch.no_grad():
                self.build_model().eval()(torch.zeros(1, 3, side, side, dtype=torch.uint8))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"{name} does not take data.size {side}: {error}. Choose another size.") from error
        mean, std = self._statistics()
        resolved = model.model_dump(mode="json") | {"name": name, "mean": mean, "std": std}
        return resolved, timm_models.fetch_weights(name, weights) if model.pretrained else None

    def build_model(self, starting_weights: Path | None = None) -> nn.Module:
        model = self._recipe.model
        network = timm_models.create(model.name, len(self._classes), self._recipe.data.size, starting_weights)
        if model.pretrained and model.trained_stages is not None:
            timm_models.freeze_all_but(network, model.trained_stages)
        return Classifier(network, *self._statistics())

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        view = random_view(sample.size, self._recipe.data.size, self._recipe.augment, random)
        return SamplePlan((view,), {"class": np.array([self._class_numbers[sample.label]], np.int64)})

    def plan_inference(self, sample: Sample) -> SamplePlan:
        data = self._recipe.data
        return SamplePlan((centre_view(sample.size, data.size, data.size_before_crop),), {})

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"cross_entropy": len(batch.plans)}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"cross_entropy": cross_entropy(model(batch.images), batch.targets["class"], reduction="sum")}

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        scores, numbers = model(batch.images).float().softmax(1).topk(min(5, len(self._classes)))
        rankings = (
            [{"label": self._classes[number], "score": score} for number, score in zip(*row, strict=True)]
            for row in zip(numbers.tolist(), scores.tolist(), strict=True)
        )
        return [{**ranking[0], "top5": ranking} for ranking in rankings]

    def _statistics(self) -> tuple[Sequence[float], Sequence[float]]:
        model = self._recipe.model
        mean, std = timm_models.input_statistics(model.name)
        return model.mean or mean, model.std or std
