"""The cells of the four levels as one row of tokens, and all that follows from the images' sizes alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kfvision.models.layers import constant

Size = tuple[int, int]  # height, width

STRIDES = (8, 16, 32, 64)
PADDING_MULTIPLE = 32


def canvas_for(sizes: Sequence[Size]) -> Size:
    height, width = (math.ceil(max(sides) / PADDING_MULTIPLE) * PADDING_MULTIPLE for sides in zip(*sizes, strict=True))
    return height, width


def level_shapes(canvas: Size) -> list[Size]:
    return [(math.ceil(canvas[0] / stride), math.ceil(canvas[1] / stride)) for stride in STRIDES]


def valid_shapes(size: Size, canvas: Size) -> list[Size]:
    """The cells that a padding mask leaves, when it is resized to each level by nearest neighbour."""
    return [
        (math.ceil(size[0] * rows / canvas[0]), math.ceil(size[1] * columns / canvas[1]))
        for rows, columns in level_shapes(canvas)
    ]


def sine_code(values: Tensor, width: int) -> Tensor:
    """(..., n) to (..., n * width): for each value, sines and cosines in turn."""
    periods = 10_000 ** (torch.arange(0, width, 2, device=values.device) / width)
    angles = values[..., None] * (2 * math.pi / periods)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def logit(shares: Tensor) -> Tensor:
    # One clamp on each side: ONNX's optimizer fuses two in a row, and breaks the graph where their input is shared.
    return (shares.clamp(1e-3, 1.0) / (1 - shares).clamp(1e-3, 1.0)).log()


@dataclass(frozen=True)
class Grid:
    """A first axis has one entry for each image, or one for all if they are of one size."""

    shapes: list[Size]
    sides: Tensor  # (levels, 2): columns and rows
    levels: Tensor  # (tokens,)
    cells: Tensor  # (tokens, 2): column and row
    is_padding: Tensor  # (images, tokens)
    valid_shares: Tensor  # (images, levels, 2): of the width and height
    centres: Tensor  # (images, tokens, 2): x and y, as shares of the valid part
    anchors: Tensor  # (images, tokens, 4)
    has_anchor: Tensor  # (images, tokens)

    @classmethod
    def of(cls, sizes: Sequence[Size], canvas: Size, device: torch.device) -> "Grid":
        shapes, sizes = level_shapes(canvas), sizes[:1] if len(set(sizes)) == 1 else sizes
        numbers = [torch.arange(rows * columns, device=device) for rows, columns in shapes]
        levels = torch.cat([torch.full_like(one, level) for level, one in enumerate(numbers)])
        cells = torch.cat([torch.stack([n % w, n // w], 1) for n, (_, w) in zip(numbers, shapes, strict=True)])
        valid = constant([valid_shapes(size, canvas) for size in sizes], device).flip(-1)
        is_padding, centres = (cells >= valid[:, levels]).any(-1), (cells + 0.5) / valid[:, levels]
        anchors = torch.cat([centres, (0.05 * 2.0 ** levels[:, None]).expand_as(centres)], -1)
        has_anchor = ~is_padding & ((anchors > 0.01) & (anchors < 0.99)).all(-1)
        sides = constant(shapes, device).flip(-1)
        return cls(shapes, sides, levels, cells, is_padding, valid / sides, centres, anchors, has_anchor)

    @property
    def counts(self) -> list[int]:
        return [rows * columns for rows, columns in self.shapes]

    def to_maps(self, tokens: Tensor) -> list[Tensor]:
        parts = zip(tokens.split(self.counts, 1), self.shapes, strict=True)
        return [part.unflatten(1, shape).permute(0, 3, 1, 2) for part, shape in parts]


def to_tokens(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([one.flatten(2).transpose(1, 2) for one in maps], 1)


def take(values: Tensor, places: Tensor) -> Tensor:
    """(images or 1, tokens) or (images or 1, tokens, n), at (images, count)."""
    index = places if values.ndim == 2 else places[..., None].expand(-1, -1, values.shape[2])
    # Not by indexing, whose backward pass adds in no fixed order on a CPU.
    return values.expand(places.shape[0], *values.shape[1:]).gather(1, index)


def put(tokens: Tensor, places: Tensor, values: Tensor) -> Tensor:
    return tokens.scatter(1, places[..., None].expand_as(values), values.to(tokens.dtype))


def best(scores: Tensor, count: int) -> Tensor:
    """The places of the highest, in order, and no more than there are."""
    return scores.topk(min(count, scores.shape[1]), dim=1).indices
