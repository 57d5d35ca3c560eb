"""A trunk's four maps, pressed flat into a ring of tokens along the horizon."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate

STRIDES = 4, 8, 16, 32


class HorizonFeatures(nn.ModuleList):
    def __init__(self, channels: list[int], height: int) -> None:
        super().__init__(map(_compression, channels))
        self.tokens = 2 * height // STRIDES[0]
        self.width = sum(count // 8 * -(-height // (16 * step)) for count, step in zip(channels, STRIDES, strict=True))

    def forward(self, maps: list[Tensor]) -> Tensor:
        """(batch, tokens, width)"""
        rings = []
        for compression, level in zip(self, maps, strict=True):
            flat = compression(level)
            if (factor := self.tokens // flat.shape[3]) > 1:
                size = flat.shape[2], self.tokens + 2 * factor
                flat = interpolate(wrapped(flat, 1), size, mode="bilinear")[..., factor:-factor]
            rings.append(flat.flatten(1, 2))
        return torch.cat(rings, 1).mT


def _compression(channels: int) -> nn.Module:
    layers = list[nn.Module]()
    for before, after in pairwise(channels // share for share in (1, 2, 2, 4, 8)):
        layers += [RingConv(before, after, 3, (2, 1), 1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def wrapped(maps: Tensor, columns: int) -> Tensor:
    return torch.cat([maps[..., -columns:], maps, maps[..., :columns]], -1) if columns else maps


class RingConv(nn.Conv2d):
    """Left and right it pads with the other side's columns; above and below, with zeros."""

    def forward(self, maps: Tensor) -> Tensor:
        rows, columns = map(int, self.padding)
        return conv2d(
            wrapped(maps, columns), self.weight, self.bias, self.stride, (rows, 0), self.dilation, self.groups
        )


def close_the_ring(trunk: Any) -> None:
    for layer in trunk.modules():
        if type(layer) is nn.Conv2d and not isinstance(layer.padding, str):
            layer.__class__ = RingConv
