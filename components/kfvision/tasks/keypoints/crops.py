"""A box's crop, and the way between its pixels and the source's."""

import math
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kfvision.datasets.samples import Sample
from kfvision.loading.plan import Region, View, Warp
from kfvision.tasks.keypoints.config import Augment

MARGIN = 1.25
_RIM = 2  # pixels around what is needed, for the filters


class Crop(NamedTuple):
    to_source: NDArray[np.float64]  # (3, 3), from the crop's (x, y, 1)
    size: tuple[int, int]

    @classmethod
    def around(
        cls,
        box: Sequence[float],
        sample: Sample,
        size: tuple[int, int],
        scale: float = 1,
        degrees: float = 0,
        flip: bool = False,
    ) -> "Crop":
        low, high = np.clip(np.reshape(box, (2, 2)), 0, sample.source_size[::-1])
        step = np.max(np.maximum(high - low, 1) / size[::-1]) * MARGIN * scale
        cos, sin = step * math.cos(math.radians(degrees)), step * math.sin(math.radians(degrees))
        turn = np.array([[cos, -sin], [sin, cos]]) * (-1 if flip else 1, 1)
        shift = (low + high) / 2 - turn @ size[::-1] / 2
        return cls(np.vstack([np.column_stack([turn, shift]), (0, 0, 1)]), size)

    @property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self.to_source) < 0)

    @property
    def area(self) -> float:
        return float(abs(np.linalg.det(self.to_source)) * self.size[0] * self.size[1])

    def in_source(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return points @ self.to_source[:2, :2].T + self.to_source[:2, 2]

    def in_crop(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray((points - self.to_source[:2, 2]) @ np.linalg.inv(self.to_source[:2, :2]).T)

    def view(self, sample: Sample) -> View:
        """What it covers is shrunk first. A warp alone would alias, and differently on a shard and on its source."""
        to_stored = np.diag([*np.divide(sample.size, sample.source_size)[::-1], 1]) @ self.to_source
        height, width = self.size
        corners = to_stored[:2] @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
        step, limits = math.sqrt(abs(np.linalg.det(to_stored))), np.array(sample.size[::-1])
        low = np.clip(np.floor(corners.min(1) - _RIM * max(1, step)), 0, limits - 1)
        sides = np.clip(np.ceil(corners.max(1) + _RIM * max(1, step)), low + 1, limits) - low
        resized = np.maximum(1, np.round(sides / max(1, step)))
        to_stored[:2, 2] -= low
        first, second = (to_stored[:2] * (resized / sides)[:, None]).tolist()
        region = Region(int(low[1]), int(low[0]), int(sides[1]), int(sides[0]))
        return View(region, (int(resized[1]), int(resized[0])), warp=Warp((tuple(first), tuple(second)), self.size))


def random_crop(
    box: Sequence[float], sample: Sample, size: tuple[int, int], augment: Augment, may_flip: bool, random: Random
) -> Crop:
    scale = 1 + augment.scale * max(-1, min(1, random.normalvariate(0, 1)))
    degrees = augment.rotation * max(-2, min(2, random.normalvariate(0, 1))) * (random.random() < augment.rotated)
    return Crop.around(box, sample, size, scale, degrees, flip=random.random() < 0.5 and augment.flip and may_flip)
