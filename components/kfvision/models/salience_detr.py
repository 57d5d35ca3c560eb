"""Salience-DETR. Boxes are (cx, cy, w, h), as shares of the unpadded image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import embedding
from torchvision.ops import nms

from kfvision.models.layers import constant, keep_in_fp32

Size = tuple[int, int]  # height, width

_STRIDES = (8, 16, 32, 64)

BACKBONE_STRIDES = _STRIDES[:3]

_PADDING_MULTIPLE = 32
_NORM_GROUPS = 32

_CANDIDATES_PER_QUERY = 4
_OVERLAP = 0.3  # of two squares of 2 by 2 cells, direct neighbours overlap by 1/3 and diagonal ones by 1/7

_POINTS = 4

_BACKGROUND_CELLS = 200  # those further out, past 1,600 pixels, share the last entry

_PRIOR_ODDS = 99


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
    spare_classes: int


class NoisyQueries(NamedTuple):
    """Groups of slots that go before the real queries in training."""

    classes: Tensor  # (images, slots); -1 in an unused slot
    boxes: Tensor  # (images, slots, 4)
    groups: Tensor  # (images, slots); the number of each slot's group


class Outputs(NamedTuple):
    logits: Tensor  # (layers, images, slots + queries, classes)
    boxes: Tensor
    proposal_logits: Tensor  # (images, queries, classes)
    proposal_boxes: Tensor
    salience: Tensor  # (images, tokens)


def canvas_for(sizes: Sequence[Size]) -> Size:
    height, width = (
        math.ceil(max(sides) / _PADDING_MULTIPLE) * _PADDING_MULTIPLE for sides in zip(*sizes, strict=True)
    )
    return height, width


def level_shapes(canvas: Size) -> list[Size]:
    return [(math.ceil(canvas[0] / stride), math.ceil(canvas[1] / stride)) for stride in _STRIDES]


@dataclass(frozen=True)
class _Grid:
    """The cells of the four levels as one row of tokens, and all that follows from the images' sizes alone.

    A first axis has one entry for each image, or one for all if they are of one size.
    """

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
    def of(cls, sizes: Sequence[Size], canvas: Size, device: torch.device) -> "_Grid":
        shapes, sizes = level_shapes(canvas), sizes[:1] if len(set(sizes)) == 1 else sizes
        numbers = [torch.arange(rows * columns, device=device) for rows, columns in shapes]
        levels = torch.cat([torch.full_like(one, level) for level, one in enumerate(numbers)])
        cells = torch.cat([torch.stack([n % w, n // w], 1) for n, (_, w) in zip(numbers, shapes, strict=True)])
        valid = constant([_valid_shapes(size, canvas) for size in sizes], device).flip(-1)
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


class _Ranking(NamedTuple):
    places: Tensor  # (images, count), with the most salient first
    own_counts: Tensor  # (images,): so many are the image's own, and a larger image's share fills the rest
    pool_counts: Sequence[int]  # so many count at all, for each image; empty if all do


class SalienceDetr(nn.Module):
    def __init__(self, backbone: Any, classes: int, dimensions: Dimensions) -> None:
        super().__init__()
        self.dimensions, width, heads, hidden = dimensions, dimensions.width, dimensions.heads, dimensions.hidden
        self.backbone = backbone
        self.mapper = nn.ModuleList(_mapping(channels, width, 1, 1) for channels in backbone.channels)
        self.mapper.append(_mapping(backbone.channels[-1], width, 3, 2))
        self.level_codes = nn.Parameter(torch.randn(len(_STRIDES), width))
        self.projection = nn.Sequential(_linear(width, width), nn.LayerNorm(width))
        self.salience = _SalienceScorer(width)
        self.encoder = _TokenEncoder(width, heads, hidden, dimensions.layer_shares, dimensions.attending)
        self.fusion = _Fusion(width, dimensions.fusion_blocks)
        self.proposal_classes, self.proposal_boxes = _class_head(width, classes), _box_head(width)
        self.queries = nn.Parameter(torch.randn(dimensions.queries, width))
        self.class_codes = nn.Parameter(torch.randn(classes, width))
        self.decoder = _QueryDecoder(width, heads, hidden, dimensions.decoder_layers, classes)
        spare = dimensions.spare_classes  # no loss reaches them
        self.spare_classes = _class_head(width, spare).requires_grad_(False) if spare else None

    def forward(
        self,
        images: Tensor,
        sizes: Sequence[Size],
        whole_batch: Sequence[Size] = (),
        noisy: NoisyQueries | None = None,
        pools: Sequence[Sequence[Size]] = (),
    ) -> Outputs:
        """`images` are padded to a multiple of 32. `whole_batch` are the sizes on all workers, if there are more.

        The largest images of the batch set how many tokens are kept, or with `pools`, those of each image's own pool.
        """
        canvas = images.shape[2], images.shape[3]
        grid, maps = _Grid.of(sizes, canvas, images.device), self.backbone(images)
        features = _to_tokens(
            [mapping(one) for mapping, one in zip(self.mapper, [*maps, maps[-1]], strict=True)]
        ).float()
        positions = _sine_code(grid.centres.flip(-1), self.dimensions.width // 2) + embedding(
            grid.levels, self.level_codes
        )

        salience = self.salience(self._project(features + positions, grid), grid)
        kept = partial(_kept_counts, canvas=canvas, level_shares=self.dimensions.level_shares)
        pooled = [kept(pool) for pool in pools]
        ranked = _Ranking(
            _rank_tokens(salience.detach(), grid, kept([*sizes, *whole_batch]), pooled),
            constant([sum(kept([size])) for size in sizes], images.device),
            [sum(counts) for counts in pooled],
        )
        tokens = self.encoder(features, positions, grid, salience.detach(), ranked, self._best_logits)
        tokens = _to_tokens(self.fusion(grid.to_maps(tokens)))

        proposal_logits, proposal_boxes = self._propose(tokens, grid)
        queries = self.queries[: proposal_boxes.shape[1]].expand(images.shape[0], -1, -1)
        references, may_attend = proposal_boxes.detach(), None
        if noisy:
            classes, may_attend = noisy.classes, _attention_mask(noisy, queries.shape[1])
            queries = torch.cat(
                [embedding(classes.clamp(min=0), self.class_codes) * (classes >= 0)[..., None], queries], 1
            )
            references = torch.cat([_logit(noisy.boxes).sigmoid(), references], 1)
        logits, boxes = self.decoder(queries, references, tokens, grid, may_attend)
        return Outputs(logits, boxes, proposal_logits, proposal_boxes, salience)

    def _project(self, tokens: Tensor, grid: _Grid) -> Tensor:
        return self.projection(tokens * grid.has_anchor[..., None])  # type: ignore[no-any-return]

    def _best_logits(self, tokens: Tensor, logits: Tensor | None = None) -> Tensor:
        """`logits` are those of `proposal_classes`, if they are at hand."""
        best: Tensor = (self.proposal_classes(tokens) if logits is None else logits).amax(-1)
        return best if self.spare_classes is None else best.maximum(self.spare_classes(tokens).amax(-1))

    def _propose(self, tokens: Tensor, grid: _Grid) -> tuple[Tensor, Tensor]:
        projected = self._project(tokens, grid)
        logits = self.proposal_classes(projected)
        places = _choose_cells(self._best_logits(projected.detach(), logits.detach()), grid, self.dimensions.queries)
        # Only the chosen cells' boxes are ever used.
        boxes = (self.proposal_boxes(_take(projected, places)) + _logit(_take(grid.anchors, places))).sigmoid()
        return _take(logits, places), boxes.masked_fill(~_take(grid.has_anchor, places)[..., None], 1)


class _SalienceScorer(nn.Module):
    """Scores every token, from the coarsest level to the finest."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.empty(len(_STRIDES) - 1).uniform_(-0.3, 0.3))
        self.embed = nn.Sequential(nn.LayerNorm(width), _linear(width, width), nn.GELU())
        self.rate = _perceptron(width, width // 2, width // 4, 1, activation=nn.GELU)

    def forward(self, tokens: Tensor, grid: _Grid) -> Tensor:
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


def _kept_counts(sizes: Sequence[Size], canvas: Size, level_shares: Sequence[float]) -> list[int]:
    """On each level, the most that any of these images keeps."""
    levels = zip(*(_valid_shapes(size, canvas) for size in sizes), strict=True)
    cells = (max(rows * columns for rows, columns in shapes) for shapes in levels)
    return [_share_of(count, share) for count, share in zip(cells, level_shares, strict=True)]


def _share_of(count: int, share: float) -> int:
    return math.floor(round(count * share, 6))


def _rank_tokens(logits: Tensor, grid: _Grid, kept: Sequence[int], pooled: Sequence[Sequence[int]]) -> Tensor:
    """The places of each level's best, joined, with the most salient first. Those beyond a pool's counts come last."""
    # No two cells of padding may tie, or their order would depend on the other images of the batch.
    logits = torch.where(grid.is_padding, -(torch.arange(logits.shape[1], device=logits.device) + 1e4), logits)
    starts = [sum(grid.counts[:level]) for level in range(len(kept))]
    levels = zip(logits.split(grid.counts, 1), kept, starts, strict=True)
    places = torch.cat([_best(level, count) + start for level, count, start in levels], 1)
    logits = logits.gather(1, places)
    if pooled:
        order, counts = torch.arange(places.shape[1], device=logits.device), constant(pooled, logits.device)
        is_kept = torch.cat([order[:count] < counts[:, level, None] for level, count in enumerate(kept)], 1)
        logits = torch.where(is_kept, logits, -(order + 1e6))
    return places.gather(1, _best(logits, places.shape[1]))


class _TokenEncoder(nn.Module):
    """Updates the salient tokens, and fewer of them in each layer."""

    def __init__(self, width: int, heads: int, hidden: int, layer_shares: Sequence[float], attending: int) -> None:
        super().__init__()
        self.layer_shares, self.attending = layer_shares, attending
        self.layers = nn.ModuleList(_Layer(width, heads, hidden) for _ in layer_shares)
        self.background = nn.Parameter(torch.rand(2, _BACKGROUND_CELLS, width // 2))

    def forward(
        self,
        features: Tensor,
        positions: Tensor,
        grid: _Grid,
        salience: Tensor,
        ranked: _Ranking,
        best_logits: Callable[[Tensor], Tensor],
    ) -> Tensor:
        tokens = features
        for layer, share in zip(self.layers, self.layer_shares, strict=True):
            assert isinstance(layer, _Layer)
            places = ranked.places[:, : max(1, _share_of(ranked.places.shape[1], share))]
            order = torch.arange(places.shape[1], device=places.device)
            counts = [max(1, _share_of(count, share)) for count in ranked.pool_counts] or [places.shape[1]]
            is_updated = order < constant(counts, places.device)[:, None]
            before, own_positions = _take(tokens, places), _take(positions, places)
            with torch.no_grad():
                priorities = best_logits(before) * _take(salience, places)
            chosen = _best(
                priorities.masked_fill(_take(grid.is_padding, places) | ~is_updated, -torch.inf), self.attending
            )
            queries = _put(before, chosen, layer.attend_among(_take(before, chosen), _take(own_positions, chosen)))
            # The values are the first features in every layer, as in the published model.
            queries = layer.attend_into(queries, own_positions, _take(grid.centres, places), features, grid)
            is_own = is_updated & (order < ranked.own_counts[:, None])
            tokens = _put(tokens, places, torch.where(is_own[..., None], queries, before))

        columns, rows = grid.cells.clamp(max=_BACKGROUND_CELLS - 1).unbind(1)
        background = torch.cat([embedding(columns, self.background[0]), embedding(rows, self.background[1])], -1)
        is_left = (~is_updated).to(salience.dtype).expand_as(places)
        is_background = torch.ones_like(salience).scatter(1, places, is_left) * ~grid.is_padding
        return tokens + is_background[..., None] * background


class _Fusion(nn.Module):
    """Fuses the four levels, from the top down and then from the bottom up."""

    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        steps = range(len(_STRIDES) - 1)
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


def _choose_cells(scores: Tensor, grid: _Grid, queries: int) -> Tensor:
    """The decoder starts from the best that have no better neighbour left. If too few do, suppressed ones follow."""
    tokens = torch.arange(scores.shape[1], device=scores.device)
    # Cells without an anchor all have one score. They go last, in an order that rounding cannot change.
    places = _best(torch.where(grid.has_anchor, scores, -(tokens + 1e4)), _CANDIDATES_PER_QUERY * queries)
    rows, columns = grid.shapes[0]
    centres = _take((grid.cells + grid.levels[:, None] * constant([columns + 2, 0], scores.device))[None], places)
    priorities = -tokens[: places.shape[1]].float().expand_as(places)
    if torch.compiler.is_exporting():  # a graph has no loop over the images, so they are laid below each other
        lower = torch.arange(places.shape[0])[:, None, None] * centres.new_tensor([0, rows + 2])
        survives = _survivors((centres + lower).flatten(0, 1), priorities.flatten()).view_as(places)
    else:
        survives = torch.stack([_survivors(*image) for image in zip(centres, priorities, strict=True)])
    is_first = survives * _take(grid.has_anchor, places)
    return places.gather(1, _best(priorities + is_first * places.shape[1], queries))


def _survivors(centres: Tensor, priorities: Tensor) -> Tensor:
    """The host waits here for their number. After the first image, the device has nothing else queued."""
    kept = nms(torch.cat([centres - 1, centres + 1], 1).float(), priorities, _OVERLAP)
    return torch.zeros_like(priorities).scatter(0, kept, torch.ones_like(kept, dtype=priorities.dtype))


class _QueryDecoder(nn.Module):
    """Refines the queries' boxes, layer by layer."""

    def __init__(self, width: int, heads: int, hidden: int, layers: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(width, heads, hidden) for _ in range(layers))
        self.position = _perceptron(2 * width, width, width)
        self.norm = nn.LayerNorm(width)
        self.class_heads = nn.ModuleList(_class_head(width, classes) for _ in range(layers))
        self.box_heads = nn.ModuleList(_box_head(width) for _ in range(layers))

    def forward(
        self, queries: Tensor, references: Tensor, tokens: Tensor, grid: _Grid, may_attend: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each layer's logits and boxes, as (layers, images, queries, ...)."""
        logits, boxes = [], []
        for layer, classify, locate in zip(self.layers, self.class_heads, self.box_heads, strict=True):
            assert isinstance(layer, _Layer)
            fixed = references.detach()
            x, y, width, height = (fixed * grid.valid_shares[:, :1].repeat(1, 1, 2)).unbind(-1)
            positions = self.position(_sine_code(torch.stack([y, x, width, height], -1), queries.shape[-1] // 2))
            queries = layer.attend_into(
                layer.attend_among(queries, positions, may_attend), positions, fixed, tokens, grid
            )
            normed = self.norm(queries)
            logits.append(classify(normed))
            boxes.append((locate(normed) + _logit(references)).sigmoid())
            if layer is not self.layers[-1]:
                references = (locate(queries) + _logit(fixed)).sigmoid()  # without the norm, as published
        return torch.stack(logits), torch.stack(boxes)


class _Layer(nn.Module):
    """Self-attention, then deformable attention and a feed-forward network; each with a residual and a norm."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.among, self.into = _SelfAttention(width, heads), _DeformableAttention(width, heads)
        self.feed_forward = _perceptron(width, hidden, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))

    def attend_among(self, queries: Tensor, positions: Tensor, may_attend: Tensor | None = None) -> Tensor:
        return self.norms[0](queries + self.among(queries, positions, may_attend))  # type: ignore[no-any-return]

    def attend_into(
        self, queries: Tensor, positions: Tensor, references: Tensor, tokens: Tensor, grid: _Grid
    ) -> Tensor:
        queries = self.norms[1](queries + self.into(queries + positions, references, tokens, grid))
        return self.norms[2](queries + self.feed_forward(queries))  # type: ignore[no-any-return]


class _SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key, self.value, self.output = (
            _linear(width, 2 * width),
            _linear(width, width),
            _linear(width, width),
        )

    def forward(self, tokens: Tensor, positions: Tensor, may_attend: Tensor | None = None) -> Tensor:
        parts = (*self.query_key(tokens + positions).chunk(2, -1), self.value(tokens))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, may_attend)
        return self.output(torch.cat(mixed.unbind(1), -1))  # type: ignore[no-any-return]


class _DeformableAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, points = heads, heads * len(_STRIDES) * _POINTS
        self.value, self.output = _linear(width, width), _linear(width, width)
        self.offsets, self.weights = _linear(width, 2 * points), _linear(width, points)
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        directions = directions / directions.abs().amax(1, keepdim=True)
        steps = directions[:, None, None] * torch.arange(1, _POINTS + 1)[:, None]
        with torch.no_grad():
            self.offsets.bias.copy_(steps.expand(-1, len(_STRIDES), -1, -1).flatten())
            self.offsets.weight.zero_()
            self.weights.weight.zero_()

    def forward(self, queries: Tensor, references: Tensor, tokens: Tensor, grid: _Grid) -> Tensor:
        """`references` are points (images, queries, 2) or boxes (images, queries, 4)."""
        values = self.value(tokens).float().masked_fill(grid.is_padding[..., None], 0)
        offsets = self.offsets(queries).float().unflatten(-1, (self.heads, len(_STRIDES), _POINTS, 2)).transpose(1, 2)
        weights = self.weights(queries).float().unflatten(-1, (self.heads, -1)).softmax(-1).transpose(1, 2)
        shares = grid.valid_shares[:, None, None, :, None]
        references = references[:, None, :, None, None]
        if references.shape[-1] == 2:
            reach = 1 / grid.sides.float()[:, None]
        else:
            reach = references[..., 2:] * shares / (2 * _POINTS)
        places = 2 * (references[..., :2] * shares + offsets * reach) - 1
        mixed = _sample_levels(grid.to_maps(values), places, weights.unflatten(-1, (len(_STRIDES), _POINTS)))
        return self.output(mixed)  # type: ignore[no-any-return]


def _sample_levels(maps: list[Tensor], places: Tensor, weights: Tensor) -> Tensor:
    """`places` is (images, heads, queries, levels, points, 2), from -1 to 1. Gives (images, queries, width)."""
    heads, total = places.shape[1], places.new_zeros(())
    for values, at, weight in zip(maps, places.flatten(0, 1).unbind(2), weights.flatten(0, 1).unbind(2), strict=True):
        by_head = values.unflatten(1, (heads, -1)).flatten(0, 1)
        # With the queries last, the sum over the points adds whole rows.
        sampled = functional.grid_sample(by_head, at.transpose(1, 2), align_corners=False)
        total = total + (sampled * weight.transpose(1, 2).contiguous()[:, None]).sum(2)
    return total.unflatten(0, (-1, heads)).flatten(1, 2).transpose(1, 2)  # type: ignore[no-any-return]


class _Fp32Head(nn.Module):
    """The class and box heads work in fp32, since bf16 has only 256 steps across an image."""

    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers
        keep_in_fp32(layers)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):
            return self.layers(tokens.float())  # type: ignore[no-any-return]


def _class_head(width: int, classes: int) -> nn.Module:
    layer = nn.Linear(width, classes)
    nn.init.constant_(layer.bias, -math.log(_PRIOR_ODDS))
    return _Fp32Head(layer)


def _box_head(width: int) -> nn.Module:
    """It starts by leaving its reference as it is."""
    layers = _perceptron(width, width, width, 4)
    nn.init.zeros_(layers[-1].get_parameter("weight"))
    return _Fp32Head(layers)


def _valid_shapes(size: Size, canvas: Size) -> list[Size]:
    """The cells that a padding mask leaves, when it is resized to each level by nearest neighbour."""
    return [
        (math.ceil(size[0] * rows / canvas[0]), math.ceil(size[1] * columns / canvas[1]))
        for rows, columns in level_shapes(canvas)
    ]


def _sine_code(values: Tensor, width: int) -> Tensor:
    """(..., n) to (..., n * width): for each value, sines and cosines in turn."""
    periods = 10_000 ** (torch.arange(0, width, 2, device=values.device) / width)
    angles = values[..., None] * (2 * math.pi / periods)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


def _logit(shares: Tensor) -> Tensor:
    # One clamp on each side: ONNX's optimizer fuses two in a row, and breaks the graph where their input is shared.
    return (shares.clamp(1e-3, 1.0) / (1 - shares).clamp(1e-3, 1.0)).log()


def _to_tokens(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([one.flatten(2).transpose(1, 2) for one in maps], 1)


def _take(values: Tensor, places: Tensor) -> Tensor:
    """(images or 1, tokens) or (images or 1, tokens, n), at (images, count)."""
    index = places if values.ndim == 2 else places[..., None].expand(-1, -1, values.shape[2])
    # Not by indexing, whose backward pass adds in no fixed order on a CPU.
    return values.expand(places.shape[0], *values.shape[1:]).gather(1, index)


def _put(tokens: Tensor, places: Tensor, values: Tensor) -> Tensor:
    return tokens.scatter(1, places[..., None].expand_as(values), values.to(tokens.dtype))


def _best(scores: Tensor, count: int) -> Tensor:
    """The places of the highest, in order, and no more than there are."""
    return scores.topk(min(count, scores.shape[1]), dim=1).indices


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _activated(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return _normed(inputs, outputs, kernel, stride).append(nn.SiLU())


def _mapping(inputs: int, width: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False)
    nn.init.xavier_uniform_(convolution.weight)
    return nn.Sequential(convolution, nn.GroupNorm(_NORM_GROUPS, width))


def _attention_mask(noisy: NoisyQueries, queries: int) -> Tensor:
    """A noisy slot is seen only from its own group, and a real query from everywhere."""
    group = functional.pad(noisy.groups, (0, queries), value=-1)[:, None, None]
    return (group.mT == group) | (group == -1)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    return nn.Sequential(*[part for pair in pairwise(widths) for part in (_linear(*pair), activation())][:-1])
