"""The sample plan: which samples make up each step, and how each is cut.

It is a pure function of the split's size, the seed and the step. Nothing here has state to save, which is why a run
resumes mid-epoch and on any number of workers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kfvision.datasets.manifest import Row, Sample, Split


class Region(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class View(NamedTuple):
    """One picture cut from a sample: crop, resize, take a window, then mirror."""

    crop: Region
    resize: tuple[int, int]  # height, width
    window: Region | None = None
    flip: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return (self.window.height, self.window.width) if self.window else self.resize


class SamplePlan(NamedTuple):
    """What a task wants of one sample. Views may differ in size and number, and targets in length."""

    views: tuple[View, ...]
    targets: Mapping[str, NDArray[Any]]  # joined along their first axis in the batch


class Planned(NamedTuple):
    row: Row
    plan: SamplePlan


@dataclass(frozen=True)
class TrainingOrder:
    """Shuffled epochs laid end to end and cut into equal batches.

    A batch may span two epochs. So no sample is dropped or repeated within an epoch, and no batch is short.
    """

    samples: int
    batch_size: int
    seed: int

    def slots(self, rank: int, world_size: int) -> range:
        """A worker's share of each batch. Shares differ by at most one sample."""
        return divide(range(self.batch_size), world_size)[rank]

    def row_numbers(self, step: int, slots: range) -> list[int]:
        """Steps count from 1."""
        places = (divmod((step - 1) * self.batch_size + slot, self.samples) for slot in slots)
        return [int(_shuffled(self.samples, self.seed, epoch)[place]) for epoch, place in places]

    def random(self, step: int, slot: int | str) -> Random:
        return Random(f"{self.seed}/{step}/{slot}")


def divide(slots: range, parts: int) -> list[range]:
    return [slots[len(slots) * part // parts : len(slots) * (part + 1) // parts] for part in range(parts)]


def plan_step(
    split: Split, order: TrainingOrder, step: int, slots: range, plan_sample: Callable[[Sample, Random], SamplePlan]
) -> list[Planned]:
    rows = split.rows(order.row_numbers(step, slots))
    return [Planned(row, plan_sample(row.sample, order.random(step, i))) for row, i in zip(rows, slots, strict=True)]


def evaluation_batches(samples: int, batch_size: int, rank: int, world_size: int) -> list[range]:
    """A worker's row numbers. Nothing is padded, so each sample is scored once; a worker may get none."""
    mine = range(rank, samples, world_size)
    return [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]


@lru_cache(maxsize=2)
def _shuffled(samples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # NumPy promises an unchanging stream for RandomState, and not for Generator.
    return np.random.RandomState([seed, epoch]).permutation(samples)
