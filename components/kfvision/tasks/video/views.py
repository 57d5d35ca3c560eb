"""Which frames make a clip, and how they are cut. All frames of a clip are cut alike."""

import math
from random import Random

from kfvision.datasets.samples import Sample
from kfvision.loading.plan import Region, View
from kfvision.tasks.classify.crops import centre_view
from kfvision.tasks.video.config import Augment, VideoData


def clip_frames(count: int, data: VideoData, place: float) -> list[int]:
    """`place` runs from 0 at the video's start to below 1. A video shorter than the window is spread over it."""
    step = data.frame_interval // data.stored_step
    if (starts := count - (data.clip_frames - 1) * step) > 0:
        return [int(place * starts) + number * step for number in range(data.clip_frames)]
    return [round(number * (count - 1) / (data.clip_frames - 1)) for number in range(data.clip_frames)]


def random_views(sample: Sample, data: VideoData, augment: Augment, random: Random) -> tuple[View, ...]:
    """The published recipe resizes and then crops. This takes the same crop, and resizes only that."""
    stretch = sum(random.uniform(1 / augment.max_stretch, augment.max_stretch) for _ in range(2)) / 2
    stretch = stretch ** random.choice((1, -1))
    height, width = sample.size
    side = min(height / stretch, width * stretch) / random.uniform(1, augment.max_zoom)
    down, across = (max(1, round(length)) for length in (side * stretch, side / stretch))
    crop = Region(random.randint(0, height - down), random.randint(0, width - across), down, across)
    view = View(crop, (data.size, data.size), flip=random.random() < 0.5 and augment.flip)
    return tuple(view._replace(frame=frame) for frame in clip_frames(sample.frames, data, random.random()))


def inference_views(sample: Sample, data: VideoData) -> tuple[View, ...]:
    """Clip after clip. One that would be the same as another is left out."""
    centre = centre_view(sample.size, data.size, data.size_before_crop)
    assert centre.window
    axis, room = "top" if centre.resize[0] > centre.resize[1] else "left", max(centre.resize) - data.size
    windows = (centre.window._replace(**{axis: round(place * room)}) for place in _evenly(data.test_crops))
    views = list(dict.fromkeys(centre._replace(window=window) for window in windows))
    places = (min(place, math.nextafter(1, 0)) for place in _evenly(data.test_clips))
    clips = dict.fromkeys(tuple(clip_frames(sample.frames, data, place)) for place in places)
    return tuple(view._replace(frame=frame) for clip in clips for view in views for frame in clip)


def _evenly(count: int) -> list[float]:
    return [0.5] if count == 1 else [number / (count - 1) for number in range(count)]
