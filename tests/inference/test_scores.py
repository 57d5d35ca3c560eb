import json

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import precision_recall_fscore_support, top_k_accuracy_score

from helpers import tiny_task
from kfvision.reports.page import worst_samples


def test_metrics_equal_scikit_learns():
    task, random = tiny_task(), np.random.RandomState(0)
    labels, logits = random.randint(9, size=300), random.randn(300, 9)
    logits[:, 8] -= 100  # a class that is never predicted
    rankings = [[{"label": str(number), "score": 0.0} for number in np.argsort(-row)[:5]] for row in logits]
    rows = [task.score({**top[0], "top5": top}, str(label)) for top, label in zip(rankings, labels, strict=True)]
    scores = pa.Table.from_pylist(rows)
    _, macro_recall, macro_f1, _ = precision_recall_fscore_support(
        labels, logits.argmax(1), average="macro", zero_division=0
    )
    tops = {f"top{k}": top_k_accuracy_score(labels, logits, k=k) for k in (1, 5)}
    assert task.metrics(scores) == pytest.approx(tops | {"macro_recall": macro_recall, "macro_f1": macro_f1})
    weights = random.poisson(0.05, (5, 300)).astype(np.uint8)  # so few that some classes are absent
    for metric in ("macro_recall", "macro_f1"):
        repeated = [task.metrics(scores.take(np.arange(300).repeat(counts)))[metric] for counts in weights]
        assert task.resampled(scores, weights, metric) == pytest.approx(repeated)
    expected = precision_recall_fscore_support(labels, logits.argmax(1), zero_division=0)
    for name, column in zip(("precision", "recall", "f1", "samples"), expected, strict=True):
        assert [figures[name] for figures in task.class_metrics(scores).values()] == pytest.approx(column)


def test_the_gallery_leads_with_the_most_confident_mistake_and_shows_no_hit(new_dataset):
    task, dataset = tiny_task(), new_dataset()
    right, unsure, sure = dataset.first_test_originals(3)
    rows = []
    for original, label, score in ((right, right.label, 0.4), (unsure, "other", 0.5), (sure, "other", 0.9)):
        prediction = {"label": label, "score": score, "top5": []}
        ours = {"key": original.key, "path": original.path, "prediction": json.dumps(prediction)}
        rows.append(task.score(prediction, original.label) | ours)
    assert [one.path for one in worst_samples(task, pa.Table.from_pylist(rows), dataset)] == [sure.path, unsure.path]


def test_the_confusion_matrix_is_scikit_learns_and_joins_the_classes_that_do_not_fit():
    from sklearn.metrics import confusion_matrix as theirs

    from kfvision.reports.page import confusion_matrix

    pairs = [("cat", "cat"), ("cat", "dog"), ("dog", "dog"), ("owl", "dog"), ("owl", "dog")]
    assert confusion_matrix(pairs) == (["cat", "dog", "owl"], theirs(*zip(*pairs, strict=True)).tolist())
    labels, rows = confusion_matrix([*pairs, *((f"a{number}",) * 2 for number in range(100))])
    assert len(labels) == 21 and {"cat", "dog", "owl"} < set(labels) and rows[-1][-1] == 83
