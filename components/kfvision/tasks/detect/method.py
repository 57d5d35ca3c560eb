"""Detection's `Method` for Salience-DETR: its model, and how a batch reaches the losses."""

import math
from collections.abc import Sequence
from dataclasses import fields
from itertools import compress
from random import Random

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.plan import SamplePlan
from kfvision.models.backbone import freeze_batch_norms, freeze_stages
from kfvision.models.layers import Normalisation
from kfvision.models.salience_detr import (
    BACKBONE_STRIDES,
    Dimensions,
    NoisyQueries,
    Outputs,
    SalienceDetr,
    Size,
    canvas_for,
)
from kfvision.tasks.backbone_method import BackboneMethod
from kfvision.tasks.detect import losses
from kfvision.tasks.detect.box_method import BoxMethod
from kfvision.tasks.detect.keys import DetectRecipe

_SET_LOSSES = ("class", "l1", "giou")
_NOISY_TARGETS = ("noisy_classes", "noisy_boxes", "noisy_groups")


class DetectMethod(BoxMethod, BackboneMethod):
    recipe: DetectRecipe
    strides = BACKBONE_STRIDES

    def build_model(self) -> nn.Module:
        section, backbone = self.recipe.model, self.backbone()
        if section.pretrained and not section.backbone_bn:
            freeze_batch_norms(backbone)
        if section.pretrained:
            freeze_stages(backbone, section.frozen_stages)
        dimensions = Dimensions(**{field.name: getattr(section, field.name) for field in fields(Dimensions)})
        model = SalienceDetr(backbone, len(self.classes), dimensions)
        model.class_codes.requires_grad_(bool(self.recipe.loss.denoising))
        return model

    def fit_to_batch(self, plan: SamplePlan, whole: Sequence[SamplePlan], random: Random) -> SamplePlan:
        """Padding follows from the whole batch, and the noisy queries from a pool in it, so any workers agree."""
        sizes, boxes = [one.views[0].size for one in whole], plan.targets["boxes"]
        salience = losses.salience_targets(boxes, plan.views[0].size, canvas_for(sizes), self.recipe.data.size)
        pool_size = self.recipe.data.pool_size or len(whole)
        pools = np.arange(len(whole)) // pool_size
        own_pool = next(pool for pool, one in zip(pools, whole, strict=True) if one is plan)
        added = {"salience": salience, "whole_batch": np.array(sizes), "is_in_pool": pools == own_pool}
        if budget := self.recipe.loss.denoising:
            counts = [len(one.targets["boxes"]) for one in whole]
            layouts = [
                losses.noisy_layout(max(counts[at : at + pool_size]), budget) for at in range(0, len(whole), pool_size)
            ]
            layout, length, seed = layouts[own_pool], max(map(math.prod, layouts)), random.getrandbits(32)
            noisy = losses.noisy_queries(boxes, plan.targets["classes"], len(self.classes), layout, length, seed)
            added |= dict(zip(_NOISY_TARGETS, noisy, strict=True), noisy_layout=np.array(layout))
        return SamplePlan(plan.views, {**plan.targets, **{name: values[None] for name, values in added.items()}})

    def counts(self, batch: Batch) -> dict[str, float]:
        own = [plan.targets for plan in batch.plans]
        boxes = sum(len(one["boxes"]) for one in own)
        counts = dict.fromkeys(_SET_LOSSES, boxes)
        if self.recipe.loss.denoising:
            counts |= {f"denoising_{name}": boxes for name in _SET_LOSSES}
        return {**counts, "salience": sum(int(np.count_nonzero(one["salience"])) for one in own)}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        given, sizes = batch.targets, [plan.views[0].size for plan in batch.plans]
        whole = [(height, width) for height, width in batch.plans[0].targets["whole_batch"][0].tolist()]
        pools = [list(compress(whole, plan.targets["is_in_pool"][0])) for plan in batch.plans]
        noisy = NoisyQueries(*(given[name] for name in _NOISY_TARGETS)) if self.recipe.loss.denoising else None
        images = _padded(self.normalised(batch.images), sizes, canvas_for(whole))
        outputs: Outputs = model(images, sizes, whole, noisy, pools if self.recipe.data.pool_size else ())

        truth = losses.Truth(given["classes"], given["boxes"], [len(plan.targets["boxes"]) for plan in batch.plans])
        slots = noisy.classes.shape[1] if noisy else 0
        logits = torch.cat([outputs.logits[:, :, slots:], outputs.proposal_logits[None]])
        boxes = torch.cat([outputs.boxes[:, :, slots:], outputs.proposal_boxes[None]])
        sums = losses.set_losses(logits, boxes, truth, losses.hungarian_pairs(logits, boxes, truth))
        if noisy:
            layouts = [tuple(plan.targets["noisy_layout"][0].tolist()) for plan in batch.plans]
            denoising = losses.denoising_losses(outputs.logits, outputs.boxes, truth, layouts)
            sums |= {f"denoising_{name}": total for name, total in denoising.items()}
        return sums | {"salience": losses.salience_loss(outputs.salience, given["salience"])}

    def detector(self, model: nn.Module) -> nn.Module:
        return _Detector(model, self.normalised)


def _padded(images: Tensor, sizes: Sequence[Size], canvas: Size) -> Tensor:
    """With zeros after the normalisation, where the loader's were before it."""
    images = pad(images, (0, canvas[1] - images.shape[3], 0, canvas[0] - images.shape[2]))
    for image, (height, width) in zip(images, sizes, strict=True):
        image[:, height:], image[:, :, width:] = 0, 0
    return images


class _Detector(nn.Module):
    def __init__(self, model: nn.Module, normalised: Normalisation) -> None:
        super().__init__()
        self.model, self._normalised = model, normalised

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        height, width = images.shape[2:]
        canvas = canvas_for([(height, width)])
        outputs = self.model(
            pad(self._normalised(images), (0, canvas[1] - width, 0, canvas[0] - height)), [(height, width)]
        )
        return outputs.logits[-1].sigmoid(), losses.to_corners(outputs.boxes[-1]).clamp(0, 1)
