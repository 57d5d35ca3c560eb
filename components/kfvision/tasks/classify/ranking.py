"""The members of `Method` for any model that gives one class to a sample."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

from kfvision.loading.batch import Batch, Mix
from kfvision.recipe.schema import Recipe
from kfvision.tasks.classify.config import ClassifyLoss
from kfvision.tasks.protocol import Method, Prediction


class RankingMethod(Method):
    def __init__(self, recipe: Recipe, classes: Sequence[str], loss: ClassifyLoss) -> None:
        super().__init__(recipe, classes)
        self._loss, self._class_numbers = loss, {name: number for number, name in enumerate(classes)}

    @abstractmethod
    def training_logits(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def class_target(self, label: str) -> dict[str, NDArray[Any]]:
        return {"class": np.array([self._class_numbers[label]], np.int64)}

    def counts(self, batch: Batch) -> dict[str, float]:
        return {self._loss.name: len(batch.plans)}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self._losses(model, batch, self._one_hot(batch))

    def mixed_losses(self, model: nn.Module, batch: Batch, mix: Mix) -> dict[str, Tensor]:
        return self._losses(model, batch, self._one_hot(mix.partners).lerp(self._one_hot(batch), mix.own_share))

    def ranked(self, probabilities: Tensor) -> list[Prediction]:
        scores, numbers = probabilities.topk(min(5, len(self.classes)))
        rankings = (
            [{"label": self.classes[number], "score": score} for number, score in zip(*row, strict=True)]
            for row in zip(numbers.tolist(), scores.tolist(), strict=True)
        )
        return [{**ranking[0], "top5": ranking} for ranking in rankings]

    def _one_hot(self, batch: Batch) -> Tensor:
        return one_hot(batch.targets["class"], len(self.classes)).float()

    def _losses(self, model: nn.Module, batch: Batch, targets: Tensor) -> dict[str, Tensor]:
        name, smoothing = self._loss.name, self._loss.label_smoothing
        targets = targets * (1 - smoothing) + smoothing / len(self.classes)
        loss = cross_entropy if name == "cross_entropy" else binary_cross_entropy_with_logits
        return {name: loss(self.training_logits(model, batch).float(), targets, reduction="sum")}
