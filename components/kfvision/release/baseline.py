"""What a predictor scores that never looks at a picture."""

import pyarrow as pa

from kfvision.datasets.manifest import Dataset
from kfvision.tasks.protocol import Task

_FITTED_SAMPLES = 5000


def baseline_scores(task: Task, dataset: Dataset, fitted_on: str) -> pa.Table | None:
    """On test, when it is fitted to the labels of that split. None for a task that has no baseline."""
    known, split = dataset.splits(fitted_on, "test")
    some = known.rows(range(min(len(known), _FITTED_SAMPLES)))  # in the order of their hashes, so a random part
    predict = task.baseline([row.sample for row in some])
    if predict is None:
        return None
    rows = []
    for key, (_, sample, _) in zip(split.keys, split.rows(range(len(split))), strict=True):
        prediction = predict(sample._replace(label=None, boxes=task.boxes_of(sample.label)))
        rows.append(task.score(prediction, sample.label) | {"key": key.tobytes()})
    return pa.Table.from_pylist(rows)
