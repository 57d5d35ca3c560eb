"""Video's half of the protocol that needs torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kfvision.datasets.samples import Sample
from kfvision.errors import InputError
from kfvision.loading.batch import Batch
from kfvision.loading.plan import SamplePlan
from kfvision.models import timm_models
from kfvision.models.glore.model import GloRe, inflated_weights
from kfvision.models.glore.trunks import PUBLISHED, flat_trunk, inflated_trunk, published_trunk
from kfvision.models.normalisation import Normalisation
from kfvision.storage import Store
from kfvision.tasks.classify.ranking import RankingMethod
from kfvision.tasks.protocol import Exportable, Prediction
from kfvision.tasks.video import colours, views
from kfvision.tasks.video.config import VideoData, VideoRecipe
from kfvision.tasks.video.motion import motion_maps

_PUBLISHED_STATISTICS = [level / 255 for level in (124, 117, 104)], [1 / (0.0167 * 255)] * 3
_CLIPS_AT_ONCE = 8


class VideoMethod(RankingMethod):
    recipe: VideoRecipe

    def __init__(self, recipe: VideoRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes, recipe.loss)
        self._is_timm = recipe.model.name not in PUBLISHED
        self._name = timm_models.full_name(recipe.model.name) if self._is_timm else recipe.model.name
        statistics = timm_models.input_statistics(self._name) if self._is_timm else _PUBLISHED_STATISTICS
        self._normalised = Normalisation(*statistics)

    def resolve_model(self) -> dict[str, Any]:
        return {"name": self._name}

    def fetch_published(self, weights: Store) -> str:
        return timm_models.fetch_published(self._name, weights) if self._is_timm else super().fetch_published(weights)

    def read_published(self, path: Path) -> Mapping[str, Tensor]:
        state = GloRe(flat_trunk(self._resnet(**timm_models.from_file(path))), 1).state_dict()
        return {name: tensor for name, tensor in state.items() if name.startswith(("stem.", "stages."))}

    def fit_weights(self, source: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return inflated_weights(source, state)

    def build_model(self) -> nn.Module:
        section = self.recipe.model
        try:
            if self._is_timm:
                trunk = inflated_trunk(self._resnet(), section.flat_stages)
            else:
                trunk = published_trunk(self._name, section.flat_stages, **section.options)  # type: ignore[arg-type]
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"{self._name} cannot be built: {error}. Check model.options.") from error
        model = GloRe(trunk, len(self.classes), section.dropout, section.average_places)
        model.freeze(section.frozen_stages if section.pretrained else 0)
        return model

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        augment = self.recipe.augment
        cuts = views.random_views(sample, self.recipe.data, augment, random)
        shifts = [random.uniform(-most, most) for most in augment.hls]
        noise = -random.uniform(0, augment.noise), random.uniform(0, augment.noise), random.getrandbits(24)
        changes = {"hls": np.array([shifts], np.float32), "noise": np.array([noise], np.float32)}
        return SamplePlan(cuts, self.class_target(sample.label) | changes)

    def plan_inference(self, sample: Sample) -> SamplePlan:
        return SamplePlan(views.inference_views(sample, self.recipe.data), {})

    def training_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        clips = self._clips(batch).float()
        if any(self.recipe.augment.hls):
            clips = colours.shifted_hls(clips, batch.targets["hls"])
        if self.recipe.augment.noise:
            clips = colours.with_noise(clips, [plan.targets["noise"][0].tolist() for plan in batch.plans])
        return model(_model_input(clips, self._normalised, self.recipe.data))  # type: ignore[no-any-return]

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        scorer = _Probabilities(model, self._normalised, self.recipe.data)
        probabilities = torch.cat([scorer(clips) for clips in self._clips(batch).split(_CLIPS_AT_ONCE)])
        counts = [len(plan.views) // self.recipe.data.clip_frames for plan in batch.plans]
        return self.ranked(torch.stack([own.mean(0) for own in probabilities.split(counts)]))

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        data = self.recipe.data
        steps = {"seconds_between_frames": data.frame_interval / data.frame_rate, "short_side": data.size_before_crop}
        return Exportable(
            _Probabilities(model, self._normalised, data),
            (data.clip_frames, 3, data.size, data.size),
            ("probabilities",),
            steps | {"interpolation": data.interpolation, "centre_crop": data.size},
        )

    def _resnet(self, **arguments: Any) -> nn.Module:
        return timm_models.create(self._name, self.recipe.data.size, self.recipe.model.options, **arguments)

    def _clips(self, batch: Batch) -> Tensor:
        return batch.images.unflatten(0, (-1, self.recipe.data.clip_frames))  # type: ignore[no-any-return]


def _model_input(clips: Tensor, normalised: Normalisation, data: VideoData) -> Tensor:
    clips = motion_maps(clips) if data.motion_only else normalised(clips)
    return clips.transpose(1, 2).contiguous() if clips.is_cpu else clips.transpose(1, 2)


class _Probabilities(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation, data: VideoData) -> None:
        super().__init__()
        self.model, self._normalised, self._data = model, normalised, data

    def forward(self, clips: Tensor) -> Tensor:
        return self.model(_model_input(clips, self._normalised, self._data)).softmax(1)  # type: ignore[no-any-return]
