"""The test samples that scored worst, as the task draws them."""

import base64
import heapq
import io
import json
from typing import NamedTuple

import pyarrow as pa

from kfvision.data.prepared.manifest import Dataset
from kfvision.tasks.protocol import Task

_PICTURES = 12
_SIDE = 512


class Picture(NamedTuple):
    path: str
    classes: str
    caption: str
    jpeg_base64: str


def worst_samples(task: Task, scores: pa.Table, dataset: Dataset) -> list[Picture]:
    """The least merit first. A faultless one is not shown."""
    merits = ((merit, row) for row, merit in enumerate(task.merits(scores)))
    rows = [row for merit, row in heapq.nsmallest(_PICTURES, merits) if merit != 1]
    worst = scores.select(["key", "path", "prediction"]).take(pa.array(rows, pa.int64())).to_pylist()
    originals = {original.key: original for original in dataset.test_originals({row["key"] for row in worst})}
    pictures = []
    for row in worst:
        original, prediction, file = originals[row["key"]], json.loads(row["prediction"]), io.BytesIO()
        image = task.picture(original.content, prediction, original.label)
        image.thumbnail((_SIDE, _SIDE))
        image.save(file, "JPEG", quality=85)
        classes = ", ".join(sorted(set(task.classes_in(original.label))))
        pictures.append(
            Picture(row["path"], classes, task.describe(prediction), base64.b64encode(file.getvalue()).decode())
        )
    return pictures
