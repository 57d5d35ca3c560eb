"""Detection's recipe keys, and its `Task`: the half of it that needs no torch."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from kfvision.data.prepared.samples import Sample
from kfvision.data.source.files import Found, Label, Source
from kfvision.errors import InputError
from kfvision.recipe.schema import LossSection, ModelSection, Section, Share, Side, UnmixedRecipe, as_list
from kfvision.tasks.detect.original import SALIENCE_DETR
from kfvision.tasks.objects.average_precision import CONFIDENT, Detections, Rules, Truths, match
from kfvision.tasks.objects.formats import find_annotations
from kfvision.tasks.objects.task import LABEL_COLOUR, Canvas, ObjectData, ObjectTask, colour_of
from kfvision.tasks.protocol import Method, Prediction

_Fraction = Annotated[float, Field(gt=0, le=1)]

_RULES = Rules({"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}, 100)

_COMPARED = 10  # boxes, where two predictions must agree

_CELL = 8  # pixels of the input; each query starts from a cell of its own
_SPARE = 1.2  # for false guesses, and for tomorrow's images
_SIZE_STEP, _LARGEST_SIDE = 32, 8192

_MOST_CLASSES, _MOST_GUESSES = 100, 300
_MOST_COMPARED = 600  # boxes of a class, each with each

_ASPECT_EDGES = 2 ** (np.arange(-3, 4) / 3)


class DetectModel(ModelSection):
    name: str = Field(description="The backbone: a convolutional timm model.")
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = Field(
        2, description="Of a pretrained backbone, these first stages are not trained. The stem is one."
    )
    backbone_bn: bool = Field(False, description="Train the BatchNorms of a pretrained backbone too.")
    width: Annotated[int, Field(gt=0, multiple_of=32)] = Field(256, description="Of a token.")
    heads: PositiveInt = Field(8, description="Of each attention.")
    hidden: PositiveInt = Field(2048, description="The width of the feed-forward networks.")
    level_shares: tuple[_Fraction, _Fraction, _Fraction, _Fraction] = Field(
        (0.4, 0.8, 1, 1), description="The share of each level's tokens that is kept, from the finest."
    )
    layer_shares: Annotated[tuple[_Fraction, ...], BeforeValidator(as_list), Field(min_length=1)] = Field(
        (1, 0.8, 0.6, 0.6, 0.4, 0.2), description="One encoder layer for each: the share of the kept that it updates."
    )
    attending: PositiveInt = Field(300, description="The tokens in an encoder layer's self-attention.")
    fusion_blocks: NonNegativeInt = Field(3, description="The gated blocks in each fusion of two levels.")
    decoder_layers: PositiveInt = Field(6, description="Each refines the boxes.")
    queries: PositiveInt = Field(900, description="At least the objects in any image; fewer are refused.")
    spare_classes: NonNegativeInt = Field(
        0, description="Set by `import`: the original's rows without a class, which still help to rank the tokens."
    )
    detections: PositiveInt = Field(300, description="The boxes in a prediction. At least the objects in any image.")

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("model.heads must divide model.width. Change one")
        return self


class DetectData(ObjectData):
    size: Annotated[int, Field(ge=64, le=8192)] = Field(800, description="The short side of the model's input.")
    max_size: Side | None = Field(None, description="The most that its long side may be. Empty: 1333/800 of size.")
    stored_size: Side | None = Field(None, description="The short side in shards. Empty: 1.5 times size.")
    train_on_empty: bool = Field(True, description="Train on images without objects too.")
    group_by_aspect: bool = Field(
        True, description="Fill a batch with images of like shape, so that little is padding."
    )
    pool_size: PositiveInt | None = Field(
        None, description="Each run of so many images has its own numbers of tokens and noisy queries. Empty: a batch."
    )
    category_ids: dict[str, int] = Field({}, description="Set from the annotations: each class's id there.")

    @property
    def long_side(self) -> int:
        return self.max_size or round(self.size * 1333 / 800)


class Augment(Section):
    flip: bool = Field(True, description="Mirror half of the samples.")
    min_scale: _Fraction = Field(
        0.6, description="The short side is drawn from this share of data.size up to all of it."
    )
    crop: Share = Field(0.5, description="The share of the images that are cropped first.")
    keep_aspect: bool = Field(False, description="Crops have their image's shape, which saves padding.")


class DetectLoss(LossSection):
    denoising: NonNegativeInt = Field(
        100, description="About how many noisy copies of boxes, and as many false ones, an image gets."
    )


class DetectRecipe(UnmixedRecipe):
    model: DetectModel
    data: DetectData = DetectData()
    loss: DetectLoss = DetectLoss()
    augment: Augment = Augment()


class Detect(ObjectTask):
    recipe: DetectRecipe
    recipe_type = DetectRecipe
    original = SALIENCE_DETR
    metric_names = (
        *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
        *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
    )
    rules = _RULES
    recall_names = tuple((f"ar{most}", most, slice(None)) for most in (1, 10, 100))
    nominal_classes = 91  # COCO's ids, with their gaps
    not_deterministic_on_cuda = "the backward pass of grid_sample"

    def loss_names(self) -> Sequence[str]:
        kinds = ("", "denoising_") if self.recipe.loss.denoising else ("",)
        return (*(kind + name for kind in kinds for name in ("class", "l1", "giou")), "salience")

    def score(self, prediction: Prediction, label: Label) -> dict[str, Any]:
        found, objects = prediction["boxes"], label["objects"]
        boxes, true_boxes, is_crowd = _corners(found), _corners(objects), ["crowd" in one for one in objects]
        areas = np.array([one.get("area", own) for one, own in zip(objects, _areas(true_boxes), strict=True)], float)
        detections = Detections(
            [one["label"] for one in found], np.array([one["score"] for one in found], float), _areas(boxes)
        )
        is_ignored = ["crowd" in one or "difficult" in one for one in objects]
        truths = Truths([one["label"] for one in objects], areas, is_crowd, is_ignored)
        return match(detections, truths, lambda chosen: _overlaps(boxes[chosen], true_boxes, is_crowd), _RULES)

    def agree(self, ours: Prediction, theirs: Prediction) -> bool:
        """Rounding can reorder the queries, so most of the best boxes must only be found again."""
        best, others = ours["boxes"][:_COMPARED], theirs["boxes"]
        is_near = _overlaps(_corners(best), _corners(others), [False] * len(others)) > 0.9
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

    def find_files(self, source: Source) -> Found:
        found = find_annotations(source, wants_joints=False, missing_labels=self.recipe.data.missing_labels)
        found.defined = {"category_ids": found.used_category_ids()}
        return found

    def classes_in(self, label: Label) -> Sequence[str]:
        return [one["label"] for one in label["objects"] if "crowd" not in one]

    def check_samples(self, samples: Iterable[tuple[str, Sample]]) -> None:
        """Refuses an image with more objects than the model can give. One message names every key that is too low."""
        model, data = self.recipe.model, self.recipe.data
        images = (
            _Image(sum("crowd" not in one for one in sample.label["objects"]), sample.source_size, path)
            for path, sample in samples
        )
        limits = {"model.queries": model.queries, "model.detections": model.detections}
        unfit = [image for image in images if image.objects > min(limits.values()) or not image.fits(data)]
        if not unfit:
            return
        fullest = max(unfit)
        enough = 10 * math.ceil(_SPARE * fullest.objects / 10)
        settings = {key: enough for key, limit in limits.items() if limit < fullest.objects}
        settings |= _larger_input(data, [image for image in unfit if not image.fits(data)])
        others = f" ({len(unfit):,} images have too many)" if len(unfit) > 1 else ""
        raise InputError(
            f"{fullest.path} has {fullest.objects:,} objects, more than this model can find in it{others}. "
            f"Set {' '.join(f'-o {key}={value}' for key, value in settings.items())}, or cut the images into tiles."
        )

    def stored_short_side(self) -> int:
        return self.recipe.data.stored_size or self.recipe.data.size * 3 // 2

    def count_items(self, labels: Iterable[Label]) -> Sequence[int] | None:
        return None if self.recipe.data.train_on_empty else [int(bool(self.classes_in(label))) for label in labels]

    def batch_groups(self, source_sizes: Callable[[], NDArray[Any]]) -> NDArray[np.int64] | None:
        if not self.recipe.data.group_by_aspect:
            return None
        heights, widths = source_sizes().T
        return np.asarray(np.searchsorted(_ASPECT_EDGES, widths / heights, "right"))

    def baseline(self, training: Sequence[Sample]) -> Callable[[Sample], Prediction]:
        """Boxes where each common class usually is."""
        by_class = defaultdict(list)
        for sample in training:
            height, width = sample.source_size
            for one in sample.label["objects"]:
                if "crowd" not in one:
                    left, top, right, bottom = one["box"]
                    by_class[one["label"]].append((left / width, top / height, right / width, bottom / height))
        commonest = sorted(by_class, key=lambda name: (-len(by_class[name]), name))[:_MOST_CLASSES]
        guesses = [
            (min(1.0, share * len(by_class[name]) / len(training)), name, box)
            for name in commonest
            for share, box in _clusters(np.array(by_class[name]))
        ]
        best = sorted(guesses, key=lambda guess: -guess[0])[:_MOST_GUESSES]

        def predict(sample: Sample) -> Prediction:
            sides = sample.source_size[::-1] * 2
            return {
                "boxes": [{"label": name, "score": score, "box": (box * sides).tolist()} for score, name, box in best]
            }

        return predict

    def describe(self, prediction: Prediction) -> str:
        counts = Counter(one["label"] for one in prediction["boxes"] if one["score"] >= CONFIDENT)
        return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"

    def draw(self, image: Image, prediction: Prediction, label: Label) -> None:
        canvas = Canvas(image)
        if label:
            for one in label["objects"]:
                canvas.box(one["box"], LABEL_COLOUR)
        for one in reversed(prediction["boxes"]):
            if one["score"] >= CONFIDENT:
                canvas.box(one["box"], colour_of(one["label"]), f"{one['label']} {one['score']:.2f}")

    def method(self, classes: Sequence[str]) -> Method:
        from kfvision.tasks.detect.method import DetectMethod

        return DetectMethod(self.recipe, classes)


def fitted(size: tuple[float, float], short_side: float, long_side: float) -> tuple[int, int]:
    """The largest size of this shape that is within both sides."""
    scale = min(short_side / min(size), long_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _corners(boxes: Sequence[dict[str, Any]]) -> NDArray[np.float64]:
    return np.array([one["box"] for one in boxes], float).reshape(-1, 4)


def _areas(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    return (corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1])


def _overlaps(boxes: NDArray[np.float64], truths: NDArray[np.float64], is_crowd: Sequence[bool]) -> NDArray[np.float64]:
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


class _Image(NamedTuple):
    objects: int
    source_size: tuple[int, int]
    path: str

    def fits(self, data: DetectData) -> bool:
        height, width = fitted(self.source_size, data.size, data.long_side)
        return self.objects <= math.ceil(height / _CELL) * math.ceil(width / _CELL)


def _larger_input(data: DetectData, images: list[_Image]) -> dict[str, int]:
    """The least size with a cell for each object."""
    if not images:
        return {}
    for size in range(data.size + _SIZE_STEP, _LARGEST_SIDE + 1, _SIZE_STEP):
        sides = {"size": size}
        if data.max_size:
            sides["max_size"] = min(_LARGEST_SIDE, data.max_size * size // data.size)
        larger = data.model_copy(update=sides)
        images = [image for image in images if not image.fits(larger)]
        if not images:
            return {f"data.{key}": side for key, side in sides.items()}
    raise InputError(
        f"{images[0].path} has {images[0].objects:,} objects, more than a model can find in so thin an image. "
        "Cut it into tiles."
    )


def _clusters(boxes: NDArray[np.float64]) -> Iterator[tuple[float, NDArray[np.float64]]]:
    """The share of the boxes in each cluster and its median box, from the largest cluster."""
    boxes = np.random.default_rng(0).permutation(boxes)[:_MOST_COMPARED]
    is_near = _overlaps(boxes, boxes, [False] * len(boxes)) >= 0.5
    is_left, neighbours = np.ones(len(boxes), bool), is_near.sum(1)
    while neighbours.any():
        members = is_near[neighbours.argmax()] & is_left
        yield float(members.mean()), np.median(boxes[members], 0)
        is_left &= ~members
        neighbours -= is_near[:, members].sum(1)
