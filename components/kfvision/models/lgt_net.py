"""LGT-Net: from a panorama to the distance of the walls in each direction, and the height of the ceiling."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, interpolate

from kfvision.errors import InputError
from kfvision.models.layers import keep_in_fp32

STRIDES = 4, 8, 16, 32


class LgtNet(nn.Module):
    def __init__(self, backbone: Any, height: int, blocks: int, heads: int, hidden: int, window: int) -> None:
        super().__init__()
        _close_the_ring(backbone)
        self.backbone, self.horizon = backbone, _HorizonFeatures(backbone.channels, height)
        tokens, width = self.horizon.tokens, self.horizon.width
        if width % heads or tokens % window:
            raise InputError(
                f"This backbone and data.size give {tokens} tokens of width {width}. "
                "Choose a model.window that divides the first, and model.heads that divide the second."
            )
        self.transformer = swg_transformer(tokens, width, blocks, heads, hidden, window)
        self.depth, self.ratio_parts, self.ratio = nn.Linear(width, 1), nn.Linear(width, 1), nn.Linear(tokens, 1)
        keep_in_fp32(self.depth, self.ratio_parts, self.ratio)

    def forward(self, panoramas: Tensor) -> tuple[Tensor, Tensor]:
        """Depths of (batch, tokens) and ratios of (batch,), in camera heights."""
        tokens = self.transformer(self.horizon(self.backbone(panoramas))).float()
        with torch.autocast(tokens.device.type, enabled=False):  # bf16 would round a depth by up to 0.4%
            return self.depth(tokens)[..., 0], self.ratio(self.ratio_parts(tokens)[..., 0])[:, 0]


def wrapped(maps: Tensor, columns: int) -> Tensor:
    return torch.cat([maps[..., -columns:], maps, maps[..., :columns]], -1) if columns else maps


def swg_transformer(tokens: int, width: int, blocks: int, heads: int, hidden: int, window: int) -> nn.Module:
    """Its blocks attend in windows, in shifted windows, and around the whole ring."""

    def attention(block: int) -> nn.Module:
        if block % 2:
            return _Attention(width, heads, tokens, is_ring=True)
        return _Attention(width, heads, window, shift=window // 2 * (block % 8 in (2, 4)))

    return nn.Sequential(*(_Block(width, hidden, attention(block)) for block in range(blocks)))


class _HorizonFeatures(nn.ModuleList):
    """A trunk's four maps, pressed flat into a ring of tokens along the horizon."""

    def __init__(self, channels: list[int], height: int) -> None:
        super().__init__(map(_compression, channels))
        self.tokens = 2 * height // STRIDES[0]
        self.width = sum(count // 8 * -(-height // (16 * step)) for count, step in zip(channels, STRIDES, strict=True))

    def forward(self, maps: list[Tensor]) -> Tensor:
        """(batch, tokens, width)"""
        rings = []
        for compression, level in zip(self, maps, strict=True):
            flat = compression(level)
            factor = self.tokens // flat.shape[3]
            if factor > 1:
                size = flat.shape[2], self.tokens + 2 * factor
                flat = interpolate(wrapped(flat, 1), size, mode="bilinear")[..., factor:-factor]
            rings.append(flat.flatten(1, 2))
        return torch.cat(rings, 1).mT


def _compression(channels: int) -> nn.Module:
    layers = list[nn.Module]()
    for before, after in pairwise(channels // share for share in (1, 2, 2, 4, 8)):
        layers += [_RingConv(before, after, 3, (2, 1), 1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class _RingConv(nn.Conv2d):
    """Left and right it pads with the other side's columns; above and below, with zeros."""

    def forward(self, maps: Tensor) -> Tensor:
        rows, columns = map(int, self.padding)
        return conv2d(
            wrapped(maps, columns), self.weight, self.bias, self.stride, (rows, 0), self.dilation, self.groups
        )


def _close_the_ring(trunk: Any) -> None:
    for layer in trunk.modules():
        if type(layer) is nn.Conv2d and not isinstance(layer.padding, str):
            layer.__class__ = _RingConv


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int, attention: nn.Module) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), attention
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.norm(tokens))
        return tokens + self.mlp(tokens)  # type: ignore[no-any-return]


class _Attention(nn.Module):
    places: Tensor

    def __init__(self, width: int, heads: int, span: int, shift: int = 0, is_ring: bool = False) -> None:
        super().__init__()
        self._heads, self._span, self._shift = heads, span, shift
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        apart = torch.arange(span) - torch.arange(span)[:, None]
        places = apart.abs().minimum(span - apart.abs()) if is_ring else apart + span - 1
        self.register_buffer("places", places, persistent=False)
        self.positions = nn.Parameter(torch.empty(span // 2 + 1 if is_ring else 2 * span - 1, heads))
        nn.init.xavier_uniform_(self.positions)

    def forward(self, tokens: Tensor) -> Tensor:
        windows = self.qkv(self._rolled(tokens, self._shift)).unflatten(1, (-1, self._span))
        queries, keys, values = windows.unflatten(3, (3, self._heads, -1)).permute(3, 0, 1, 4, 2, 5)
        weights = (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1)
        # After the softmax, as in the published model.
        mixed = (weights + nn.functional.embedding(self.places, self.positions).permute(2, 0, 1)) @ values
        return self._rolled(self.out(mixed.transpose(2, 3).flatten(3).flatten(1, 2)), -self._shift)

    @staticmethod
    def _rolled(tokens: Tensor, shift: int) -> Tensor:
        return tokens.roll(shift, 1) if shift else tokens
