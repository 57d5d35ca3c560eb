"""A worker's share of each training step, in as many pieces as are accumulated."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from kfvision.datasets.samples import Split
from kfvision.errors import InputError
from kfvision.loading.batch import Batch, Mix, to_device
from kfvision.loading.feed import Feed, Loaded
from kfvision.loading.mixing import MixPlan, mix_images, partner_of, plan_mix
from kfvision.loading.plan import FitToBatch, Planned, PlanSample, TrainingOrder, divide, plan_step
from kfvision.recipe.trainer_keys import MixSection


class StepInput(NamedTuple):
    pieces: list[Batch]
    row_numbers: list[int]


@dataclass(frozen=True)
class StepFeed:
    feed: Feed
    split: Split
    order: TrainingOrder
    slots: range
    pieces: int
    plan_sample: PlanSample
    mix: MixSection
    ahead: int
    fit: FitToBatch | None = None

    def inputs(self, steps: Iterable[int]) -> Generator[StepInput, None, None]:
        return self.feed.map_ahead(self._load_step, steps, self.ahead)

    def _load_step(self, step: int) -> StepInput:
        mix = plan_mix(self.mix, self.order.random(step, "mix"))
        planned = [] if mix else self._plan(step, self.slots)
        pieces = divide(range(len(self.slots)), self.pieces)
        loaded = [
            self._load_mixed(step, self.slots[piece.start : piece.stop], mix)
            if mix
            else self.feed.load(planned[piece.start : piece.stop])
            for piece in pieces
        ]
        return StepInput([batch for batch, _ in loaded], [number for _, numbers in loaded for number in numbers])

    def _plan(self, step: int, slots: range) -> list[Planned]:
        return plan_step(self.split, self.order, step, slots, self.plan_sample, self.fit)

    def _load_mixed(self, step: int, slots: range, mix: MixPlan) -> Loaded:
        partners = [partner_of(slot, self.order.batch_size) for slot in slots]
        needed = range(min(slots[0], *partners), max(slots[-1], *partners) + 1)
        planned = self._plan(step, needed)
        if len(view_counts := {len(plan.views) for _, plan in planned}) > 1:
            raise InputError("Samples with different numbers of views cannot be mixed. Set the mix alphas to 0.")
        images, views = self.feed.images(planned), view_counts.pop()
        places = [[slot - needed.start for slot in side] for side in (slots, partners)]
        numbers = [[place * views + view for place in side for view in range(views)] for side in places]
        own, theirs = (images[side] for side in to_device(torch.tensor(numbers), images.device))  # a list would wait
        mixed, own_share = mix_images(own, theirs, mix)
        batch, partner_batch = (self.feed.batch(mixed, [planned[place] for place in side]) for side in places)
        rows = [planned[place].row.number for place in places[0]]
        return Loaded(replace(batch, mix=Mix(partner_batch, own_share)), rows)
