"""Reviews boxes: missing, misnamed and spurious ones.

The detector may have learnt these very labels, so it only says where to look. Its classes and scores are not evidence.
"""

from collections.abc import Sequence

import numpy as np
from PIL.Image import Image, fromarray

from kfvision.data.source.files import Label
from kfvision.media.images import read_image
from kfvision.models.hub_checkpoint import is_hub_detector
from kfvision.tasks.classify.reviewer import ImageReviewer, observing_recipe
from kfvision.tasks.classify.task import Classify
from kfvision.tasks.detect.boxes import corners_of, overlaps, trained_objects
from kfvision.tasks.objects.task import LABEL_COLOUR, Canvas
from kfvision.tasks.protocol import Prediction, Task
from kfvision.tasks.reviewer import NOTHING, Item, Suspect

_CROP_SIDE = 64
_FOR_WHOLE_DETECTORS = "resnet18.a1_in1k"  # their own backbones cannot be had alone
_LEAST_CANDIDATES = 8  # of an image; one with many boxes gets half as many again
_SAME_OBJECT = 0.4  # IoU
_MUCH_SHARED = 0.25  # of the smaller of two boxes
_LEAST_SIDE = 2  # pixels
_SHOWN_BOXES, _LEAST_SHOWN = 6, 640  # a picture is so many times its box, and at least so many pixels
_DOUBT_COLOUR = (255, 214, 0)


class BoxReviewer(ImageReviewer):
    has_boxes = True
    head_penalty = 2  # whether a place gets a box is decided less evenly than an image's class

    @property
    def pretrained(self) -> bool | str:
        return is_hub_detector(self.task.recipe.model.name) or super().pretrained

    def observer(self, pretrained: bool | str) -> Task:
        """The detector's backbone, as a classifier of crops."""
        name = self.task.recipe.model.name
        model = {"name": _FOR_WHOLE_DETECTORS if is_hub_detector(name) else name, "pretrained": pretrained}
        return Classify(observing_recipe(model, _CROP_SIDE))

    def items(self, label: Label, prediction: Prediction | None) -> Sequence[Item]:
        """The label's boxes, and the detector's best guesses at other places, where the label says nothing is."""
        assert prediction
        objects = trained_objects(label)
        items, boxes = [Item([one["label"]], tuple(one["box"])) for one in objects], corners_of(objects)
        guesses = corners_of(sorted(prediction["boxes"], key=lambda one: -one["score"]))
        is_crowd = ["crowd" in one for one in label["objects"]]
        is_free = (overlaps(guesses, corners_of(label["objects"]), is_crowd) < _SAME_OBJECT).all(1)
        guesses = guesses[is_free & (guesses[:, 2:] - guesses[:, :2] >= _LEAST_SIDE).all(1)]
        for _ in range(max(_LEAST_CANDIDATES, len(items) // 2)):
            if len(guesses):
                shares = np.maximum(overlaps(guesses[:1], boxes, True)[0], overlaps(boxes, guesses[:1], True)[:, 0])
                overlapped = sorted({objects[at]["label"] for at in np.flatnonzero(shares > _MUCH_SHARED)})
                items.append(Item([NOTHING], tuple(guesses[0].tolist()), overlapped))
                guesses = guesses[overlaps(guesses, guesses[:1])[:, 0] < _SAME_OBJECT]
        return items

    def odds_of(self, item: Item, suggested: Sequence[str]) -> float:
        if suggested[0] in item.overlapped:  # most likely it shows that box's object
            return 0.05
        # Every object that was overlooked is an example of nothing, so to look like those proves little.
        return 0.2 if suggested[0] == NOTHING else 1

    def suspect(self, item: Item, suggested: Sequence[str]) -> Suspect:
        label, other = item.classes[0] or None, suggested[0] or None
        kind = "missing" if not label else "misnamed" if other else "spurious"
        return {"label": label, "suggested": other, "kind": kind, "box": list(item.box or ())}

    def describe(self, suspect: Suspect) -> str:
        if suspect["kind"] == "missing":
            return f"no box, looks like {suspect['suggested']}"
        return f"labelled {suspect['label']}, looks like {suspect['suggested'] or 'no object'}"

    def picture(self, content: bytes, label: Label, suspect: Suspect) -> Image:
        """Of a large image, only the surroundings of the box, which would else be too small to see."""
        image, box = fromarray(read_image(content)), np.reshape(suspect["box"], (2, 2))
        size = np.minimum(image.size, max(_LEAST_SHOWN, _SHOWN_BOXES * np.ptp(box, axis=0).max())).round()
        start = (box.mean(0) - size / 2).clip(0, image.size - size).round()
        image, shift = image.crop((*start.tolist(), *(start + size).tolist())), np.tile(start, 2)
        canvas, doubted = Canvas(image), (box.ravel() - shift).tolist()
        for corners in corners_of(label["objects"]) - shift:
            canvas.box(corners.tolist(), LABEL_COLOUR)
        canvas.box(doubted, _DOUBT_COLOUR)
        canvas.name_above(doubted, f"{suspect['kind']}?")
        return image
