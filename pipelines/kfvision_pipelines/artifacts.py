"""What the Kubeflow UI shows of a run."""

from pathlib import Path

from kfp import dsl

from kfvision.gate.verdict import read_verdict
from kfvision.inference.bundle import Bundle
from kfvision.inference.scoring import figures_of, read_scores
from kfvision.reports.page import confusion_matrix
from kfvision.steps import StepResult
from kfvision.storage import open_file, open_store
from kfvision.tasks.protocol import finite_figures, is_telling


def show_in_ui(
    verdict_uri: str, result: StepResult, metrics: dsl.Metrics, matrix: dsl.ClassificationMetrics, report: dsl.HTML
) -> None:
    candidate = read_verdict(verdict_uri)[0]
    bundle, scores = Bundle(open_store(candidate.bundle_uri)), read_scores(open_store(candidate.scores_uri)).unseen
    outcome = {"version": result.summary["model"]["version"], "promoted": result.summary["gate"]["promoted"]}
    figures = figures_of(bundle.task, scores)["metrics"]
    shown = {name: value for name, value in figures.items() if is_telling(name, len(bundle.classes))}
    for name, value in finite_figures(shown | outcome).items():
        metrics.log_metric(name, value)
    if pairs := bundle.task.confusions(scores):
        matrix.log_confusion_matrix(*confusion_matrix(pairs))
    store, key = open_file(result.summary["report"])
    Path(report.path).write_bytes(store.read(key))
