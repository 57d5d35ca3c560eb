"""Salience-DETR's targets, its matching, and its losses as sums with the published factors."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kfvision.data.loading.batch import to_device
from kfvision.models.salience_detr import Size, level_shapes

Pairs = NDArray[np.int64]  # four rows: the output, the image, the query and the truth

_REACHES = (-1, 64, 128, 256, math.inf)  # at a short side of 800, each level's range of distances to a box's sides
_PUBLISHED_SIZE = 800
_WRONG_CLASS = 0.25

_CLASS_COST, _L1, _GIOU, _SALIENCE = 2, 5, 2, 2
_ALPHA = 0.25


class Truth(NamedTuple):
    """Of all images, joined."""

    classes: Tensor
    boxes: Tensor
    counts: Sequence[int]


def salience_targets(boxes: NDArray[np.float32], size: Size, canvas: Size, short_side: int) -> NDArray[np.float32]:
    """For all tokens: 1 at the centre of a box, less towards its sides, and 0 on levels that do not fit its size."""
    centres, halves = boxes[:, :2] * size[::-1], boxes[:, 2:] * size[::-1] / 2
    levels = []
    for shape, (low, high) in zip(level_shapes(canvas), pairwise(_REACHES), strict=True):
        ys, xs = ((np.arange(cells) + 0.5) * side / cells for cells, side in zip(shape, canvas, strict=True))
        target, fits = np.zeros(shape), np.zeros(shape, bool)
        for (x, y), (half_width, half_height) in zip(centres, halves, strict=True):
            columns, rows = np.flatnonzero(abs(xs - x) < half_width), np.flatnonzero(abs(ys - y) < half_height)
            if len(columns) and len(rows):
                inside = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
                across, down = abs(xs[columns] - x), abs(ys[rows, None] - y)
                target[inside] = np.maximum(target[inside], 1 - np.hypot(across / half_width, down / half_height) / 2)
                reach = np.maximum(across + half_width, down + half_height) * _PUBLISHED_SIZE / short_side
                fits[inside] |= (low < reach) & (reach <= high)
        levels.append((target * fits).ravel())
    return np.concatenate(levels).astype(np.float32)


def noisy_layout(most_boxes: int, budget: int) -> tuple[int, int]:
    """The groups, and the slots in each: `most_boxes` for near copies, and as many for far ones."""
    return (max(1, budget // most_boxes), 2 * most_boxes) if most_boxes else (1, 2)


def noisy_queries(
    boxes: NDArray[np.float32],
    classes: NDArray[np.int64],
    class_count: int,
    layout: tuple[int, int],
    length: int,
    seed: int,
) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.int64]]:
    """Each slot's class, box and group. A last group of unused slots fills them up to `length`."""
    random, slots = np.random.RandomState(seed), layout[1] // 2
    shape = layout[0], 2, len(boxes)
    moves = (random.rand(*shape, 4) + np.arange(2)[:, None, None]) * random.choice((-1, 1), (*shape, 4))
    centres, halves = np.tile(boxes[:, :2], 2), np.tile(boxes[:, 2:], 2) / 2
    corners = (centres + (moves + np.array([-1, -1, 1, 1])) * halves).clip(0, 1)
    noisy_classes, noisy_boxes = np.full((*shape[:2], slots), -1), np.zeros((*shape[:2], slots, 4), np.float32)
    noisy_classes[..., : len(boxes)] = np.where(
        random.rand(*shape) < _WRONG_CLASS, random.randint(class_count, size=shape), classes
    )
    noisy_boxes[:, :, : len(boxes), :2] = (corners[..., :2] + corners[..., 2:]) / 2
    noisy_boxes[:, :, : len(boxes), 2:] = corners[..., 2:] - corners[..., :2]
    noisy_boxes[:, :, len(boxes) :] = 0.5  # whose logit is zero
    filling = 0, length - noisy_classes.size
    return (
        np.pad(noisy_classes.ravel(), filling, constant_values=-1),
        np.pad(noisy_boxes.reshape(-1, 4), (filling, (0, 0)), constant_values=0.5),
        np.minimum(np.arange(length) // layout[1], layout[0]),
    )


def to_corners(boxes: Tensor) -> Tensor:
    centres, sides = boxes.chunk(2, -1)
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


@torch.no_grad()
def hungarian_pairs(logits: Tensor, boxes: Tensor, truth: Truth) -> Pairs:
    """Each output of each image is matched alone. All costs leave the device in one copy."""
    from scipy.optimize import linear_sum_assignment

    costs = []
    for image, (classes, true_boxes) in enumerate(
        zip(truth.classes.split(list(truth.counts)), truth.boxes.split(list(truth.counts)), strict=True)
    ):
        p, guesses = logits[:, image].index_select(-1, classes).sigmoid(), boxes[:, image, :, None]
        by_class = (1 - _ALPHA) * p**2 * (1 - p + 1e-6).log() - _ALPHA * (1 - p) ** 2 * (p + 1e-6).log()
        costs.append(
            _CLASS_COST * by_class
            + _L1 * (guesses - true_boxes).abs().sum(-1)
            - _GIOU * _overlaps(guesses, true_boxes)[1]
        )
    joined, pairs, start = torch.cat(costs, -1).nan_to_num(0, 0, 0).cpu().numpy(), [], 0  # the loop reports a NaN
    for image, count in enumerate(truth.counts):
        for output, cost in enumerate(joined[..., start : start + count]):
            queries, own = linear_sum_assignment(cost)
            pairs.append(np.stack(np.broadcast_arrays(output, image, queries, own + start)))
        start += count
    return np.concatenate(pairs, 1)


def denoising_pairs(outputs: int, groups: int, slots: int, truth: Truth) -> Pairs:
    """The near copies of a box are assigned to it."""
    images, own = (
        np.repeat(range(len(truth.counts)), truth.counts),
        np.concatenate([np.arange(n) for n in truth.counts]),
    )
    queries = np.arange(groups)[:, None] * slots + own
    parts = np.broadcast_arrays(np.arange(outputs)[:, None, None], images, queries, np.arange(len(own)))
    return np.stack(parts).reshape(4, -1).astype(np.int64)


def denoising_losses(
    logits: Tensor, boxes: Tensor, truth: Truth, layouts: Sequence[tuple[int, int]]
) -> dict[str, Tensor]:
    """`layouts` has each image's. The sums are over one group, so a box counts the same in any number of groups."""
    sums, first = [], 0
    for (groups, slots), alike in groupby(layouts):
        last = first + len(list(alike))
        rows, part = slice(sum(truth.counts[:first]), sum(truth.counts[:last])), np.s_[:, first:last, : groups * slots]
        own = Truth(truth.classes[rows], truth.boxes[rows], truth.counts[first:last])
        totals = set_losses(logits[part], boxes[part], own, denoising_pairs(len(logits), groups, slots, own))
        sums.append({name: total / groups for name, total in totals.items()})
        first = last
    return {name: torch.stack([one[name] for one in sums]).sum() for name in sums[0]}


def set_losses(logits: Tensor, boxes: Tensor, truth: Truth, pairs: Pairs) -> dict[str, Tensor]:
    """`logits` and `boxes` are (outputs, images, queries, ...)."""
    output, image, query, own = to_device(torch.from_numpy(pairs), logits.device)
    matched, true_boxes, at = boxes[output, image, query], truth.boxes[own], (output, image, query, truth.classes[own])
    iou, giou = _overlaps(matched, true_boxes)
    wanted = torch.zeros_like(logits).index_put_(at, iou.detach())
    weights = ((1 - _ALPHA) * logits.detach().sigmoid() ** 2).index_put_(at, iou.detach())
    return {
        "class": binary_cross_entropy_with_logits(logits, wanted, weights, reduction="sum"),
        "l1": _L1 * (matched - true_boxes).abs().sum(),
        "giou": _GIOU * (1 - giou).sum(),
    }


def salience_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    p = logits.sigmoid()
    weights = _ALPHA * wanted * (1 - p) ** 2 + (1 - _ALPHA) * (1 - wanted) * p**2
    return _SALIENCE * (binary_cross_entropy_with_logits(logits, wanted, reduction="none") * weights).sum()


def _overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU, of boxes that broadcast."""
    (low, high), (other_low, other_high) = to_corners(first).chunk(2, -1), to_corners(second).chunk(2, -1)

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    shared = area((high.minimum(other_high) - low.maximum(other_low)).clamp(min=0))
    union = (area(first[..., 2:]) + area(second[..., 2:]) - shared).clamp(min=1e-12)
    hull = area(high.maximum(other_high) - low.minimum(other_low)).clamp(min=1e-12)
    return shared / union, shared / union - 1 + union / hull
