"""The `Method` of multi-label classification: its views, its loss and its thresholds."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from random import Random

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from kfvision.data.loading.batch import Batch, Mix
from kfvision.data.loading.plan import Region, SamplePlan, View
from kfvision.data.prepared.samples import Sample
from kfvision.models.layers import Normalisation, constant, last_layer
from kfvision.tasks.classify.method import WholeImageMethod
from kfvision.tasks.multilabel.metrics import DEFAULT_THRESHOLD, by_class
from kfvision.tasks.multilabel.task import LOSS, MultilabelRecipe
from kfvision.tasks.protocol import Exportable, Prediction, Probe

_THRESHOLDS = "label_thresholds"
_MOST_WEIGHT = 10


class MultilabelMethod(WholeImageMethod):
    recipe: MultilabelRecipe

    def __init__(self, recipe: MultilabelRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes)
        self._class_numbers = {name: number for number, name in enumerate(classes)}
        self._weights: list[float] = []  # of each class's positives

    def build_model(self) -> nn.Module:
        """The thresholds belong to the last layer, which the id of the stored features leaves out."""
        model = super().build_model()
        last_layer(model).register_buffer(_THRESHOLDS, torch.full((len(self.classes),), DEFAULT_THRESHOLD))
        return model

    def fit_weights(self, source: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """An earlier model's thresholds suit only its own scores."""
        stale = (name for name in source if name.endswith(_THRESHOLDS))
        return {**source, **{name: torch.full_like(source[name], DEFAULT_THRESHOLD) for name in stale}}

    def probe(self) -> Probe:
        return _MultilabelProbe(self)

    def balance(self, labels: Iterable[list[str]]) -> None:
        """By the root: the full ratio makes a rare class fire far too often where val cannot set its threshold."""
        counts = Counter(name for label in labels for name in label)
        most = max(counts.values(), default=1)
        self._weights = [min(math.sqrt(most / max(1, counts[name])), _MOST_WEIGHT) for name in self.classes]

    def calibrate(self, model: nn.Module, scores: pa.Table) -> None:
        best = {one.name: one.best_threshold() for one in by_class(scores)}
        thresholds_of(model).copy_(torch.tensor([best.get(name, DEFAULT_THRESHOLD) for name in self.classes]))

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        """The crop has about the image's own shape, so a wide image loses no more than a square one."""
        augment, (height, width) = self.recipe.augment, sample.size
        flip, area = random.random() < 0.5 and augment.flip, random.uniform(augment.min_area, 1)
        aspect = min(augment.max_aspect, 1 / area) ** random.uniform(-1, 1)
        rows, columns = _part(height, math.sqrt(area / aspect)), _part(width, math.sqrt(area * aspect))
        crop = Region(random.randint(0, height - rows), random.randint(0, width - columns), rows, columns)
        view = View(crop, (self._training_side, self._training_side), flip=flip)
        return SamplePlan((view,), {"present": self.marks([sample.label])})

    def plan_inference(self, sample: Sample) -> SamplePlan:
        """The whole image, pressed into a square: a labelled thing may lie at any edge."""
        data, (height, width) = self.recipe.data, sample.size
        rows, columns = _part(height, data.crop_share), _part(width, data.crop_share)
        crop = Region((height - rows) // 2, (width - columns) // 2, rows, columns)
        return SamplePlan((View(crop, (data.size, data.size)),), {})

    def counts(self, batch: Batch) -> dict[str, float]:
        return {LOSS: len(batch.plans)}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self._losses(model, batch, batch.targets["present"].float())

    def mixed_losses(self, model: nn.Module, batch: Batch, mix: Mix) -> dict[str, Tensor]:
        own, theirs = (one.targets["present"].float() for one in (batch, mix.partners))
        return self._losses(model, batch, theirs.lerp(own, mix.own_share))

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        return self.predictions(model, model(self._normalised(batch.images)))

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        data = self.recipe.data
        steps = {"centre_share": data.crop_share, "resize": [data.size, data.size], "interpolation": data.interpolation}
        module = _WithThresholds(model, self._normalised)
        return Exportable(module, (3, data.size, data.size), ("probabilities", "thresholds"), steps)

    def marks(self, labels: Sequence[list[str]]) -> NDArray[np.uint8]:
        marks = np.zeros((len(labels), len(self.classes)), np.uint8)
        for row, label in zip(marks, labels, strict=True):
            row[[self._class_numbers[name] for name in label]] = 1
        return marks

    def summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = constant(self._weights, logits.device) if self._weights else None
        return binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="sum")

    def predictions(self, model: nn.Module, logits: Tensor) -> list[Prediction]:
        thresholds, predictions = thresholds_of(model).tolist(), []
        for row in logits.float().sigmoid().tolist():
            scores = dict(zip(self.classes, row, strict=True))
            over = [name for name, least in zip(self.classes, thresholds, strict=True) if scores[name] >= least]
            labels = [{"label": name, "score": scores[name]} for name in sorted(over, key=lambda name: -scores[name])]
            predictions.append({"labels": labels, "scores": scores})
        return predictions

    def _losses(self, model: nn.Module, batch: Batch, targets: Tensor) -> dict[str, Tensor]:
        smoothing, logits = self.recipe.loss.label_smoothing, model(self._normalised(batch.images)).float()
        return {LOSS: self.summed_loss(logits, targets * (1 - smoothing) + smoothing / 2)}


def thresholds_of(model: nn.Module) -> Tensor:
    return last_layer(model).get_buffer(_THRESHOLDS)


def _part(side: int, share: float) -> int:
    return min(side, max(1, round(side * share)))


class _MultilabelProbe(Probe):
    def __init__(self, method: MultilabelMethod) -> None:
        self._method = method

    def targets(self, labels: Iterable[list[str]]) -> Tensor:
        return torch.from_numpy(self._method.marks(list(labels)))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self._method.summed_loss(logits, targets.float())

    def predict(self, model: nn.Module, logits: Tensor) -> list[Prediction]:
        return self._method.predictions(model, logits)


class _WithThresholds(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation) -> None:
        super().__init__()
        self.model, self._normalised = model, normalised

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = self.model(self._normalised(images)).sigmoid()
        return probabilities, thresholds_of(self.model).expand_as(probabilities)
