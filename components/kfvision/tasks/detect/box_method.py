"""What all detectors' methods share: the views of an image or its tiles, and how outputs become a prediction."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from random import Random

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.plan import Region, SamplePlan, View
from kfvision.data.prepared.samples import Sample
from kfvision.media.images import UnreadableImage
from kfvision.tasks.detect.boxes import corners_of, fitted, trained_objects
from kfvision.tasks.detect.keys import DetectRecipe
from kfvision.tasks.detect.tiles import MOST_TILES, Boxes, Tiling
from kfvision.tasks.protocol import Exportable, Method, Prediction

_SCALE_STEPS = 25  # 32 pixels each at a short side of 800
_SIDES_BEFORE_CROP, _CROP_SIDES = (400, 500, 600), (384, 600)

_TILES_AT_ONCE = 4
_MOST_BOXES = 12_000  # of all tiles: somewhat more than the objects that an image may have


class BoxMethod(Method):
    recipe: DetectRecipe
    reads_whole_batch = True

    def __init__(self, recipe: DetectRecipe, classes: Sequence[str]) -> None:
        super().__init__(recipe, classes)
        self._class_numbers = {name: number for number, name in enumerate(classes)}

    @abstractmethod
    def detector(self, model: nn.Module) -> nn.Module:
        """From uint8 images of one size to each query's class scores, and its corners as shares of the image."""

    def input_size(self, shape: tuple[float, float], short_side: float) -> tuple[int, int]:
        return fitted(shape, short_side, self.recipe.data.long_side)

    def best_answers(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From one image's scores by query and class: the best scores, with their queries and classes."""
        best, places = scores.flatten().topk(min(self.recipe.model.detections, scores.numel()))
        return best, places // scores.shape[1], places % scores.shape[1]

    def plan_training(self, sample: Sample, random: Random) -> SamplePlan:
        objects = trained_objects(sample.label)
        corners, within = corners_of(objects), Region(0, 0, *sample.size)
        if tiling := self.recipe.data.tiling:
            within = _in_stored_pixels(self._random_tile(tiling, sample, corners, random), sample)
        view = self._random_view(sample, within, random)
        boxes, is_in_view = _boxes_in_view(corners, sample, view)
        classes = np.array([self._class_numbers[one["label"]] for one in objects], np.int64)
        return SamplePlan((view,), {"boxes": boxes, "classes": classes[is_in_view]})

    def plan_inference(self, sample: Sample) -> SamplePlan:
        regions = self._regions(sample.source_size)
        size = self.input_size(regions[0][2:], self.recipe.data.size)
        return SamplePlan(tuple(View(_in_stored_pixels(region, sample), size) for region in regions), {})

    def predict(self, model: nn.Module, batch: Batch) -> list[Prediction]:
        """One image at a time: the padding of a batch would make each prediction depend on the others."""
        detector, tiling, predictions = self.detector(model), self.recipe.data.tiling, []
        views = batch.images.split([len(plan.views) for plan in batch.plans])
        for images, sample, plan in zip(views, batch.samples, batch.plans, strict=True):
            height, width = plan.views[0].size
            outputs = (
                one
                for some in images[:, :, :height, :width].split(_TILES_AT_ONCE)
                for one in zip(*detector(some), strict=True)
            )
            regions = self._regions(sample.source_size)
            found = [
                self._boxes(scores, shares, region) for (scores, shares), region in zip(outputs, regions, strict=True)
            ]
            corners, scores, classes = tiling.merge(found, sample.source_size) if tiling else found[0]
            boxes = list(zip(classes.tolist(), scores.tolist(), corners.round(2).tolist(), strict=True))
            predictions.append({"boxes": [self._named(*one) for one in (boxes[:_MOST_BOXES] if tiling else boxes)]})
        return predictions

    def for_export(self, model: nn.Module, source_size: tuple[int, int]) -> Exportable:
        data = self.recipe.data
        shape = data.tiling.tile_size(source_size) if data.tiling else source_size
        size = self.input_size(shape, data.size)
        steps = {"resize": list(size), "interpolation": data.interpolation, "category_ids": data.category_ids}
        tiles = {"tile": list(shape), "tile_overlap": data.tile_overlap} if data.tile else {}
        return Exportable(self.detector(model), (3, *size), ("scores", "boxes"), tiles | steps, may_differ=0.25)

    def _regions(self, source_size: tuple[int, int]) -> list[Region]:
        tiling = self.recipe.data.tiling
        if not tiling:
            return [Region(0, 0, *source_size)]
        if (count := tiling.count(source_size)) > MOST_TILES:
            raise UnreadableImage(f"it has {count:,} tiles, more than the limit of {MOST_TILES:,}; cut it into parts")
        return tiling.regions(source_size)

    def _boxes(self, scores: Tensor, shares: Tensor, region: Region) -> Boxes:
        best, queries, classes = self.best_answers(scores)
        top, left, height, width = region
        corners = shares[queries].cpu().double().numpy() * (width, height, width, height) + (left, top, left, top)
        return Boxes(corners, best.cpu().double().numpy(), classes.cpu().numpy())

    def _named(self, number: int, score: float, box: list[float]) -> Prediction:
        name, ids = self.classes[number], self.recipe.data.category_ids
        return {"label": name, "score": round(score, 7), "box": box} | (
            {"category_id": ids[name]} if name in ids else {}
        )

    def _random_tile(self, tiling: Tiling, sample: Sample, corners: NDArray[np.float64], random: Random) -> Region:
        """The sample's item, moved by up to half a tile, so that the cuts fall elsewhere in each epoch."""
        regions, (whole_height, whole_width) = tiling.regions(sample.source_size), sample.source_size
        if not self.recipe.data.train_on_empty:
            regions = [regions[at] for at in np.flatnonzero(tiling.centres_in_each(corners, sample.source_size))]
        top, left, height, width = regions[sample.item]
        top = min(max(0, top + random.randint(-height // 2, height // 2)), whole_height - height)
        left = min(max(0, left + random.randint(-width // 2, width // 2)), whole_width - width)
        return Region(top, left, height, width)

    def _random_view(self, sample: Sample, within: Region, random: Random) -> View:
        """The published recipe resizes, crops and resizes again. This takes the same crop, and resizes once."""
        augment, size = self.recipe.augment, within[2:]
        flip, crop = random.random() < 0.5 and augment.flip, within
        if random.random() < augment.crop:
            scale = random.choice(_SIDES_BEFORE_CROP) / min(size)
            wholes = [side * scale for side in size]
            shares = [random.uniform(_CROP_SIDES[0], min(_CROP_SIDES[1], whole)) / whole for whole in wholes]
            if augment.keep_aspect:
                shares = [math.sqrt(shares[0] * shares[1])] * 2
            height, width = (max(1, round(side * share)) for side, share in zip(size, shares, strict=True))
            top, left = random.randint(0, within.height - height), random.randint(0, within.width - width)
            crop = Region(within.top + top, within.left + left, height, width)
        least = math.ceil(augment.min_scale * _SCALE_STEPS - 1e-9)
        short_side = self.recipe.data.size * random.randint(least, _SCALE_STEPS) / _SCALE_STEPS
        # In the source's pixels, as in inference: the stored size has been rounded.
        (stored_height, stored_width), (source_height, source_width) = sample.size, sample.source_size
        shape = crop.height / stored_height * source_height, crop.width / stored_width * source_width
        return View(crop, self.input_size(shape, short_side), flip=flip)


def _in_stored_pixels(region: Region, sample: Sample) -> Region:
    down, across = (stored / source for stored, source in zip(sample.size, sample.source_size, strict=True))
    height, width = max(1, round(region.height * down)), max(1, round(region.width * across))
    top, left = round(region.top * down), round(region.left * across)
    return Region(min(top, sample.size[0] - height), min(left, sample.size[1] - width), height, width)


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
