"""Makes a training one version in the registry, acts on the gate's verdict, and writes the report."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kfvision import progress
from kfvision.datasets.audit import Audit
from kfvision.datasets.manifest import Dataset
from kfvision.identity import content_id
from kfvision.release.bundle import Bundle
from kfvision.release.mlflow_model import save_model
from kfvision.release.registry import Registry, Version, registration_mark
from kfvision.release.scoring import read_scores
from kfvision.reports.gallery import worst_samples
from kfvision.reports.page import render_report
from kfvision.steps import StepResult
from kfvision.steps.commit import commit
from kfvision.steps.gate import decide, read_verdict
from kfvision.storage import open_store
from kfvision.tracking.client import connect
from kfvision.tracking.runs import TrainingRun
from kfvision.training.curves import read_curves
from kfvision.training.folder import TrainingFolder
from kfvision.workspace import end_run

if TYPE_CHECKING:
    from mlflow import MlflowClient


def register(verdict_uri: str, snapshot_uri: str = "") -> StepResult:
    """The snapshot, if it is given, adds its audit to the report."""
    candidate, verdict = read_verdict(verdict_uri)
    bundle, dataset = Bundle(open_store(candidate.bundle_uri)), Dataset.open(candidate.dataset_uri)
    workspace, training_id = dataset.workspace, bundle.lineage["training_id"]
    training = TrainingFolder(workspace.training(training_id))
    scores = read_scores(open_store(candidate.scores_uri))
    summary = {
        "dataset": commit(snapshot_uri).summary["dataset"]
        if snapshot_uri
        else {"id": dataset.id, "splits": dataset.split_sizes, **asdict(Audit())},
        "training": training.read_result(),
        **scores.summary(bundle),
    }

    with connect(workspace) as client, workspace.mlflow().lock(f"registry-{content_id(candidate.name)}.lock"):
        registry = Registry(client, candidate.name)
        training.store.write(registration_mark(), b"")
        champion, version = registry.champion(), registry.version_of(training_id)
        if version or verdict.reused or (champion.number if champion else None) != verdict.champion:
            verdict = decide(candidate, registry)  # another run, or an earlier try of this step, got here first
        is_new = version is None
        run = None if verdict.reused else TrainingRun(client, workspace, candidate.name, training_id)
        if version is None:
            assert run
            progress.note(f"Registering a new version of '{candidate.name}'.")
            recipe = bundle.recipe | {"name": candidate.name, "gate": {"policy": candidate.policy}}
            _complete_run(run, recipe, training, summary)
            version = _add_version(client, registry, run, bundle)
        else:
            progress.note(f"This training is already version {version.number}, so there is nothing to register.")

        model = {"name": candidate.name, "version": version.number, "reused": not is_new}
        audit = [summary["dataset"][name] for name in asdict(Audit())]
        report = workspace.report(content_id(candidate.name, training_id, verdict.promoted, audit))
        outcome = {"gate": asdict(verdict), "model": model, "report": report.uri_of("report.html")}
        if run or not report.exists("report.html"):
            report.write(
                "report.html",
                render_report(summary | outcome, worst_samples(bundle.task, scores.table, dataset)).encode(),
            )
        if run:
            with report.reading("report.html") as path:
                client.log_artifact(run.id, str(path))
            if verdict.promoted:
                registry.promote(version)
            tags = {"gate.promoted": verdict.promoted, "gate.reason": verdict.reason, "gate.policy": candidate.policy}
            registry.tag(version, tags)
    if snapshot_uri:
        end_run(snapshot_uri)
    return StepResult(f"models:/{candidate.name}/{version.number}", outcome)


def _complete_run(run: TrainingRun, recipe: dict[str, Any], training: TrainingFolder, summary: dict[str, Any]) -> None:
    """This also sends whatever MLflow missed while the training ran."""
    run.log_recipe(recipe)
    run.log_curves(read_curves(training.curves))
    run.log_curves([{"step": summary["training"]["steps"]} | {f"test_{k}": v for k, v in summary["metrics"].items()}])
    run.log_documents({"recipe.yaml": recipe, **{f"{part}.json": summary[part] for part in ("per_class", "dataset")}})
    run.set_status("FINISHED")


def _add_version(client: "MlflowClient", registry: Registry, run: TrainingRun, bundle: Bundle) -> Version:
    with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
        client.log_artifacts(run.id, str(save_model(bundle, Path(scratch))), "model")
    tags = {
        "training": bundle.lineage["training_id"],
        "dataset": bundle.lineage["dataset_id"],
        "weights_sha256": bundle.weights_sha256,
        "version": bundle.lineage["kfvision_version"],
    }
    return registry.add_version(f"{run.artifact_uri}/model", run.id, tags)
