"""The parts that encoder and decoder layers share."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import embedding

from kfvision.models.layers import keep_in_fp32
from kfvision.models.salience_detr.grid import STRIDES, Grid, best, logit, put, sine_code, take

_POINTS = 4


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(*[part for pair in pairwise(widths) for part in (linear(*pair), activation())][:-1])


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key, self.value, self.output = linear(width, 2 * width), linear(width, width), linear(width, width)

    def forward(self, tokens: Tensor, positions: Tensor, may_attend: Tensor | None = None) -> Tensor:
        parts = (*self.query_key(tokens + positions).chunk(2, -1), self.value(tokens))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, may_attend)
        return self.output(torch.cat(mixed.unbind(1), -1))  # type: ignore[no-any-return]


class DeformableAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, points = heads, heads * len(STRIDES) * _POINTS
        self.value, self.output = linear(width, width), linear(width, width)
        self.offsets, self.weights = linear(width, 2 * points), linear(width, points)
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        directions = directions / directions.abs().amax(1, keepdim=True)
        steps = directions[:, None, None] * torch.arange(1, _POINTS + 1)[:, None]
        with torch.no_grad():
            self.offsets.bias.copy_(steps.expand(-1, len(STRIDES), -1, -1).flatten())
            self.offsets.weight.zero_()
            self.weights.weight.zero_()

    def forward(self, queries: Tensor, references: Tensor, tokens: Tensor, grid: Grid) -> Tensor:
        """`references` are points (images, queries, 2) or boxes (images, queries, 4)."""
        values = self.value(tokens).float().masked_fill(grid.is_padding[..., None], 0)
        offsets = self.offsets(queries).float().unflatten(-1, (self.heads, len(STRIDES), _POINTS, 2)).transpose(1, 2)
        weights = self.weights(queries).float().unflatten(-1, (self.heads, -1)).softmax(-1).transpose(1, 2)
        shares = grid.valid_shares[:, None, None, :, None]
        references = references[:, None, :, None, None]
        if references.shape[-1] == 2:
            reach = 1 / grid.sides.float()[:, None]
        else:
            reach = references[..., 2:] * shares / (2 * _POINTS)
        places = 2 * (references[..., :2] * shares + offsets * reach) - 1
        mixed = sample_levels(grid.to_maps(values), places, weights.unflatten(-1, (len(STRIDES), _POINTS)))
        return self.output(mixed)  # type: ignore[no-any-return]


def sample_levels(maps: list[Tensor], places: Tensor, weights: Tensor) -> Tensor:
    """`places` is (images, heads, queries, levels, points, 2), from -1 to 1. Gives (images, queries, width)."""
    heads, total = places.shape[1], places.new_zeros(())
    for values, at, weight in zip(maps, places.flatten(0, 1).unbind(2), weights.flatten(0, 1).unbind(2), strict=True):
        by_head = values.unflatten(1, (heads, -1)).flatten(0, 1)
        # With the queries last, the sum over the points adds whole rows.
        sampled = functional.grid_sample(by_head, at.transpose(1, 2), align_corners=False)
        total = total + (sampled * weight.transpose(1, 2).contiguous()[:, None]).sum(2)
    return total.unflatten(0, (-1, heads)).flatten(1, 2).transpose(1, 2)  # type: ignore[no-any-return]


class Layer(nn.Module):
    """Self-attention, then deformable attention and a feed-forward network; each with a residual and a norm."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.among, self.into = SelfAttention(width, heads), DeformableAttention(width, heads)
        self.feed_forward = perceptron(width, hidden, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def attend_among(self, queries: Tensor, positions: Tensor, may_attend: Tensor | None = None) -> Tensor:
        return self.norms[0](queries + self.among(queries, positions, may_attend))  # type: ignore[no-any-return]

    def attend_into(self, queries: Tensor, positions: Tensor, references: Tensor, tokens: Tensor, grid: Grid) -> Tensor:
        queries = self.norms[1](queries + self.into(queries + positions, references, tokens, grid))
        return self.norms[2](queries + self.feed_forward(queries))  # type: ignore[no-any-return]


# MERGED: Updates the salient tokens, and fewer of them in each layer.

_BACKGROUND_CELLS = 200  # those further out, past 1,600 pixels, share the last entry


class Encoder(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, layer_shares: Sequence[float], attending: int) -> None:
        super().__init__()
        self.layer_shares, self.attending = layer_shares, attending
        self.layers = nn.ModuleList(Layer(width, heads, hidden) for _ in layer_shares)
        self.background = nn.Parameter(torch.rand(2, _BACKGROUND_CELLS, width // 2))

    def forward(
        self,
        features: Tensor,
        positions: Tensor,
        grid: Grid,
        salience: Tensor,
        ranked: Tensor,
        own_counts: Tensor,
        class_head: nn.Module,
    ) -> Tensor:
        """Of the `ranked` places, an image's first `own_counts` are its own. A larger image's share fills the rest."""
        tokens = features
        for layer, share in zip(self.layers, self.layer_shares, strict=True):
            assert isinstance(layer, Layer)
            places = ranked[:, : max(1, math.floor(round(ranked.shape[1] * share, 6)))]
            before, own_positions = take(tokens, places), take(positions, places)
            with torch.no_grad():
                merits = class_head(before).amax(-1) * take(salience, places)
            chosen = best(merits.masked_fill(take(grid.is_padding, places), -torch.inf), self.attending)
            queries = put(before, chosen, layer.attend_among(take(before, chosen), take(own_positions, chosen)))
            # The values are the first features in every layer, as in the published model.
            queries = layer.attend_into(queries, own_positions, take(grid.centres, places), features, grid)
            is_own = torch.arange(places.shape[1], device=places.device) < own_counts[:, None]
            tokens = put(tokens, places, torch.where(is_own[..., None], queries, before))

        columns, rows = grid.cells.clamp(max=_BACKGROUND_CELLS - 1).unbind(1)
        background = torch.cat([embedding(columns, self.background[0]), embedding(rows, self.background[1])], -1)
        is_background = torch.ones_like(salience).scatter(1, places, 0) * ~grid.is_padding
        return tokens + is_background[..., None] * background


# MERGED: The class and box heads, which work in fp32: bf16 has only 256 steps across an image.

_PRIOR_ODDS = 99


class Exact(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        keep_in_fp32(layers)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            return self.layers(tokens.float())  # type: ignore[no-any-return]


def class_head(width: int, classes: int) -> nn.Module:
    layer = nn.Linear(width, classes)
    nn.init.constant_(layer.bias, -math.log(_PRIOR_ODDS))
    return Exact(layer)


def box_head(width: int) -> nn.Module:
    """It starts by leaving its reference as it is."""
    layers = perceptron(width, width, width, 4)
    nn.init.zeros_(layers[-1].get_parameter("weight"))
    return Exact(layers)


# MERGED: Refines the queries' boxes, layer by layer.


class Decoder(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, layers: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(width, heads, hidden) for _ in range(layers))
        self.position = perceptron(2 * width, width, width)
        self.norm = nn.LayerNorm(width)
        self.class_heads = nn.ModuleList(class_head(width, classes) for _ in range(layers))
        self.box_heads = nn.ModuleList(box_head(width) for _ in range(layers))

    def forward(
        self, queries: Tensor, references: Tensor, tokens: Tensor, grid: Grid, may_attend: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each layer's logits and boxes, as (layers, images, queries, ...)."""
        logits, boxes = [], []
        for layer, classify, locate in zip(self.layers, self.class_heads, self.box_heads, strict=True):
            assert isinstance(layer, Layer)
            fixed = references.detach()
            x, y, width, height = (fixed * grid.valid_shares[:, :1].repeat(1, 1, 2)).unbind(-1)
            positions = self.position(sine_code(torch.stack([y, x, width, height], -1), queries.shape[-1] // 2))
            queries = layer.attend_into(
                layer.attend_among(queries, positions, may_attend), positions, fixed, tokens, grid
            )
            normed = self.norm(queries)
            logits.append(classify(normed))
            boxes.append((locate(normed) + logit(references)).sigmoid())
            if layer is not self.layers[-1]:
                references = (locate(queries) + logit(fixed)).sigmoid()  # without the norm, as published
        return torch.stack(logits), torch.stack(boxes)
