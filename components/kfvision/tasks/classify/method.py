"""Classification's `Method`: its model, crops and losses."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from kfvision.data.loading.batch import Batch, Mix
from kfvision.data.loading.plan import Region, SamplePlan, View
from kfvision.data.prepared.samples import Sample
from kfvision.errors import InputError
from kfvision.models import backbone
from kfvision.models.layers import (
    IMAGENET_STATISTICS,
    Normalisation,
    constant,
    ends_in_a_linear_layer,
    last_layer,
    recording_head_inputs,
)
from kfvision.recipe.schema import Recipe
from kfvision.storage import Store
from kfvision.system import user_code
from kfvision.tasks.classify.task import Augment, ClassifyLoss, ClassifyRecipe, WholeImageRecipe
from kfvision.tasks.protocol import Exportable, Method, Prediction, Probe

_ATTEMPTS = 10
_STRIDE = 32
_MAX_RESIZED_ASPECT = 16


class SingleLabelMethod(Method):
    """The members of `Method` for any model that gives one class to a sample."""

    def __init__(self, recipe: Recipe, classes: Sequence[str], loss: ClassifyLoss) -> None:
        super().__init__(recipe, classes)
        self._loss, self._class_numbers = loss, {name: number for number, name in enumerate(classes)}
        self._log_shares: list[float] = []

    @abstractmethod
    def training_logits(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def class_target(self, label: str) -> dict[str, NDArray[Any]]:
        return {"class": np.array([self._class_numbers[label]], np.int64)}

    def class_targets(self, labels: Iterable[str]) -> Tensor:
        return torch.tensor([self._class_numbers[label] for label in labels], dtype=torch.int64)

    def balance(self, labels: Iterable[str]) -> None:
        counts = Counter(labels)
        self._log_shares = [math.log(max(1, counts[name]) * len(counts) / counts.total()) for name in self.classes]

    def adjusted(self, logits: Tensor) -> Tensor:
        """Logit adjustment (Menon et al., 2021): the loss explains the classes' shares, so the model need not."""
        return logits + constant(self._log_shares, logits.device) if self._log_shares else logits

    def counts(self, batch: Batch) -> dict[str, float]:
        return {self._loss.name: len(batch.plans)}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self._losses(model, batch, self._one_hot(batch))

    def mixed_losses(self, model: nn.Module, batch: Batch, mix: Mix) -> dict[str, Tensor]:
        return self._losses(model, batch, self._one_hot(mix.partners).lerp(self._one_hot(batch), mix.own_share))

    def top_classes(self, probabilities: Tensor) -> list[Prediction]:
        scores, numbers = probabilities.topk(min(5, len(self.classes)))
        top5s = (
            [{"label": self.classes[number], "score": score} for number, score in zip(*row, strict=True)]
            for row in zip(numbers.tolist(), scores.tolist(), strict=True)
        )
        return [{**top5[0], "top5": top5} for top5 in top5s]

    def _one_hot(self, batch: Batch) -> Tensor:
        return one_hot(batch.targets["class"], len(self.classes)).float()

    def _losses(self, model: nn.Module, batch: Batch, targets: Tensor) -> dict[str, Tensor]:
        name, smoothing = self._loss.name, self._loss.label_smoothing
        targets = targets * (1 - smoothing) + smoothing / len(self.classes)
        loss = cross_entropy if name == "cross_entropy" else binary_cross_entropy_with_logits
        return {name: loss(self.adjusted(self.training_logits(model, batch).float()), targets, reduction="sum")}


class _SingleLabelProbe(Probe):
    def __init__(self, method: SingleLabelMethod) -> None:
        self._method = method

    def targets(self, labels: Iterable[str]) -> Tensor:
        return self._method.class_targets(labels)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self._method.adjusted(logits), targets, reduction="sum")

    def predict(self, model: nn.Module, logits: Tensor) -> list[Prediction]:
        return self._method.top_classes(logits.softmax(1))


