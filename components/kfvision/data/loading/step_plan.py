"""A worker's share of each training step, in as many pieces as are accumulated."""

import math
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from kfvision.data.loading.plan import (
    FitToBatch,
    Mixing,
    MixPlan,
    Piece,
    Planned,
    PlanSample,
    TrainingOrder,
    divide,
    plan_step,
)
from kfvision.data.prepared.samples import Split
from kfvision.errors import InputError
from kfvision.recipe.schema import MixSection

# MERGED: Mixup and CutMix. A slot's partner is its neighbour in the shuffled batch, so a worker loads at most two
# more.


def plan_mix(section: MixSection, random: Random) -> MixPlan | None:
    """One draw for a whole step."""
    if not (section.mixup_alpha or section.cutmix_alpha) or random.random() >= section.probability:
        return None
    cuts = bool(section.cutmix_alpha) and (not section.mixup_alpha or random.random() < 0.5)
    alpha = section.cutmix_alpha if cuts else section.mixup_alpha
    return MixPlan(random.betavariate(alpha, alpha), (random.random(), random.random()) if cuts else None)


def partner_of(slot: int, batch_size: int) -> int:
    return slot ^ 1 if slot ^ 1 < batch_size else max(0, slot - 1)


def mix_images(own: Tensor, partners: Tensor, plan: MixPlan) -> tuple[Tensor, float]:
    """uint8 in and out, with the share that is really left of `own`: a box may reach over the edge."""
    if plan.box_centre is None:
        return torch.lerp(partners.float(), own.float(), plan.own_share).round_().to(torch.uint8), plan.own_share
    half = math.sqrt(1 - plan.own_share) / 2
    rows, columns = (
        slice(round(max(0, centre - half) * side), round(min(1, centre + half) * side))
        for centre, side in zip(plan.box_centre, own.shape[2:], strict=True)
    )
    mixed, box = own.clone(), partners[..., rows, columns]
    mixed[..., rows, columns] = box
    return mixed, 1 - box.numel() / own.numel()


# MERGED: (the main part)


@dataclass(frozen=True)
class StepPlan:
    split: Split
    order: TrainingOrder
    slots: range
    pieces: int
    plan_sample: PlanSample
    mix: MixSection
    fit: FitToBatch | None = None

    def __call__(self, step: int) -> list[Piece]:
        if mix := plan_mix(self.mix, self.order.random(step, "mix")):
            return [self._mixed(step, slots, mix) for slots in divide(self.slots, self.pieces)]
        planned = self._plan(step, self.slots)
        return [Piece(planned[one.start : one.stop]) for one in divide(range(len(planned)), self.pieces)]

    def _plan(self, step: int, slots: range) -> list[Planned]:
        return plan_step(self.split, self.order, step, slots, self.plan_sample, self.fit)

    def _mixed(self, step: int, slots: range, mix: MixPlan) -> Piece:
        partners = [partner_of(slot, self.order.batch_size) for slot in slots]
        needed = range(min(slots[0], *partners), max(slots[-1], *partners) + 1)
        planned = self._plan(step, needed)
        if len(view_counts := {len(plan.views) for _, plan in planned}) > 1:
            raise InputError("Samples with different numbers of views cannot be mixed. Set the mix alphas to 0.")
        places = [[slot - needed.start for slot in side] for side in (slots, partners)]
        return Piece(planned, Mixing(mix, places, view_counts.pop()))
