"""Detection's `Method`: its model and views, and how a batch reaches the losses."""

import math
from collections.abc import Sequence
from dataclasses import fields
from itertools import compress
from random import Random

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.plan import Region, SamplePlan, View
from kfvision.data.prepared.samples import Sample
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
from kfvision.tasks.detect.task import Augment, DetectData, DetectRecipe, fitted
from kfvision.tasks.protocol import Exportable, Prediction

_SET_LOSSES = ("class", "l1", "giou")
_NOISY_TARGETS = ("noisy_classes", "noisy_boxes", "noisy_groups")

_SCALE_STEPS = 25  # 32 pixels each at a short side of 800
_SIDES_BEFORE_CROP, _CROP_SIDES = (400, 500, 600), (384, 600)


class DetectMethod(BackboneMethod):
    recipe: DetectRecipe
    strides = BACKBONE_STRIDES
    reads_whole_batch = True

    def __init__(self, recipe: DetectRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes)
        self._class_numbers = {name: number for number, name in enumerate(classes)}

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

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        view = _random_view(sample, self.recipe.data, self.recipe.augment, random)
        objects = [one for one in sample.label["objects"] if "crowd" not in one]
        boxes, is_in_view = _boxes_in_view(np.array([one["box"] for one in objects]), sample, view)
        classes = np.array([self._class_numbers[one["label"]] for one in objects], np.int64)
        return SamplePlan((view,), {"boxes": boxes, "classes": classes[is_in_view]})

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

    def plan_inference(self, sample: Sample) -> SamplePlan:
        size = fitted(sample.source_size, self.recipe.data.size, self.recipe.data.long_side)
        return SamplePlan((View(Region(0, 0, *sample.size), size),), {})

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

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        """One image at a time: the padding of a batch would make each prediction depend on the others."""
        predictions = []
        for image, sample, plan in zip(batch.images, batch.samples, batch.plans, strict=True):
            height, width = plan.views[0].size
            scores, corners = _Detector(model, self.normalised)(image[None, :, :height, :width])
            scores, places = scores.flatten().topk(min(self.recipe.model.detections, scores.numel()))
            pixels = corners[0, places // len(self.classes)].cpu().double() * torch.tensor(sample.source_size[::-1] * 2)
            found = zip(
                (places % len(self.classes)).tolist(), scores.tolist(), pixels.round(decimals=2).tolist(), strict=True
            )
            predictions.append({"boxes": [self._named(*one) for one in found]})
        return predictions

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        data = self.recipe.data
        size = fitted(source_size, data.size, data.long_side)
        steps = {"resize": list(size), "interpolation": data.interpolation, "category_ids": data.category_ids}
        return Exportable(_Detector(model, self.normalised), (3, *size), ("scores", "boxes"), steps, may_differ=0.25)

    def _named(self, number: int, score: float, box: list[float]) -> Prediction:
        name, ids = self.classes[number], self.recipe.data.category_ids
        return {"label": name, "score": round(score, 7), "box": box} | (
            {"category_id": ids[name]} if name in ids else {}
        )


def _padded(images: Tensor, sizes: Sequence[Size], canvas: Size) -> Tensor:
    """With zeros after the normalisation, where the loader's were before it."""
    images = pad(images, (0, canvas[1] - images.shape[3], 0, canvas[0] - images.shape[2]))
    for image, (height, width) in zip(images, sizes, strict=True):
        image[:, height:], image[:, :, width:] = 0, 0
    return images


class _Detector(nn.Module):
    """From images of one size to each query's class scores, and its corners as shares of the image."""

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


def _random_view(sample: Sample, data: DetectData, augment: Augment, random: Random) -> View:
    """The published recipe resizes, crops and resizes again. This takes the same crop, and resizes once."""
    flip, crop = random.random() < 0.5 and augment.flip, Region(0, 0, *sample.size)
    if random.random() < augment.crop:
        scale = random.choice(_SIDES_BEFORE_CROP) / min(sample.size)
        wholes = [side * scale for side in sample.size]
        shares = [random.uniform(_CROP_SIDES[0], min(_CROP_SIDES[1], whole)) / whole for whole in wholes]
        if augment.keep_aspect:
            shares = [math.sqrt(shares[0] * shares[1])] * 2
        height, width = (max(1, round(side * share)) for side, share in zip(sample.size, shares, strict=True))
        crop = Region(random.randint(0, crop.height - height), random.randint(0, crop.width - width), height, width)
    short_side = (
        data.size * random.randint(math.ceil(augment.min_scale * _SCALE_STEPS - 1e-9), _SCALE_STEPS) / _SCALE_STEPS
    )
    # In the source's pixels, as in inference: the stored size has been rounded.
    shape = crop.height / sample.size[0] * sample.source_size[0], crop.width / sample.size[1] * sample.source_size[1]
    return View(crop, fitted(shape, short_side, data.long_side), flip=flip)


def _boxes_in_view(
    corners: NDArray[np.float64], sample: Sample, view: View
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """From corners in the source's pixels to (cx, cy, w, h) as shares of the view; and which are still in it."""
    top, left, height, width = view.crop
    stored = corners.reshape(-1, 2, 2) * np.divide(sample.size, sample.source_size)[::-1]
    shares = ((stored - (left, top)) / (width, height)).clip(0, 1)
    centres, sides = shares.mean(1), shares[:, 1] - shares[:, 0]
    if view.flip:
        centres[:, 0] = 1 - centres[:, 0]
    is_in_view = (sides * view.size[::-1] > 0.01).all(1)
    return np.concatenate([centres, sides], 1)[is_in_view].astype(np.float32), is_in_view
