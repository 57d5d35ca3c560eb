"""What the Kubeflow UI shows of a run."""

from pathlib import Path

from kfp import dsl

from kfvision.release.bundle import Bundle
from kfvision.release.scoring import read_scores
from kfvision.release.verdict import read_verdict
from kfvision.reports.confusions import confusion_matrix
from kfvision.steps import StepResult
from kfvision.storage import open_file, open_store
from kfvision.tasks.figures import finite_figures


def show_in_ui(
    verdict_uri: str, result: StepResult, metrics: dsl.Metrics, matrix: dsl.ClassificationMetrics, report: dsl.HTML
) -> None:
    candidate = read_verdict(verdict_uri)[0]
    task, scores = Bundle(open_store(candidate.bundle_uri)).task, read_scores(open_store(candidate.scores_uri)).table
    outcome = {"version": result.summary["model"]["version"], "promoted": result.summary["gate"]["promoted"]}
    for name, value in finite_figures(task.metrics(scores) | outcome).items():
        metrics.log_metric(name, value)
    if pairs := task.confusions(scores):
        matrix.log_confusion_matrix(*confusion_matrix(pairs))
    store, key = open_file(result.summary["report"])
    Path(report.path).write_bytes(store.read(key))
