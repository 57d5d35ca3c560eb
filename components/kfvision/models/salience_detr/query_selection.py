"""Scores every token, from the coarsest level to the finest, and ranks those that the encoder works on."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import nms

from kfvision.models.layers import constant
from kfvision.models.salience_detr.grid import STRIDES, Grid, Size, best, take, valid_shapes
from kfvision.models.salience_detr.transformer import linear, perceptron

# MERGED: Chooses the cells whose boxes the decoder starts from.

_CANDIDATES_PER_QUERY = 4
_OVERLAP = 0.3  # of two squares of 2 by 2 cells, direct neighbours overlap by 1/3 and diagonal ones by 1/7


def choose_cells(scores: Tensor, grid: Grid, queries: int) -> Tensor:
    """The best that have no better neighbour left. Where those are too few, suppressed ones follow."""
    tokens = torch.arange(scores.shape[1], device=scores.device)
    # Cells without an anchor all have one score. They go last, in an order that rounding cannot change.
    places = best(torch.where(grid.has_anchor, scores, -(tokens + 1e4)), _CANDIDATES_PER_QUERY * queries)
    rows, columns = grid.shapes[0]
    centres = take((grid.cells + grid.levels[:, None] * constant([columns + 2, 0], scores.device))[None], places)
    merits = -tokens[: places.shape[1]].float().expand_as(places)
    if torch.compiler.is_exporting():  # a graph has no loop over the images, so they are laid below each other
        lower = torch.arange(places.shape[0])[:, None, None] * centres.new_tensor([0, rows + 2])
        survives = _survivors((centres + lower).flatten(0, 1), merits.flatten()).view_as(places)
    else:
        survives = torch.stack([_survivors(*image) for image in zip(centres, merits, strict=True)])
    is_first = survives * take(grid.has_anchor, places)
    return places.gather(1, best(merits + is_first * places.shape[1], queries))


def _survivors(centres: Tensor, merits: Tensor) -> Tensor:
    """The host waits here for their number. After the first image, the device has nothing else queued."""
    kept = nms(torch.cat([centres - 1, centres + 1], 1).float(), merits, _OVERLAP)
    return torch.zeros_like(merits).scatter(0, kept, torch.ones_like(kept, dtype=merits.dtype))


# MERGED: (the main part)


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
