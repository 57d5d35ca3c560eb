"""LGT-Net's four losses as sums over the samples, with the published factors."""

import math

import torch
from torch import Tensor


def layout_losses(depths: Tensor, ratios: Tensor, true_depths: Tensor, true_ratios: Tensor) -> dict[str, Tensor]:
    ours, theirs = _along_the_walls(depths), _along_the_walls(true_depths)
    slips = (ours - theirs)[..., 1]
    return {
        "depth": 0.9 * (depths - true_depths).abs().mean(1).sum(),
        "ratio": 0.1 * (ratios - true_ratios).abs().sum(),
        "normal": 0.1 * (1 - (ours * theirs).sum(2)).mean(1).sum(),
        "gradient": 0.1 * (slips.roll(1, 1) - slips.roll(-1, 1)).abs().mean(1).sum(),
    }


def _along_the_walls(depths: Tensor) -> Tensor:
    """The unit vector from each floor point to the next."""
    angles = 2 * math.pi * ((torch.arange(depths.shape[1], device=depths.device) + 0.5) / depths.shape[1] - 0.5)
    points = depths[..., None] * torch.stack([angles.sin(), angles.cos()], 1)
    steps = points.roll(-1, 1) - points
    return steps * (steps.square().sum(2, keepdim=True) + 1e-10).rsqrt()
