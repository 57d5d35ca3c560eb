"""Updates the salient tokens, and fewer of them in each layer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from kfvision.models.salience_detr.attention import Layer
from kfvision.models.salience_detr.grid import Grid, best, put, take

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
