"""The whole network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import embedding

from kfvision.models.layers import constant
from kfvision.models.salience_detr.grid import STRIDES, Grid, Size, logit, sine_code, take, to_tokens
from kfvision.models.salience_detr.query_selection import SalienceScorer, choose_cells, kept_counts, rank_tokens
from kfvision.models.salience_detr.transformer import Decoder, Encoder, box_head, class_head, linear

# MERGED: Fuses the four levels, from the top down and then from the bottom up.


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


# MERGED: (the main part)

BACKBONE_STRIDES = STRIDES[:3]
_NORM_GROUPS = 32


@dataclass(frozen=True)
class Dimensions:
    width: int
    heads: int
    hidden: int
    level_shares: Sequence[float]
    layer_shares: Sequence[float]
    attending: int
    fusion_blocks: int
    decoder_layers: int
    queries: int


class NoisyQueries(NamedTuple):
    """Groups of slots that go before the real queries in training."""

    classes: Tensor  # (images, groups, slots); -1 in an unused slot
    boxes: Tensor  # (images, groups, slots, 4)


class Outputs(NamedTuple):
    logits: Tensor  # (layers, images, slots + queries, classes)
    boxes: Tensor
    proposal_logits: Tensor  # (images, queries, classes)
    proposal_boxes: Tensor
    salience: Tensor  # (images, tokens)


class SalienceDetr(nn.Module):
    def __init__(self, backbone: Any, classes: int, dimensions: Dimensions) -> None:
        super().__init__()
        self.dimensions, width, heads, hidden = dimensions, dimensions.width, dimensions.heads, dimensions.hidden
        self.backbone = backbone
        self.mapper = nn.ModuleList(_mapping(channels, width, 1, 1) for channels in backbone.channels)
        self.mapper.append(_mapping(backbone.channels[-1], width, 3, 2))
        self.level_codes = nn.Parameter(torch.randn(len(STRIDES), width))
        self.projection = nn.Sequential(linear(width, width), nn.LayerNorm(width))
        self.salience = SalienceScorer(width)
        self.encoder = Encoder(width, heads, hidden, dimensions.layer_shares, dimensions.attending)
        self.fusion = Fusion(width, dimensions.fusion_blocks)
        self.proposal_classes, self.proposal_boxes = class_head(width, classes), box_head(width)
        self.queries = nn.Parameter(torch.randn(dimensions.queries, width))
        self.class_codes = nn.Parameter(torch.randn(classes, width))
        self.decoder = Decoder(width, heads, hidden, dimensions.decoder_layers, classes)

    def forward(
        self, images: Tensor, sizes: Sequence[Size], whole_batch: Sequence[Size] = (), noisy: NoisyQueries | None = None
    ) -> Outputs:
        """`images` are padded to a multiple of 32. `whole_batch` are the sizes on all workers, if there are more."""
        canvas = images.shape[2], images.shape[3]
        grid, maps = Grid.of(sizes, canvas, images.device), self.backbone(images)
        features = to_tokens(
            [mapping(one) for mapping, one in zip(self.mapper, [*maps, maps[-1]], strict=True)]
        ).float()
        positions = sine_code(grid.centres.flip(-1), self.dimensions.width // 2) + embedding(
            grid.levels, self.level_codes
        )

        salience = self.salience(self._project(features + positions, grid), grid)
        kept = [kept_counts(size, canvas, self.dimensions.level_shares) for size in (*sizes, *whole_batch)]
        ranked = rank_tokens(salience.detach(), grid, [max(counts) for counts in zip(*kept, strict=True)])
        own_counts = constant([sum(counts) for counts in kept[: len(sizes)]], images.device)
        tokens = self.encoder(features, positions, grid, salience.detach(), ranked, own_counts, self.proposal_classes)
        tokens = to_tokens(self.fusion(grid.to_maps(tokens)))

        proposal_logits, proposal_boxes = self._propose(tokens, grid)
        queries = self.queries[: proposal_boxes.shape[1]].expand(images.shape[0], -1, -1)
        references, may_attend = proposal_boxes.detach(), None
        if noisy:
            classes, may_attend = noisy.classes.flatten(1), _attention_mask(noisy, queries.shape[1])
            queries = torch.cat(
                [embedding(classes.clamp(min=0), self.class_codes) * (classes >= 0)[..., None], queries], 1
            )
            references = torch.cat([logit(noisy.boxes.flatten(1, 2)).sigmoid(), references], 1)
        logits, boxes = self.decoder(queries, references, tokens, grid, may_attend)
        return Outputs(logits, boxes, proposal_logits, proposal_boxes, salience)

    def _project(self, tokens: Tensor, grid: Grid) -> Tensor:
        return self.projection(tokens * grid.has_anchor[..., None])  # type: ignore[no-any-return]

    def _propose(self, tokens: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
        projected = self._project(tokens, grid)
        logits = self.proposal_classes(projected)
        places = choose_cells(logits.detach().amax(-1), grid, self.dimensions.queries)
        # Only the chosen cells' boxes are ever used.
        boxes = (self.proposal_boxes(take(projected, places)) + logit(take(grid.anchors, places))).sigmoid()
        return take(logits, places), boxes.masked_fill(~take(grid.has_anchor, places)[..., None], 1)


def _mapping(inputs: int, width: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False)
    nn.init.xavier_uniform_(convolution.weight)
    return nn.Sequential(convolution, nn.GroupNorm(_NORM_GROUPS, width))


def _attention_mask(noisy: NoisyQueries, queries: int) -> Tensor:
    """A noisy slot is seen only from its own group, and a real query from everywhere."""
    _, groups, slots = noisy.classes.shape
    group = (torch.arange(groups * slots + queries, device=noisy.classes.device) // slots).clamp(max=groups)
    return (group[:, None] == group) | (group == groups)
