"""Fuses the four levels, from the top down and then from the bottom up."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from kfvision.models.salience_detr.grid import STRIDES


class Fusion(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        steps = range(len(STRIDES) - 1)
        self.laterals = nn.ModuleList(_activated(width, width, 1) for _ in steps)
        self.top_down = nn.ModuleList(_Fuse(width, blocks) for _ in steps)
        self.strided = nn.ModuleList(_activated(width, width, 3, stride=2) for _ in steps)
        self.bottom_up = nn.ModuleList(_Fuse(width, blocks) for _ in steps)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = list(maps)
        for level in reversed(range(len(maps) - 1)):
            maps[level + 1] = self.laterals[level](maps[level + 1])
            maps[level] = self.top_down[level](
                functional.interpolate(maps[level + 1], maps[level].shape[2:]), maps[level]
            )
        for level in range(len(maps) - 1):
            maps[level + 1] = self.bottom_up[level](self.strided[level](maps[level]), maps[level + 1])
        return maps


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _activated(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return _normed(inputs, outputs, kernel, stride).append(nn.SiLU())


class _Fuse(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.deep = nn.Sequential(_activated(2 * width, width, 1), *(_GatedBlock(width) for _ in range(blocks)))
        self.shallow = _activated(2 * width, width, 1)

    def forward(self, resized: Tensor, own: Tensor) -> Tensor:
        both = torch.cat([resized, own], 1)
        return self.deep(both) + self.shallow(both)  # type: ignore[no-any-return]


class _GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.wide, self.narrow = _normed(width, width, 3, groups=4), _normed(width, width, 1, groups=4)
        self.pooling = nn.Linear(width, 1)
        squeeze, excite = nn.Linear(width, width // 16, bias=False), nn.Linear(width // 16, width, bias=False)
        self.gate = nn.Sequential(squeeze, nn.ReLU(), excite, nn.Sigmoid())

    def forward(self, maps: Tensor) -> Tensor:
        mixed = functional.silu(self.wide(maps) + self.narrow(maps))
        cells = mixed.flatten(2).transpose(1, 2)
        pooled = (self.pooling(cells).softmax(1).transpose(1, 2) @ cells)[:, 0]
        return maps + mixed * self.gate(pooled)[..., None, None]  # type: ignore[no-any-return]
