"""The sample plan: which samples make up each step, and how each is cut.

It is a pure function of the split's size, the seed and the step. Nothing here has state to save, which is why a run
resumes mid-epoch and on any number of workers.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kfvision.data.prepared.samples import Sample, Split, SplitRow
from kfvision.errors import InputError
from kfvision.recipe.schema import MixSection


class Region(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Warp(NamedTuple):
    """A bilinear affine warp, black outside. Pixel (i, j) covers the square from (i, j) to (i + 1, j + 1)."""

    to_input: tuple[tuple[float, float, float], tuple[float, float, float]]  # from the output's (x, y, 1)
    size: tuple[int, int]


class View(NamedTuple):
    """One picture cut from a sample: crop, resize, take a window, mirror, then warp."""

    crop: Region
    resize: tuple[int, int]  # height, width
    window: Region | None = None
    flip: bool = False
    warp: Warp | None = None
    frame: int = 0  # of a video

    @property
    def size(self) -> tuple[int, int]:
        return self.warp.size if self.warp else self.size_before_warp

    @property
    def size_before_warp(self) -> tuple[int, int]:
        return (self.window.height, self.window.width) if self.window else self.resize


class SamplePlan(NamedTuple):
    """What a task wants of one sample. Views may differ in size and number, and targets in length."""

    views: tuple[View, ...]
    targets: Mapping[str, NDArray[Any]]  # joined along their first axis in the batch


class PlannedSample(NamedTuple):
    row: SplitRow
    plan: SamplePlan


class MixPlan(NamedTuple):
    own_share: float
    box_centre: tuple[float, float] | None  # CutMix's, as shares of the height and width


class Mixing(NamedTuple):
    plan: MixPlan
    places: list[list[int]]  # among a micro-batch's samples: those of its own, and those of their partners
    views: int  # of each sample

    @property
    def view_numbers(self) -> list[list[int]]:
        return [[place * self.views + view for place in side for view in range(self.views)] for side in self.places]


class MicroBatchPlan(NamedTuple):
    """The samples of one forward pass. If they are mixed, their partners are among them."""

    planned: Sequence[PlannedSample]
    mixing: Mixing | None = None


PlanSample = Callable[[Sample, Random], SamplePlan]


FitToBatch = Callable[[SamplePlan, Sequence[SamplePlan], Random], SamplePlan]


@dataclass(frozen=True, eq=False)
class TrainingOrder:
    """Shuffled epochs laid end to end and cut into equal batches.

    A batch may span two epochs. So no sample is dropped or repeated within an epoch, and no batch is short.
    """

    samples: int
    batch_size: int
    seed: int
    groups: NDArray[np.int64] | None = None  # samples of one group share batches, as far as they fill them

    def slots(self, rank: int, world_size: int) -> range:
        """A worker's share of each batch. Shares differ by at most one sample."""
        return _divide(range(self.batch_size), world_size)[rank]

    def row_numbers(self, step: int, slots: range) -> list[int]:
        """Steps count from 1."""
        places = (divmod((step - 1) * self.batch_size + slot, self.samples) for slot in slots)
        return [int(_shuffled(self, epoch)[place]) for epoch, place in places]

    def random(self, step: int, slot: int | str) -> Random:
        return Random(f"{self.seed}/{step}/{slot}")


@dataclass(frozen=True)
class StepPlan:
    """A worker's share of each training step, in as many micro-batches as are accumulated."""

    split: Split
    order: TrainingOrder
    slots: range
    micro_batches: int
    plan_sample: PlanSample
    mix: MixSection
    fit: FitToBatch | None = None

    def __call__(self, step: int) -> list[MicroBatchPlan]:
        mix = plan_mix(self.mix, self.order.random(step, "mix"))
        if mix:
            return [self._mixed(step, slots, mix) for slots in _divide(self.slots, self.micro_batches)]
        planned = self._plan(step, self.slots)
        return [
            MicroBatchPlan(planned[one.start : one.stop]) for one in _divide(range(len(planned)), self.micro_batches)
        ]

    def _plan(self, step: int, slots: range) -> list[PlannedSample]:
        return plan_step(self.split, self.order, step, slots, self.plan_sample, self.fit)

    def _mixed(self, step: int, slots: range, mix: MixPlan) -> MicroBatchPlan:
        partners = [_partner_of(slot, self.order.batch_size) for slot in slots]
        needed = range(min(slots[0], *partners), max(slots[-1], *partners) + 1)
        planned = self._plan(step, needed)
        view_counts = {len(plan.views) for _, plan in planned}
        if len(view_counts) > 1:
            raise InputError("Samples with different numbers of views cannot be mixed. Set the mix alphas to 0.")
        places = [[slot - needed.start for slot in side] for side in (slots, partners)]
        return MicroBatchPlan(planned, Mixing(mix, places, view_counts.pop()))


def plan_step(
    split: Split, order: TrainingOrder, step: int, slots: range, plan_sample: PlanSample, fit: FitToBatch | None = None
) -> list[PlannedSample]:
    """With `fit`, each worker plans the whole batch, which reads no pixels."""
    needed = range(order.batch_size) if fit else slots
    rows, randoms = split.rows(order.row_numbers(step, needed)), [order.random(step, slot) for slot in needed]
    plans = [plan_sample(row.sample, random) for row, random in zip(rows, randoms, strict=True)]
    if fit:
        return [PlannedSample(rows[slot], fit(plans[slot], plans, randoms[slot])) for slot in slots]
    return list(map(PlannedSample, rows, plans))


def evaluation_batches(samples: int, batch_size: int, rank: int, world_size: int) -> list[range]:
    """A worker's row numbers. Nothing is padded, so each sample is scored once; a worker may get none."""
    mine = range(rank, samples, world_size)
    return [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]


def plan_mix(section: MixSection, random: Random) -> MixPlan | None:
    """Mixup or CutMix, by one draw for a whole step."""
    if not (section.mixup_alpha or section.cutmix_alpha) or random.random() >= section.probability:
        return None
    cuts = bool(section.cutmix_alpha) and (not section.mixup_alpha or random.random() < 0.5)
    alpha = section.cutmix_alpha if cuts else section.mixup_alpha
    return MixPlan(random.betavariate(alpha, alpha), (random.random(), random.random()) if cuts else None)


def join_targets(plans: Sequence[SamplePlan]) -> dict[str, NDArray[Any]]:
    return {name: np.concatenate([plan.targets[name] for plan in plans]) for name in plans[0].targets}


def _divide(slots: range, parts: int) -> list[range]:
    return [slots[len(slots) * part // parts : len(slots) * (part + 1) // parts] for part in range(parts)]


def _partner_of(slot: int, batch_size: int) -> int:
    """Its neighbour in the shuffled batch, so that mixing makes a worker load at most two more samples."""
    return slot ^ 1 if slot ^ 1 < batch_size else max(0, slot - 1)


@lru_cache(maxsize=2)
def _shuffled(order: TrainingOrder, epoch: int) -> NDArray[np.int64]:
    # NumPy promises an unchanging stream for RandomState, and not for Generator.
    random = np.random.RandomState([order.seed, epoch])
    numbers = random.permutation(order.samples)
    if order.groups is not None:
        first = -epoch * order.samples % order.batch_size  # those before it finish the last epoch's batch
        whole = numbers[first : first + max(0, order.samples - first) // order.batch_size * order.batch_size]
        batches = whole[np.argsort(order.groups[whole], kind="stable")].reshape(-1, order.batch_size)
        whole[:] = random.permutation(batches).ravel()
    return numbers
