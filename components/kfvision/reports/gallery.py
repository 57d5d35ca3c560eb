"""The test samples that scored worst, as the task draws them."""

import base64
import heapq
import io
import json
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError, printable
from kfvision.storage import open_file, open_store
from kfvision.tasks.protocol import Prediction, Task

# MERGED: Files with their predictions drawn, for `predict --draw`.


class Drawings:
    def __init__(self, folder: str, paths: Sequence[str]) -> None:
        self._store = open_store(folder)
        if self._store.parent().exists(self._store.name):
            raise InputError(f"--draw {folder} is a file. Name a folder.")
        # The suffix keeps a drawing from replacing a photo, and a number parts files of one name.
        self._keys: dict[str, str] = {}
        taken: dict[str, int] = {}
        for path in dict.fromkeys(paths):
            stem = posixpath.splitext(open_file(path)[1])[0]
            count = taken[stem.casefold()] = taken.get(stem.casefold(), 0) + 1
            self._keys[path] = f"{stem}.drawn{count if count > 1 else ''}.jpg"

    def write(self, path: str, content: bytes, task: Task, prediction: Prediction) -> str:
        task.picture(content, prediction, None).save(file := io.BytesIO(), "JPEG", quality=90)
        self._store.write(self._keys[path], file.getvalue())
        return printable(self._store.uri_of(self._keys[path]))


# MERGED: (the main part)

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
