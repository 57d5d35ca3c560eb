"""The targets that follow from an image's boxes: each cell's salience, and the noisy queries."""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kfvision.models.salience_detr.grid import Size, level_shapes

_REACHES = (-1, 64, 128, 256, math.inf)  # at a short side of 800, each level's range of distances to a box's sides
_PUBLISHED_SIZE = 800
_WRONG_CLASS = 0.25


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


def noisy_queries(
    boxes: NDArray[np.float32], classes: NDArray[np.int64], class_count: int, most_boxes: int, budget: int, seed: int
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Classes and boxes by group and slot. A group has `most_boxes` slots for near copies, and as many for far ones."""
    random, slots = np.random.RandomState(seed), max(1, most_boxes)
    shape = max(1, budget // slots) if most_boxes else 1, 2, len(boxes)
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
    return noisy_classes.reshape(shape[0], -1), noisy_boxes.reshape(shape[0], -1, 4)
