"""Classification's half of the protocol that needs torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from kfvision import user_code
from kfvision.datasets.samples import Sample
from kfvision.errors import InputError
from kfvision.loading.batch import Batch
from kfvision.loading.plan import SamplePlan
from kfvision.models import timm_models
from kfvision.models.layers import last_layer
from kfvision.models.normalisation import IMAGENET_STATISTICS, Normalisation
from kfvision.storage import Store
from kfvision.tasks.classify.config import ClassifyRecipe
from kfvision.tasks.classify.crops import centre_view, random_view, training_side
from kfvision.tasks.classify.ranking import RankingMethod
from kfvision.tasks.protocol import Exportable, Prediction


class ClassifyMethod(RankingMethod):
    recipe: ClassifyRecipe

    def __init__(self, recipe: ClassifyRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes, recipe.loss)
        model = recipe.model
        self._is_timm = not user_code.is_import_path(model.name)
        self._name = timm_models.full_name(model.name) if self._is_timm else model.name
        mean, std = timm_models.input_statistics(self._name) if self._is_timm else IMAGENET_STATISTICS
        self._normalised = Normalisation(model.mean or mean, model.std or std)
        takes_any_size = self._is_timm and not timm_models.has_fixed_size(self._name)
        self._training_side = training_side(recipe.data.size, recipe.augment.size_share if takes_any_size else 1)

    def resolve_model(self) -> dict[str, Any]:
        model, side = self.build_model().eval(), self.recipe.data.size
        self._try(model, side, f"data.size {side}", "Choose another size")
        if self._training_side != side:
            self._try(model, self._training_side, f"crops of {self._training_side} px", "Set augment.size_share=1")
        return {"name": self._name, "mean": list(self._normalised.mean), "std": list(self._normalised.std)}

    def _try(self, model: nn.Module, side: int, what: str, remedy: str) -> None:
        try:
            with torch.no_grad():
                logits = model(torch.zeros(1, 3, side, side))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"{self._name} does not take {what}: {error}. {remedy}.") from error
        if not isinstance(logits, Tensor) or logits.shape != (1, len(self.classes)):
            raise InputError(f"{self._name} must give one tensor of shape (batch, num_classes). Correct its head.")

    def fetch_published(self, weights: Store) -> str:
        return timm_models.fetch_published(self._name, weights) if self._is_timm else super().fetch_published(weights)

    def read_published(self, path: Path) -> Mapping[str, Tensor]:
        return timm_models.read_published(self._name, self.recipe.data.size, self.recipe.model.options, path)

    def build_model(self) -> nn.Module:
        section, classes = self.recipe.model, len(self.classes)
        try:
            if self._is_timm:
                model = timm_models.create(self._name, self.recipe.data.size, section.options, num_classes=classes)
            else:
                model = user_code.resolve(self._name, "model.name")(num_classes=classes, **section.options)
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"{self._name} cannot be built: {error}. Check model.options.") from error
        if not isinstance(model, nn.Module):
            raise InputError(f"model.name is '{self._name}', which gives no torch module. Name one that does.")
        if section.pretrained and section.trained_stages is not None:
            timm_models.freeze_all_but(model, section.trained_stages)
        if section.pretrained and section.zero_head:
            for parameter in last_layer(model).parameters(recurse=False):
                nn.init.zeros_(parameter)
        return model

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        view = random_view(sample.size, self._training_side, self.recipe.augment, random)
        return SamplePlan((view,), self.class_target(sample.label))

    def plan_inference(self, sample: Sample) -> SamplePlan:
        data = self.recipe.data
        return SamplePlan((centre_view(sample.size, data.size, data.size_before_crop),), {})

    def training_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(self._normalised(batch.images))  # type: ignore[no-any-return]

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        return self.ranked(model(self._normalised(batch.images)).float().softmax(1))

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        data = self.recipe.data
        steps = {"short_side": data.size_before_crop, "interpolation": data.interpolation, "centre_crop": data.size}
        return Exportable(_Probabilities(model, self._normalised), (3, data.size, data.size), ("probabilities",), steps)


class _Probabilities(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation) -> None:
        super().__init__()
        self.model, self._normalised = model, normalised

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self._normalised(images)).softmax(1)  # type: ignore[no-any-return]
