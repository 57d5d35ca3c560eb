"""One image's boxes against its labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfvision.datasets.source import Label
from kfvision.tasks.objects.matching import Detections, Rules, Truths, match
from kfvision.tasks.protocol import Prediction

RULES = Rules({"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}, 100)

_COMPARED = 10


def score(prediction: Prediction, label: Label) -> dict[str, Any]:
    found, objects = prediction["boxes"], label["objects"]
    boxes, true_boxes, is_crowd = _corners(found), _corners(objects), ["crowd" in one for one in objects]
    areas = np.array([one.get("area", own) for one, own in zip(objects, _areas(true_boxes), strict=True)], float)
    detections = Detections(
        [one["label"] for one in found], np.array([one["score"] for one in found], float), _areas(boxes)
    )
    is_ignored = ["crowd" in one or "difficult" in one for one in objects]
    truths = Truths([one["label"] for one in objects], areas, is_crowd, is_ignored)
    return match(detections, truths, lambda chosen: overlaps(boxes[chosen], true_boxes, is_crowd), RULES)


def agree(ours: Prediction, theirs: Prediction) -> bool:
    """Rounding can reorder the queries, so most of the best boxes must only be found again."""
    best, others = ours["boxes"][:_COMPARED], theirs["boxes"]
    is_near = overlaps(_corners(best), _corners(others), [False] * len(others)) > 0.9
    found_again = [
        any(
            (near or one["box"] == other["box"])
            and one["label"] == other["label"]
            and abs(one["score"] - other["score"]) < 0.02
            for other, near in zip(others, row, strict=True)
        )
        for one, row in zip(best, is_near, strict=True)
    ]
    return len(ours["boxes"]) == len(others) and 2 * sum(found_again) >= len(best)


def _corners(boxes: Sequence[dict[str, Any]]) -> NDArray[np.float64]:
    return np.array([one["box"] for one in boxes], float).reshape(-1, 4)


def _areas(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    return (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])


def overlaps(boxes: NDArray[np.float64], truths: NDArray[np.float64], is_crowd: Sequence[bool]) -> NDArray[np.float64]:
    """IoU; against a crowd region, the share of the box that lies in it."""
    width, height = (
        np.maximum(
            np.minimum(boxes[:, None, at + 2], truths[:, at + 2]) - np.maximum(boxes[:, None, at], truths[:, at]), 0
        )
        for at in (0, 1)
    )
    shared, own = width * height, _areas(boxes)[:, None]
    return np.asarray(
        shared / np.maximum(np.where(np.array(is_crowd, bool), own, own + _areas(truths) - shared), 1e-300)
    )