class WholeImageMethod(Method):
    """The members of `Method` for a model, timm's or the user's, that turns a square image into a logit a class."""

    recipe: WholeImageRecipe

    def __init__(self, recipe: WholeImageRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes)
        model = recipe.model
        self._is_timm = not user_code.is_import_path(model.name)
        self._name = backbone.full_name(model.name) if self._is_timm else model.name
        mean, std = backbone.input_statistics(self._name) if self._is_timm else IMAGENET_STATISTICS
        self._normalised = Normalisation(model.mean or mean, model.std or std)
        takes_any_size = self._is_timm and not backbone.has_fixed_size(self._name)
        self._training_side = training_side(recipe.data.size, recipe.augment.size_share if takes_any_size else 1)

    def resolve_model(self) -> dict[str, Any]:
        model, side = self.build_model().eval(), self.recipe.data.size
        self._try(model, side, f"data.size {side}", "Choose another size")
        if self._training_side != side:
            self._try(model, self._training_side, f"crops of {self._training_side} px", "Set augment.size_share=1")
        resolved = {"name": self._name, "mean": list(self._normalised.mean), "std": list(self._normalised.std)}
        if not self.recipe.has_probe() or ends_in_a_linear_layer(model, torch.zeros(1, 3, side, side)):
            return resolved
        if not self.recipe.train.epochs:
            raise InputError(f"{self._name} does not end in one linear layer, so it has no probe. Raise train.epochs.")
        return resolved | {"probe": False}

    def layer_depths(self, model: nn.Module) -> Mapping[str, int]:
        return backbone.layer_depths(model) if hasattr(model, "group_matcher") else {}

    def recording_features(self, model: nn.Module) -> AbstractContextManager[list[Tensor]]:
        return recording_head_inputs(model)

    def _try(self, model: nn.Module, side: int, what: str, remedy: str) -> None:
        try:
            with torch.no_grad():
                logits = model(torch.zeros(1, 3, side, side))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"{self._name} does not take {what}: {error}. {remedy}.") from error
        if not isinstance(logits, Tensor) or logits.shape != (1, len(self.classes)):
            raise InputError(f"{self._name} must give one tensor of shape (batch, num_classes). Correct its head.")

    def fetch_published(self, weights: Store) -> str:
        return backbone.fetch_published(self._name, weights) if self._is_timm else super().fetch_published(weights)

    def read_published(self, path: Path) -> Mapping[str, Tensor]:
        return backbone.read_published(self._name, self.recipe.data.size, self.recipe.model.options, path)

    def build_model(self) -> nn.Module:
        section, classes = self.recipe.model, len(self.classes)
        try:
            if self._is_timm:
                model = backbone.create(self._name, self.recipe.data.size, section.options, num_classes=classes)
            else:
                model = user_code.resolve(self._name, "model.name")(num_classes=classes, **section.options)
        except (TypeError, ValueError, AssertionError, LookupError, RuntimeError) as error:
            raise InputError(f"{self._name} cannot be built: {error}. Check model.options.") from error
        if not isinstance(model, nn.Module):
            raise InputError(f"model.name is '{self._name}', which gives no torch module. Name one that does.")
        if self._is_timm and section.mean_of_patches:
            backbone.pool_class_and_mean(model)
        if self._is_timm and self.recipe.augment.drop_patches:
            backbone.drop_patches(model, self.recipe.augment.drop_patches)
        if section.pretrained and section.trained_stages is not None:
            backbone.freeze_all_but(model, section.trained_stages)
        if section.pretrained and section.zero_head:
            for parameter in last_layer(model).parameters(recurse=False):
                nn.init.zeros_(parameter)
        return model


class ClassifyMethod(SingleLabelMethod, WholeImageMethod):
    recipe: ClassifyRecipe

    def __init__(self, recipe: ClassifyRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes, recipe.loss)

    def probe(self) -> Probe:
        return _SingleLabelProbe(self)

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        view = random_view(sample.size, self._training_side, self.recipe.augment, random)
        return SamplePlan((view,), self.class_target(sample.label))

    def plan_inference(self, sample: Sample) -> SamplePlan:
        data = self.recipe.data
        return SamplePlan((centre_view(sample.size, data.size, data.size_before_crop),), {})

    def training_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(self._normalised(batch.images))  # type: ignore[no-any-return]

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        return self.top_classes(model(self._normalised(batch.images)).float().softmax(1))

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        data = self.recipe.data
        steps = {"short_side": data.size_before_crop, "interpolation": data.interpolation, "centre_crop": data.size}
        return Exportable(_Probabilities(model, self._normalised), (3, data.size, data.size), ("probabilities",), steps)


def training_side(side: int, share: float) -> int:
    """A multiple of 32 stays one, since many models need that."""
    unit = 1 if side % _STRIDE else _STRIDE
    return max(1, round(side * share / unit)) * unit


def random_view(image_size: tuple[int, int], side: int, augment: Augment, random: Random) -> View:
    """The Inception crop: a random share of the area, at a random aspect, resized to a square."""
    height, width = image_size
    flip = random.random() < 0.5 and augment.flip
    for _ in range(_ATTEMPTS):
        area = height * width * random.uniform(augment.min_area, 1)
        aspect = augment.max_aspect ** random.uniform(-1, 1)
        crop_height, crop_width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < crop_height <= height and 0 < crop_width <= width:
            top = int(random.random() * (height - crop_height + 1))
            left = int(random.random() * (width - crop_width + 1))
            return View(Region(top, left, crop_height, crop_width), (side, side), flip=flip)
    longest = round(min(height, width) * augment.max_aspect)
    return View(_centre(image_size, min(height, longest), min(width, longest)), (side, side), flip=flip)


def centre_view(image_size: tuple[int, int], side: int, short_side: int) -> View:
    """Resize the short side, then take the central square, rounding as torchvision and timm do."""
    height, width = image_size
    longest = min(height, width) * _MAX_RESIZED_ASPECT  # enlarging all of a thin strip could take gigabytes
    crop = _centre(image_size, min(height, longest), min(width, longest))
    shortest = min(crop.height, crop.width)
    resized = short_side * crop.height // shortest, short_side * crop.width // shortest
    return View(crop, resized, window=_centre(resized, side, side))


def _centre(size: tuple[int, int], height: int, width: int) -> Region:
    return Region(round((size[0] - height) / 2), round((size[1] - width) / 2), height, width)


class _Probabilities(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation) -> None:
        super().__init__()
        self.model, self._normalised = model, normalised

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self._normalised(images)).softmax(1)  # type: ignore[no-any-return]
