"""Boxes for a model that takes them: from a file, a request or a detector."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kfvision.data.prepared.samples import Box
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.media.images import UnreadableImage
from kfvision.storage import open_file
from kfvision.system.text import decode

FindBoxes = Callable[[str, bytes | UnreadableImage], Sequence[Box]]  # from a file's path and content

MOST_BOXES = 1000
_LEAST_SCORE = 0.1  # below it, a detector's 300 guesses would cost much and add nothing
_FORM = 'Write each as [x1, y1, x2, y2], or as {"box": [x1, y1, x2, y2], "score": 0.9}.'


def checked_boxes(values: Any, where: str) -> list[Box]:
    if not isinstance(values, list) or len(values) > MOST_BOXES:
        raise InputError(f"{where}: the boxes must be a list of at most {MOST_BOXES:,}. {_FORM}")
    boxes = [value if isinstance(value, dict) else {"box": value} for value in values]
    for box in boxes:
        corners = box.get("box")
        numbers = [*corners, box.get("score", 1)] if isinstance(corners, list) else []
        is_whole = len(numbers) == 5 and all(type(one) in (int, float) and abs(one) < 1e9 for one in numbers)
        if not is_whole or numbers[2] < numbers[0] or numbers[3] < numbers[1]:
            raise InputError(f"{where}: {json.dumps(corners)[:80]} is not a box. {_FORM}")
    if boxes and all(0 < max(box["box"]) <= 1 for box in boxes):
        raise InputError(f"{where}: every box lies between 0 and 1. Give them in pixels.")
    return boxes


def from_file(uri: str, classes: Sequence[str]) -> FindBoxes:
    """What `predict --json` wrote for a detector, COCO's list of results, or an object from file names to boxes."""
    store, key = open_file(uri)
    if not store.exists(key):
        raise InputError(f"--boxes {uri} does not exist. Give a JSON file.")
    try:
        listed = json.loads(decode(store.read(key), uri))
        if is_coco := isinstance(listed, list):
            listed = _persons_by_file(listed)
        elif "predictions" in listed:
            if offered := sorted({box["label"] for one in listed["predictions"] for box in one["boxes"]}):
                _shared_classes(offered, classes)  # raises if there are none
            listed = {one["path"]: _likely(one["boxes"], classes) for one in listed["predictions"]}
        by_path = {path.replace("\\", "/"): checked_boxes(boxes, f"{uri}, {path}") for path, boxes in listed.items()}
    except json.JSONDecodeError as error:
        raise InputError(f"--boxes {uri} is not JSON: {error}. Correct it.") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise InputError(
            f'--boxes {uri} is neither a detector\'s `predict --json`, nor JSON like {{"a.jpg": [[x1, y1, x2, y2]]}}.'
        ) from None
    by_name = defaultdict(list)
    for path in by_path:
        by_name[posixpath.basename(path)].append(path)

    def find(path: str, _: object) -> Sequence[Box]:
        if is_coco and (number := re.search(r"(?<!\d)\d{12}(?=\.\w+$)", path)):
            return by_path.get(number[0], [])
        named = [path] if path in by_path else by_name[posixpath.basename(path)]
        fitting = [one for one in named if f"/{one}".endswith(f"/{path}") or f"/{path}".endswith(f"/{one}")]
        if not fitting and len(named) == 1 and named[0].startswith("/") and not Path(named[0]).exists():
            fitting = named  # its folder has moved
        if len(fitting) != 1:
            raise InputError(f"{uri} has {len(fitting) or 'no'} entries for {path}. Give it one, with [] for no box.")
        return by_path[fitting[0]]

    return find


def _persons_by_file(results: list[Any]) -> dict[str, list[Box]]:
    """COCO names a file by its id, in twelve digits."""
    by_file = defaultdict(list)
    for one in (one for one in results if one["category_id"] == 1):
        x, y, width, height = one["bbox"]
        by_file[f"{one['image_id']:012d}"].append({"box": [x, y, x + width, y + height], "score": one["score"]})
    return by_file


def from_detector(detector: Bundle, classes: Sequence[str]) -> FindBoxes:
    from kfvision.inference.predictor import Predictor

    wanted = _shared_classes(detector.classes, classes)
    predictor = Predictor(detector)

    def find(_: str, content: bytes | UnreadableImage) -> Sequence[Box]:
        (found,) = predictor.predict([content])
        if isinstance(found, UnreadableImage):
            return []
        if "boxes" not in found:
            raise InputError(
                f"--detector is a model for '{detector.task.recipe.task}', which gives no boxes. Give one for 'detect'."
            )
        return _likely(found["boxes"], wanted)

    return find


def _shared_classes(offered: Sequence[str], wanted: Sequence[str]) -> Sequence[str]:
    if shared := [name for name in offered if name.casefold() in map(str.casefold, wanted)]:
        return shared
    raise InputError(
        f"The detector finds {', '.join(offered[:5])}, and the model needs boxes of {', '.join(wanted[:5])}. "
        "Give a detector that has such a class."
    )


def _likely(boxes: Sequence[Box], classes: Sequence[str]) -> list[Box]:
    names = set(map(str.casefold, classes))
    return [box for box in boxes if box["label"].casefold() in names and box["score"] >= _LEAST_SCORE]
