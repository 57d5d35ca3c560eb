"""What a predictor scores that never looks at a picture."""

import pyarrow as pa

from kfvision.datasets.manifest import Dataset
from kfvision.tasks.protocol import Task

_FITTED_SAMPLES = 5000


def baseline_scores(task: Task, dataset: Dataset) -> pa.Table | None:
    """None for a task that has no baseline.

    It is fitted to the test labels themselves. Fitted to train's, it would lose to a model that always gives test's
    commonest answer.
    """
    split = dataset.split("test")
    samples = [row.sample for row in split.rows(range(len(split)))]
    predict = task.baseline(samples[:_FITTED_SAMPLES])  # in the order of their hashes, so these are a random part
    if predict is None:
        return None
    rows = []
    for key, sample in zip(split.keys, samples, strict=True):
        prediction = predict(sample._replace(label=None, boxes=task.boxes_of(sample.label)))
        rows.append(task.score(prediction, sample.label) | {"key": key.tobytes()})
    return pa.Table.from_pylist(rows)
