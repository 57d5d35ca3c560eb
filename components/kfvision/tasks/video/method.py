"""Video classification's `Method`: its model, the frames and crops of a clip, and its changes of colour.

All frames of a clip are cut alike. On the device, clips are floats from 0 to 255, as (batch, frames, 3, height, width).
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.plan import Region, SamplePlan, View
from kfvision.data.prepared.samples import Sample
from kfvision.errors import InputError
from kfvision.models import backbone
from kfvision.models.glore import PUBLISHED, GloRe, flat_trunk, inflated_trunk, inflated_weights, published_trunk
from kfvision.models.layers import Normalisation, recording_head_inputs
from kfvision.storage import Store
from kfvision.tasks.classify.method import SingleLabelMethod, centre_view
from kfvision.tasks.protocol import Exportable, Prediction
from kfvision.tasks.video.task import Augment, VideoData, VideoRecipe

_LEAST_SPREAD = 3  # a level in each colour, or the noise of a still clip would be blown up

_PUBLISHED_STATISTICS = [level / 255 for level in (124, 117, 104)], [1 / (0.0167 * 255)] * 3
_CLIPS_AT_ONCE = 8


class VideoMethod(SingleLabelMethod):
    recipe: VideoRecipe

    def __init__(self, recipe: VideoRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes, recipe.loss)
        self._is_timm = recipe.model.name not in PUBLISHED
        self._name = backbone.full_name(recipe.model.name) if self._is_timm else recipe.model.name
        statistics = backbone.input_statistics(self._name) if self._is_timm else _PUBLISHED_STATISTICS
        self._normalised = Normalisation(*statistics)

    def resolve_model(self) -> dict[str, Any]:
        return {"name": self._name}

    def fetch_published(self, weights: Store) -> str:
        return backbone.fetch_published(self._name, weights) if self._is_timm else super().fetch_published(weights)

    def read_published(self, path: Path) -> Mapping[str, Tensor]:
        state = GloRe(flat_trunk(self._resnet(**backbone.from_file(path))), 1).state_dict()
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
        except (TypeError, ValueError, AssertionError, LookupError, RuntimeError) as error:
            raise InputError(f"{self._name} cannot be built: {error}. Check model.options.") from error
        model = GloRe(trunk, len(self.classes), section.dropout, section.average_places)
        model.freeze(section.frozen_stages if section.pretrained else 0)
        return model

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        augment = self.recipe.augment
        cuts = _random_views(sample, self.recipe.data, augment, random)
        shifts = [random.uniform(-most, most) for most in augment.hls]
        noise = -random.uniform(0, augment.noise), random.uniform(0, augment.noise), random.getrandbits(24)
        changes = {"hls": np.array([shifts], np.float32), "noise": np.array([noise], np.float32)}
        return SamplePlan(cuts, self.class_target(sample.label) | changes)

    def plan_inference(self, sample: Sample) -> SamplePlan:
        return SamplePlan(_inference_views(sample, self.recipe.data), {})

    def training_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        clips = self._clips(batch).float()
        if any(self.recipe.augment.hls):
            clips = shifted_hls(clips, batch.targets["hls"])
        if self.recipe.augment.noise:
            clips = _with_noise(clips, [plan.targets["noise"][0].tolist() for plan in batch.plans])
        return model(_model_input(clips, self._normalised, self.recipe.data))  # type: ignore[no-any-return]

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        scorer = _Probabilities(model, self._normalised, self.recipe.data)
        probabilities = torch.cat([scorer(clips) for clips in self._clips(batch).split(_CLIPS_AT_ONCE)])
        counts = [len(plan.views) // self.recipe.data.clip_frames for plan in batch.plans]
        return self.top_classes(torch.stack([own.mean(0) for own in probabilities.split(counts)]))

    def recording_features(self, model: nn.Module) -> AbstractContextManager[list[Tensor]]:
        return recording_head_inputs(model)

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
        return backbone.create(self._name, self.recipe.data.size, self.recipe.model.options, **arguments)

    def _clips(self, batch: Batch) -> Tensor:
        return batch.images.unflatten(0, (-1, self.recipe.data.clip_frames))  # type: ignore[no-any-return]


def shifted_hls(clips: Tensor, shifts: Tensor) -> Tensor:
    """`shifts` is (batch, 3): hue in degrees, and lightness and saturation out of 255."""
    red, green, blue = clips.unbind(2)
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    spread = (high - low).clamp(min=1e-6)
    sixths = torch.where(high == green, (blue - red) / spread + 2, (red - green) / spread + 4)
    sixths = torch.where(high == red, (green - blue) / spread, sixths)
    lightness, (by_hue, by_lightness, by_saturation) = (high + low) / 2, shifts.T[..., None, None, None]
    saturation = (high - low) / 2 / lightness.minimum(255 - lightness).clamp(min=1e-6)
    lightness = (lightness + by_lightness).clamp(0, 255)
    reach = (saturation + by_saturation / 255).clamp(0, 1) * lightness.minimum(255 - lightness)
    twelfths = ((2 * sixths + by_hue / 30 + first) % 12 for first in (0, 8, 4))
    return torch.stack([lightness - reach * (at - 3).minimum(9 - at).clamp(-1, 1) for at in twelfths], 2)


def motion_maps(clips: Tensor) -> Tensor:
    """Where clips change, whatever their scene, colours and brightness. They lose a frame, and centre on zero."""
    grey = clips.float().sum(2)
    variance = (grey - grey.mean(1, keepdim=True)).square().mean((1, 2, 3), keepdim=True)
    changes = (grey[:, 1:] - grey[:, :-1]).abs() * (variance + _LEAST_SPREAD**2).rsqrt()
    # The root keeps a lamp from outweighing a dim figure, and the blur hides its outline.
    maps = functional.avg_pool2d(changes.sqrt(), 3, 1, 1)
    return (maps - maps.mean((1, 2, 3), keepdim=True)).unsqueeze(2).repeat(1, 1, 3, 1, 1)


def _with_noise(clips: Tensor, draws: Sequence[Sequence[float]]) -> Tensor:
    """Each clip has its own lowest and highest noise and its own seed, so it gets the same on any worker."""
    noise = torch.empty(clips.shape, device=clips.device)
    for own, (low, high, seed) in zip(noise, draws, strict=True):
        own.uniform_(low, high, generator=torch.Generator(clips.device).manual_seed(int(seed)))
    return (clips + noise).clamp_(0, 255)


def _clip_frames(count: int, data: VideoData, place: float) -> list[int]:
    """`place` runs from 0 at the video's start to below 1. A video shorter than the window is spread over it."""
    step = data.frame_interval // data.stored_step
    starts = count - (data.clip_frames - 1) * step
    if starts > 0:
        return [int(place * starts) + number * step for number in range(data.clip_frames)]
    return [round(number * (count - 1) / (data.clip_frames - 1)) for number in range(data.clip_frames)]


