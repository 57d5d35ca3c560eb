"""The boxes in which a keypoints model looks for joints: from labels, a request, a file or a detector."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kfvision.data.source.files import Label
from kfvision.errors import InputError
from kfvision.storage import open_file
from kfvision.system.text import decode
from kfvision.tasks.keypoints.skeleton import posed
from kfvision.tasks.protocol import ExtraInput, Prediction

Box = dict[str, Any]  # `box` as x1, y1, x2, y2 in the source's pixels, and perhaps a `label` and a `score`

_MOST_BOXES = 1000
_LEAST_SCORE = 0.1  # below it, a detector's 300 guesses would cost much and add nothing
_FORM = 'Write each as [x1, y1, x2, y2], or as {"box": [x1, y1, x2, y2], "score": 0.9}.'


class Boxes(ExtraInput):
    name = "boxes"
    is_optional = True

    def from_label(self, label: Label) -> list[Box]:
        return [{"label": one["label"], "box": one["box"]} for one in posed(label)]

    def from_json(self, value: Any, where: str) -> list[Box]:
        if not isinstance(value, list) or len(value) > _MOST_BOXES:
            raise InputError(f"{where}: the boxes must be a list of at most {_MOST_BOXES:,}. {_FORM}")
        boxes = [one if isinstance(one, dict) else {"box": one} for one in value]
        for box in boxes:
            corners = box.get("box")
            numbers = [*corners, box.get("score", 1)] if isinstance(corners, list) else []
            is_whole = len(numbers) == 5 and all(type(one) in (int, float) and abs(one) < 1e9 for one in numbers)
            if not is_whole or numbers[2] < numbers[0] or numbers[3] < numbers[1]:
                raise InputError(f"{where}: {json.dumps(corners)[:80]} is not a box. {_FORM}")
        if boxes and all(0 < max(box["box"]) <= 1 for box in boxes):
            raise InputError(f"{where}: every box lies between 0 and 1. Give them in pixels.")
        return boxes

    def from_file(self, uri: str, classes: Sequence[str]) -> Callable[[str], list[Box]]:
        """What `predict --json` wrote for a detector, COCO's list of results, or an object from file names to boxes."""
        store, key = open_file(uri)
        if not store.exists(key):
            raise InputError(f"--boxes {uri} does not exist. Give a JSON file.")
        try:
            content = json.loads(decode(store.read(key), uri))
            by_path = {
                path.replace("\\", "/"): self.from_json(boxes, f"{uri}, {path}")
                for path, boxes in _boxes_by_file(content, classes).items()
            }
        except json.JSONDecodeError as error:
            raise InputError(f"--boxes {uri} is not JSON: {error}. Correct it.") from None
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            example = '{"a.jpg": [[x1, y1, x2, y2]]}'
            raise InputError(
                f"--boxes {uri} is neither a detector's `predict --json`, nor JSON like {example}."
            ) from None
        return _BoxFile(uri, by_path, is_coco=isinstance(content, list)).find

    def from_detector(
        self, detector_task: str, detector_classes: Sequence[str], classes: Sequence[str]
    ) -> Callable[[Prediction], list[Box]]:
        wanted = _shared_classes(detector_classes, classes)

        def boxes_in(prediction: Prediction) -> list[Box]:
            if "boxes" not in prediction:
                raise InputError(
                    f"--detector is a model for '{detector_task}', which gives no boxes. Give one for 'detect'."
                )
            return _likely(prediction["boxes"], wanted)

        return boxes_in

    def count_views(self, value: list[Box]) -> int:
        return len(value)


class _BoxFile:
    """It may name an image by a longer or a shorter path than the one that the image is given by."""

    def __init__(self, uri: str, by_path: dict[str, list[Box]], is_coco: bool) -> None:
        self._uri, self._by_path, self._is_coco = uri, by_path, is_coco
        self._paths_by_name = defaultdict(list)
        for path in by_path:
            self._paths_by_name[posixpath.basename(path)].append(path)

    def find(self, path: str) -> list[Box]:
        coco_id = re.search(r"(?<!\d)\d{12}(?=\.\w+$)", path)
        if self._is_coco and coco_id:
            return self._by_path.get(coco_id[0], [])
        named = [path] if path in self._by_path else self._paths_by_name[posixpath.basename(path)]
        fitting = [one for one in named if f"/{one}".endswith(f"/{path}") or f"/{path}".endswith(f"/{one}")]
        if not fitting and len(named) == 1 and named[0].startswith("/") and not Path(named[0]).exists():
            fitting = named  # its folder has moved
        if len(fitting) != 1:
            raise InputError(
                f"{self._uri} has {len(fitting) or 'no'} entries for {path}. Give it one, with [] for no box."
            )
        return self._by_path[fitting[0]]


def _boxes_by_file(content: Any, classes: Sequence[str]) -> Any:
    if isinstance(content, list):
        return _coco_persons(content)
    if "predictions" not in content:
        return content
    offered = sorted({box["label"] for one in content["predictions"] for box in one["boxes"]})
    wanted = _shared_classes(offered, classes) if offered else ()
    return {one["path"]: _likely(one["boxes"], wanted) for one in content["predictions"]}


def _coco_persons(results: list[Any]) -> dict[str, list[Box]]:
    """COCO names a file by its id, in twelve digits."""
    by_file = defaultdict(list)
    for one in results:
        if one["category_id"] == 1:
            x, y, width, height = one["bbox"]
            by_file[f"{one['image_id']:012d}"].append({"box": [x, y, x + width, y + height], "score": one["score"]})
    return by_file


def _shared_classes(offered: Sequence[str], wanted: Sequence[str]) -> Sequence[str]:
    shared = [name for name in offered if name.casefold() in map(str.casefold, wanted)]
    if not shared:
        raise InputError(
            f"The detector finds {', '.join(offered[:5])}, and the model needs boxes of {', '.join(wanted[:5])}. "
            "Give a detector that has such a class."
        )
    return shared


def _likely(boxes: Sequence[Box], classes: Sequence[str]) -> list[Box]:
    names = set(map(str.casefold, classes))
    return [box for box in boxes if box["label"].casefold() in names and box["score"] >= _LEAST_SCORE]
