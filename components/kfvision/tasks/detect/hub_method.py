"""Detection's `Method` for a whole detector of `transformers`, which brings its own matching and losses."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor, distributed, nn
from transformers.image_transforms import get_size_with_aspect_ratio

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.plan import SamplePlan
from kfvision.errors import InputError, KfvisionError
from kfvision.models import hub_detector
from kfvision.models.hub_checkpoint import fetch_checkpoint
from kfvision.models.layers import Normalisation, recording_means
from kfvision.storage import Store
from kfvision.tasks.detect.box_method import BoxMethod
from kfvision.tasks.detect.keys import DetectRecipe, queries_of
from kfvision.tasks.detect.losses import to_corners

_LEAST_SIDE = 32
_QUERY_CODES = re.compile(r"query_(position|refpoint)_embeddings|^vit\..*(detection_tokens|position_embeddings)$")
_BACKBONE = re.compile(r"backbone|^vit\.")
_DIVIDE_BY_ALL_WORKERS_BOXES = ("lw_detr", "rf_detr")


class HubMethod(BoxMethod):
    skips_parameters = True  # such as the codes of the noisy queries, in a batch with no object

    def __init__(self, recipe: DetectRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes)
        assert recipe.model.checkpoint, "Task.pinned comes first"
        self._checkpoint = recipe.model.checkpoint
        self._settings = hub_detector.settings_with(self._checkpoint, recipe.model.options)
        self._normalised = Normalisation(self._checkpoint.mean, self._checkpoint.std)

    def resolve_model(self) -> dict[str, Any]:
        """Nothing is left to resolve, but only a trial shows that an unknown architecture learns from boxes."""
        size = self.input_size((480, 640), self.recipe.data.size)
        labels = [{"class_labels": torch.zeros(1, dtype=torch.int64), "boxes": torch.full((1, 4), 0.5)}]
        try:
            with torch.no_grad():
                outputs = self.build_model().train()(pixel_values=torch.zeros(1, 3, *size), labels=labels)
                outputs.loss.item(), outputs.logits.shape, outputs.pred_boxes.shape
        except Exception as error:  # those of transformers share no base class
            raise InputError(
                f"{self._checkpoint.name} cannot be trained on boxes at data.size {self.recipe.data.size}: "
                f"{type(error).__name__}: {error}. It was published with data.size={self._checkpoint.size}. "
                "Try that, check model.options, or choose another detector."
            ) from error
        return {}

    def fetch_published(self, weights: Store) -> str:
        return fetch_checkpoint(self._checkpoint, weights)

    def read_published(self, path: Path) -> Mapping[str, Tensor]:
        return hub_detector.read_detector(self._checkpoint.settings, len(self._checkpoint.labels), path)

    def fit_weights(self, source: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """With another number of queries, those that the weights have keep their codes."""
        fitted = dict(source)
        for name in filter(_QUERY_CODES.search, source.keys() & state.keys()):
            old, new = source[name], state[name]
            axes = [axis for axis, sides in enumerate(zip(old.shape, new.shape, strict=False)) if sides[0] != sides[1]]
            if len(axes) == 1 and old.ndim == new.ndim:  # the queries come last along it
                kept = min(old.shape[axes[0]], new.shape[axes[0]])
                fitted[name] = new.slice_scatter(old.narrow(axes[0], 0, kept).to(new.dtype), axes[0], end=kept)
        return fitted

    def published_classes(self) -> Sequence[str]:
        """Spelt as ours where only the case differs."""
        ours = {name.casefold(): name for name in self.classes}
        labels = self._checkpoint.labels
        return [label if label in self.classes else ours.get(label.casefold(), label) for label in labels]

    def build_model(self) -> nn.Module:
        return hub_detector.build_detector(self._settings, len(self.classes))

    def layer_depths(self, model: nn.Module) -> Mapping[str, int]:
        """Three depths, which every detector has: the layers with a row for each class, the rest, and the backbone."""
        heads = hub_detector.class_layers(self._settings)
        return {
            name: 0 if name.rpartition(".")[0] in heads else 2 if _BACKBONE.search(name) else 1
            for name, _ in model.named_parameters()
        }

    def input_size(self, shape: tuple[float, float], short_side: float) -> tuple[int, int]:
        """As the checkpoint's image processor has it. A square does not vary, as each model has its rule for sides."""
        data = self.recipe.data
        if self._checkpoint.max_size is None:
            return data.size, data.size
        return self._in_whole_patches(get_size_with_aspect_ratio(shape, round(short_side), data.long_side))

    def fit_to_batch(self, plan: SamplePlan, whole: Sequence[SamplePlan], random: Random) -> SamplePlan:
        """All images of a batch are stretched to one size, since only some detectors can be told of padding."""
        sizes = [one.views[0].size for one in whole]
        size = sorted(sizes, key=lambda size: size[1] / size[0])[len(sizes) // 2]  # that of the middle shape
        return SamplePlan((plan.views[0]._replace(resize=size),), plan.targets)

    def counts(self, batch: Batch) -> dict[str, float]:
        boxes = sum(len(plan.targets["boxes"]) for plan in batch.plans)
        if not self._checkpoint.has_background:
            return {"detection": boxes}
        return {"class": self._weight_of_queries(batch), "boxes": boxes}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """transformers gives means, so each is multiplied by what it was divided by."""
        lengths = [len(plan.targets["boxes"]) for plan in batch.plans]
        labels = [
            {"class_labels": classes, "boxes": boxes}
            for classes, boxes in zip(*(batch.targets[key].split(lengths) for key in ("classes", "boxes")), strict=True)
        ]
        try:
            outputs = model(pixel_values=self._normalised(batch.images), labels=labels)
        except ValueError as error:
            if "nan" not in str(error) and "invalid numeric" not in str(error):
                raise
            raise KfvisionError(
                f"The outputs of {self._checkpoint.name} are not finite. These weights were not saved. "
                "Lower optimizer.lr, or set optimizer.clip_norm."
            ) from None
        divisor = self._divisor(sum(lengths), batch.images.device)
        if not self._checkpoint.has_background:
            return {"detection": outputs.loss * divisor}
        by_class = sum(loss for name, loss in outputs.loss_dict.items() if name.startswith("loss_ce"))
        return {"class": by_class * self._weight_of_queries(batch), "boxes": (outputs.loss - by_class) * divisor}

    def detector(self, model: nn.Module) -> nn.Module:
        return _Detector(model, self._normalised, self._checkpoint.has_background)

    def recording_features(self, model: nn.Module) -> AbstractContextManager[list[Tensor]]:
        return recording_means(model, lambda _, outputs: outputs.get("last_hidden_state"))

    def best_answers(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self._checkpoint.has_background:
            return super().best_answers(scores)
        of_queries, classes = scores.max(1)  # under a softmax, a query names one class
        best, queries = of_queries.topk(min(self.recipe.model.detections, len(scores)))
        return best, queries, classes[queries]

    def _in_whole_patches(self, size: tuple[float, float]) -> tuple[int, int]:
        patch = self._settings.get("patch_size", 1)
        height, width = (max(_LEAST_SIDE, math.floor(side)) // patch * patch for side in size)
        return height, width

    def _weight_of_queries(self, batch: Batch) -> float:
        """In the class loss, a query that is matched with no box counts less."""
        queries = queries_of(self.recipe.model)[1]
        matched = sum(min(queries, len(plan.targets["boxes"])) for plan in batch.plans)
        return float(matched + self._settings["eos_coefficient"] * (queries * len(batch.plans) - matched))

    def _divisor(self, boxes: int, device: torch.device) -> Tensor | float:
        if self._settings["model_type"] not in _DIVIDE_BY_ALL_WORKERS_BOXES:
            return max(1, boxes)
        mean = torch.tensor(float(boxes), device=device)
        if distributed.is_initialized():
            distributed.all_reduce(mean)
            mean /= distributed.get_world_size()
        return mean.clamp(min=1 / self._settings["group_detr"])  # these take each box once for each group of queries


class _Detector(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation, has_background: bool) -> None:
        super().__init__()
        self.model, self._normalised, self._has_background = model, normalised, has_background

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(pixel_values=self._normalised(images))
        logits = outputs.logits.float()
        scores = logits.softmax(-1)[..., :-1] if self._has_background else logits.sigmoid()
        return scores, to_corners(outputs.pred_boxes.float()).clamp(0, 1)