def _random_views(sample: Sample, data: VideoData, augment: Augment, random: Random) -> tuple[View, ...]:
    """The published recipe resizes and then crops. This takes the same crop, and resizes only that."""
    stretch = sum(random.uniform(1 / augment.max_stretch, augment.max_stretch) for _ in range(2)) / 2
    stretch = stretch ** random.choice((1, -1))
    height, width = sample.size
    side = min(height / stretch, width * stretch) / random.uniform(1, augment.max_zoom)
    down, across = (max(1, round(length)) for length in (side * stretch, side / stretch))
    crop = Region(random.randint(0, height - down), random.randint(0, width - across), down, across)
    view = View(crop, (data.size, data.size), flip=random.random() < 0.5 and augment.flip)
    return tuple(view._replace(frame=frame) for frame in _clip_frames(sample.frames, data, random.random()))


def _inference_views(sample: Sample, data: VideoData) -> tuple[View, ...]:
    """Clip after clip. One that would be the same as another is left out."""
    centre = centre_view(sample.size, data.size, data.size_before_crop)
    assert centre.window
    axis, room = "top" if centre.resize[0] > centre.resize[1] else "left", max(centre.resize) - data.size
    windows = (centre.window._replace(**{axis: round(place * room)}) for place in _evenly(data.test_crops))
    views = list(dict.fromkeys(centre._replace(window=window) for window in windows))
    places = (min(place, math.nextafter(1, 0)) for place in _evenly(data.test_clips))
    clips = dict.fromkeys(tuple(_clip_frames(sample.frames, data, place)) for place in places)
    return tuple(view._replace(frame=frame) for clip in clips for view in views for frame in clip)


def _evenly(count: int) -> list[float]:
    return [0.5] if count == 1 else [number / (count - 1) for number in range(count)]


def _model_input(clips: Tensor, normalised: Normalisation, data: VideoData) -> Tensor:
    clips = motion_maps(clips) if data.motion_only else normalised(clips)
    return clips.transpose(1, 2).contiguous() if clips.is_cpu else clips.transpose(1, 2)


class _Probabilities(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation, data: VideoData) -> None:
        super().__init__()
        self.model, self._normalised, self._data = model, normalised, data

    def forward(self, clips: Tensor) -> Tensor:
        return self.model(_model_input(clips, self._normalised, self._data)).softmax(1)  # type: ignore[no-any-return]
