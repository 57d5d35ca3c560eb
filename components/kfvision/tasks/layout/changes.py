"""Stretch, roll, mirror and gamma: of a floor plan on the host, and of its panorama on the device."""

import math
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from kfvision.models.lgt_net.horizon import wrapped
from kfvision.tasks.layout.config import Augment
from kfvision.tasks.layout.geometry import Floats, turned


class Change(NamedTuple):
    stretch_x: float
    stretch_z: float
    angle: float
    mirror: float  # -1 or 1
    gamma: float

    def of_floor(self, floor: Floats) -> Floats:
        return turned(floor * (self.stretch_x, self.stretch_z), self.angle) * (self.mirror, 1)


def random_change(augment: Augment, columns: int, random: Random) -> Change:
    x, z, gamma = (
        random.uniform(1, most) ** random.choice((1, -1))
        for most in (augment.max_stretch, augment.max_stretch, augment.max_gamma)
    )
    angle = 2 * math.pi * random.randrange(columns) / columns * augment.roll
    return Change(x, z, angle, -1 if random.random() < 0.5 and augment.flip else 1, gamma)


def changed_panoramas(panoramas: Tensor, changes: Tensor) -> Tensor:
    """Floats from 0 to 255. `changes` has a `Change` in each row. All three moves take one resampling."""
    rows, columns = panoramas.shape[2:]
    stretch_x, stretch_z, angle, mirror, gamma = changes.T[..., None, None]
    across, down = ((torch.arange(n, device=changes.device) + 0.5) / n - 0.5 for n in (columns, rows))
    longitude = 2 * math.pi * across * mirror - angle
    x, z = longitude.sin() / stretch_x, longitude.cos() / stretch_z
    source_y = torch.atan2((math.pi * down[:, None]).tan(), torch.hypot(x, z)) * 2 / math.pi
    source_x = torch.atan2(x, z) / math.pi * columns / (columns + 2)
    places = torch.stack([source_x.expand_as(source_y), source_y], -1)
    moved = grid_sample(wrapped(panoramas, 1).float(), places, padding_mode="border", align_corners=False)
    return moved.div_(255).pow_(gamma[..., None]).mul_(255)
