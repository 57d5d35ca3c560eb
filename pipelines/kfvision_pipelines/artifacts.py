"""What the Kubeflow UI shows of a run."""

from collections import Counter
from pathlib import Path

from kfp import dsl

from kfvision.release.bundle import Bundle
from kfvision.release.scoring import read_scores
from kfvision.steps import StepResult
from kfvision.steps.gate import read_verdict
from kfvision.storage import open_file, open_store
from kfvision.tasks.figures import finite_figures

_SHOWN_CLASSES = 20
_OTHERS = "(all others)"


def show_in_ui(
    verdict_uri: str, result: StepResult, metrics: dsl.Metrics, matrix: dsl.ClassificationMetrics, report: dsl.HTML
) -> None:
    candidate, _ = read_verdict(verdict_uri)
    task, scores = Bundle(open_store(candidate.bundle_uri)).task, read_scores(open_store(candidate.scores_uri)).table
    outcome = {"version": result.summary["model"]["version"], "promoted": result.summary["gate"]["promoted"]}
    for name, value in finite_figures(task.metrics(scores) | outcome).items():
        metrics.log_metric(name, value)
    if pairs := task.confusions(scores):
        matrix.log_confusion_matrix(*confusion_matrix(pairs))
    store, key = open_file(result.summary["report"])
    Path(report.path).write_bytes(store.read(key))


def confusion_matrix(pairs: list[tuple[str, str]]) -> tuple[list[str], list[list[int]]]:
    """Rows are true classes. Of many classes, those with the most errors are shown and the rest are joined."""
    errors = Counter(name for pair in pairs if pair[0] != pair[1] for name in pair)
    names = sorted({name for pair in pairs for name in pair})
    shown = sorted(sorted(names, key=lambda name: -errors[name])[:_SHOWN_CLASSES])
    places = {name: place for place, name in enumerate(shown)}
    counts = Counter((places.get(true, len(shown)), places.get(guess, len(shown))) for true, guess in pairs)
    labels = shown + [_OTHERS] * (len(names) > len(shown))
    return labels, [[counts[row, column] for column in range(len(labels))] for row in range(len(labels))]
