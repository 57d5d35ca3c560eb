"""How many samples a worker takes at a time. Running out of memory lowers that, and the training keeps the limit.

A limit counts samples and not pieces, so that it holds on any number of workers.
"""

import math
from collections.abc import Mapping

from kfvision.recipe.schema import TrainSection

STEP, VALIDATION = "step", "validation"

Limits = Mapping[str, int]  # by those two names


def count_pieces(train: TrainSection, workers: int, limits: Limits) -> int:
    """The same on each worker, and none of them empty, since `train.sync_bn` joins the workers' pieces."""
    needed = math.ceil(largest_piece(train, workers, 1) / limits.get(STEP, train.batch_size))
    return max(train.accumulate, min(needed, train.batch_size // workers))


def largest_piece(train: TrainSection, workers: int, pieces: int) -> int:
    return math.ceil(train.batch_size / (workers * pieces))


def val_batch_size(train: TrainSection, workers: int, limits: Limits) -> int:
    smallest_piece = max(1, train.batch_size // (workers * count_pieces(train, workers, limits)))
    return min(smallest_piece, limits.get(VALIDATION, smallest_piece))
