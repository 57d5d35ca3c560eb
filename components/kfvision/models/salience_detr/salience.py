"""Scores every token, from the coarsest level to the finest, and ranks those that the encoder works on."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from kfvision.models.salience_detr.attention import linear, perceptron
from kfvision.models.salience_detr.grid import STRIDES, Grid, Size, best, valid_shapes


class SalienceScorer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(len(STRIDES) - 1).uniform_(-0.3, 0.3))
        self.embed = nn.Sequential(nn.LayerNorm(width), linear(width, width), nn.GELU())
        self.rate = perceptron(width, width // 2, width // 4, 1, activation=nn.GELU)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        """Logits, (images, tokens)."""
        logits: list[Tensor] = []
        for level, features in reversed(list(enumerate(tokens.split(grid.counts, 1)))):
            if logits:
                coarser = logits[0].unflatten(1, (1, *grid.shapes[level + 1]))
                above = functional.interpolate(coarser, grid.shapes[level], mode="bilinear", align_corners=True)
                features = features * (1 + self.modulation[level] * above.flatten(1)[..., None])
            own, shared = self.embed(features).chunk(2, -1)
            rated = self.rate(torch.cat([own, shared.mean(1, keepdim=True).expand_as(own)], -1))
            logits.insert(0, rated[..., 0].float())
        return torch.cat(logits, 1)


def kept_counts(size: Size, canvas: Size, level_shares: Sequence[float]) -> list[int]:
    shapes = zip(valid_shapes(size, canvas), level_shares, strict=True)
    return [math.floor(round(rows * columns * share, 6)) for (rows, columns), share in shapes]


def rank_tokens(logits: Tensor, grid: Grid, kept: Sequence[int]) -> Tensor:
    """The places of each level's best, joined, with the most salient first."""
    # No two cells of padding may tie, or their order would depend on the other images of the batch.
    logits = torch.where(grid.is_padding, -(torch.arange(logits.shape[1], device=logits.device) + 1e4), logits)
    starts = [sum(grid.counts[:level]) for level in range(len(kept))]
    levels = zip(logits.split(grid.counts, 1), kept, starts, strict=True)
    places = torch.cat([best(level, count) + start for level, count, start in levels], 1)
    return places.gather(1, best(logits.gather(1, places), places.shape[1]))
