"""A worker's share of each training step, in as many pieces as are accumulated."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import torch

from kfvision.datasets.manifest import Sample, Split
from kfvision.errors import InputError
from kfvision.loading.batch import Batch, Mix, to_device
from kfvision.loading.feed import Feed, Loaded
from kfvision.loading.mixing import MixPlan, mix_images, partner_of, plan_mix
from kfvision.loading.plan import SamplePlan, TrainingOrder, divide, plan_step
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
    plan_sample: Callable[[Sample, Random], SamplePlan]
    mix: MixSection
    ahead: int

    def inputs(self, steps: Iterable[int]) -> Generator[StepInput, None, None]:
        return self.feed.map_ahead(self._load_step, steps, self.ahead)

    def _load_step(self, step: int) -> StepInput:
        mix = plan_mix(self.mix, self.order.random(step, "mix"))
        loaded = [
            self._load_mixed(step, slots, mix)
            if mix
            else self.feed.load(plan_step(self.split, self.order, step, slots, self.plan_sample))
            for slots in divide(self.slots, self.pieces)
        ]
        return StepInput([batch for batch, _ in loaded], [number for _, numbers in loaded for number in numbers])

    def _load_mixed(self, step: int, slots: range, mix: MixPlan) -> Loaded:
        partners = [partner_of(slot, self.order.batch_size) for slot in slots]
        needed = range(min(slots[0], *partners), max(slots[-1], *partners) + 1)
        planned = plan_step(self.split, self.order, step, needed, self.plan_sample)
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
