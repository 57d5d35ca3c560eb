"""Refines the queries' boxes, layer by layer."""

import torch
from torch import Tensor, nn

from kfvision.models.salience_detr.attention import Layer, perceptron
from kfvision.models.salience_detr.grid import Grid, logit, sine_code
from kfvision.models.salience_detr.heads import box_head, class_head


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
