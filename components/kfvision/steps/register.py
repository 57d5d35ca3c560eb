"""Makes a training one version in the registry, acts on the gate's verdict, and writes the report."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from kfvision.data.prepared.audit import Audit
from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.snapshot import Snapshot
from kfvision.errors import KfvisionError, printable, without_secrets
from kfvision.gate.evidence import Evidence
from kfvision.gate.policy import HEADLINES
from kfvision.gate.retraining import remember_dataset
from kfvision.gate.side_by_side import recipe_changes
from kfvision.gate.verdict import Verdict, decide, read_verdict
from kfvision.identity import content_id
from kfvision.inference.decision import Calibration
from kfvision.recipe.schema import Recipe
from kfvision.registry.client import shown
from kfvision.registry.origin import starting_tags
from kfvision.registry.packaging import check_package, save_model
from kfvision.registry.promotion import THE_GATE, locked_registry, promote, rollback_hold
from kfvision.registry.runs import TrainingRun
from kfvision.registry.thresholds import store_threshold, store_threshold_first
from kfvision.registry.versions import CHALLENGER, Registry, Version, mark_registered, promote_command
from kfvision.reports.actions import Advisor
from kfvision.reports.findings import Findings
from kfvision.reports.page import render_report, where_time_went, worst_samples
from kfvision.steps import StepResult
from kfvision.storage import Store, open_file, open_store
from kfvision.system import webhook
from kfvision.tasks import task_from_record
from kfvision.training.metrics import Point, read_curves
from kfvision.training.training_folder import TrainingFolder
from kfvision.workspace import Workspace, end_run, mark_in_use

log = logging.getLogger(__name__)

_VERDICT = "verdict.json"


def register(verdict_uri: str, snapshot_uri: str = "", run_id: str = "") -> StepResult:
    """The snapshot, if it is given, adds its audit to the report. `run_id` is the pipeline engine's."""
    registration = _Registration(verdict_uri, snapshot_uri, run_id)
    workspace = registration.workspace
    with locked_registry(workspace, registration.candidate.name) as registry, explaining_full_disks(workspace):
        outcome = registration.run(registry)
    if snapshot_uri:
        remember_dataset(registration.recipe_as_written(), registration.dataset)
        end_run(snapshot_uri)
    return StepResult("models:/{name}/{version}".format(**outcome["model"]), outcome)


@contextmanager
def explaining_full_disks(workspace: Workspace, kept: str = "training") -> Iterator[None]:
    from requests import RequestException

    try:
        yield
    except RequestException:  # an OSError too, but of the server and not of a disk
        raise
    except OSError as error:
        cause = error.args[0][0][-1] if isinstance(error, shutil.Error) else error  # the first of those that it lists
        raise KfvisionError(
            f"The model could not be registered: {without_secrets(str(cause))}. Make room in {workspace.store.uri} "
            f"and in {tempfile.gettempdir()}, or set TMPDIR to another folder, and run again: the {kept} is kept."
        ) from error


class _Registration:
    def __init__(self, verdict_uri: str, snapshot_uri: str, run_id: str) -> None:
        self.candidate, self._verdict, self._gate_seconds = read_verdict(verdict_uri)
        self._evidence = Evidence(self.candidate)
        self._bundle, self._scores, self._run_id = self._evidence.bundle, self._evidence.scores, run_id
        self.dataset = Dataset.open(self.candidate.dataset_uri)
        self.workspace, self._training_id = self.dataset.workspace, self._bundle.lineage["training_id"]
        self._training = TrainingFolder(self.workspace.training(self._training_id))
        self._snapshot = Snapshot.open(snapshot_uri) if snapshot_uri else None
        facts = {"id": self.dataset.id, "classes": self.dataset.classes, "splits": self.dataset.split_sizes}
        bare = {"dataset": facts | asdict(Audit())}
        self._data = self._snapshot.read_summary() if self._snapshot else bare
        self._summary = {
            **self._data,
            "training": self._training.read_result(),
            **self._scores.summary(self._bundle),
        }

    @cached_property
    def _curves(self) -> list[Point]:
        return list(read_curves(self._training.curves))

    def recipe_as_written(self) -> Recipe:
        assert self._snapshot
        return task_from_record(self._snapshot.recipe).recipe

    def run(self, registry: Registry) -> dict[str, Any]:
        mark_registered(self._training.store)
        version, verdict = registry.version_of(self._training_id), self._verdict
        if version or verdict.reused:
            verdict = decide(self.candidate, registry)  # another run, or an earlier try of this step, got here first
        model = {"name": registry.name, "reused": version is not None}
        if version:
            log.info(f"This training is already version {version.number}, so there is nothing to register.")
        if version and verdict.reused:
            self._store_threshold(registry, version)
            outcome = self._report(verdict, registry, version, model)
        else:
            run = TrainingRun(registry.client, self.workspace, registry.name, self._training_id)
            version = version or self._add_version(registry, run)
            self._store_threshold(registry, version)
            verdict = self._act_on(verdict, registry, version)
            outcome = self._report(verdict, registry, version, model)
            self._announce(registry, run, version, verdict, outcome)
        registry.describe(version)
        if command := outcome["gate"]["overrule"]:
            log.info(f"Version {version.number} is held. To make it the champion: {command}")
        if self._run_id:
            registry.tag(version, {"last_run": self._run_id})
        return outcome

    def _store_threshold(self, registry: Registry, version: Version) -> None:
        threshold = store_threshold(registry, version, self._bundle, self.candidate.precision)
        self._summary["decision"] = threshold and asdict(threshold)

    def _add_version(self, registry: Registry, run: TrainingRun) -> Version:
        """This also sends whatever MLflow missed while the training ran."""
        self._bundle.verify()
        log.info(f"Registering a new version of '{registry.name}'.")
        summary, lineage = self._summary, self._bundle.lineage
        recipe = self._bundle.recipe | {"name": registry.name, "gate": self.candidate.gate.model_dump(mode="json")}
        recipe["decide"] = {"precision": self.candidate.precision}
        run.log_recipe(recipe)
        run.log_curves(self._curves)
        tests = {f"test_{name}": value for name, value in summary["metrics"].items()}
        run.log_curves([{"step": summary["training"]["steps"], **tests}])
        run.log_documents(
            {"recipe.yaml": recipe, **{f"{part}.json": summary[part] for part in ("per_class", "dataset")}}
        )
        run.set_status("FINISHED")
        with tempfile.TemporaryDirectory(prefix="kfvision-") as scratch:
            own_dataset = self.dataset.sibling(lineage["dataset_id"]) or self.dataset
            source = run.log_model(save_model(self._bundle, own_dataset, Path(scratch)))
        tags = {
            "training": self._training_id,
            "dataset": lineage["dataset_id"],
            "source": self._snapshot and printable(self._snapshot.source_uri),
            "recipe": f"runs:/{run.id}/recipe.yaml",
            **starting_tags(lineage, self.workspace.weights(), registry),
            "weights_sha256": self._bundle.weights_sha256,
            "version": lineage["kfvision_version"],
            "code_sha256": lineage.get("code_sha256"),
            "run": self._run_id,
            **store_threshold_first(registry, run.id, self._bundle, self.candidate.precision),
        }
        version = registry.add_version(source, run.id, {key: one for key, one in tags.items() if one})
        figures = {"test_samples": summary["evaluation"]["samples"], "metrics": json.dumps(summary["metrics"])}
        registry.tag(version, figures)  # the run has them too, but runs are slow to list
        return version

    def _act_on(self, verdict: Verdict, registry: Registry, version: Version) -> Verdict:
        """The champion is read last of all, since a run in another workspace does not share our lock."""
        check_package(self._bundle.task, registry, version, self.dataset, self._scores)  # a person may promote any
        while True:
            champion = registry.champion()
            holder = champion.number if champion else None
            if holder == version.number and verdict.promoted:
                break
            if holder == verdict.champion and not (verdict.promoted and rollback_hold(registry, champion)):
                break
            verdict = decide(self.candidate, registry)
        if verdict.promoted:
            promote(registry, version, champion, THE_GATE, verdict.reason, verdict.anchor)
        else:
            registry.set_alias(CHALLENGER, version)
        return verdict

    def _report(self, verdict: Verdict, registry: Registry, version: Version, model: dict[str, Any]) -> dict[str, Any]:
        """Writes the page unless it is there, and gives the step's parts of the JSON output."""
        model = model | {"version": version.number}
        audit = [self._summary["dataset"].get(name) for name in asdict(Audit())]
        retrain = self._data.get("retrain", {})
        skipped = retrain["changed"] if retrain.get("skipped") else 0
        facts, decision = (model["name"], self._training_id, verdict.outcome, audit, skipped), self._summary["decision"]
        store = self.workspace.report(content_id(*facts, *filter(None, [decision])))
        command = promote_command(model["name"], model["version"], "--workspace", self.workspace.store.uri)
        overrule = command if verdict.outcome == "held" else None
        outcome = {
            "gate": verdict.summary | {"overrule": overrule},
            "model": model,
            "decision": self._summary["decision"],
            "scores": open_store(self.candidate.scores_uri).uri_of("scores.parquet"),
            "report": store.uri_of("report.html"),
        }
        try:
            outcome |= self._advice(verdict, registry, version, self._summary | outcome)
        except Exception as error:  # a user's own task may raise anything, and the alias has moved already
            log.warning("The report lacks its baseline, warnings and advice: %s", shown(error))
            outcome |= {"baseline": None, "warnings": [], "actions": []}
        mark_in_use(store)
        if verdict.reused and version.tags.get("decide.precision") != _text(self.candidate.precision):
            run = TrainingRun(registry.client, self.workspace, registry.name, self._training_id)
            first = _first_verdict(run)
            if first and first.outcome == verdict.outcome:
                self._write_page(store, outcome, first, registry, version)
                run.log_file(store, "report.html")
            else:  # the page in MLflow has more to say than this one, and stays
                self._write_page(store, outcome, verdict, registry, version)
        elif not verdict.reused or not store.exists("report.html"):
            self._write_page(store, outcome, verdict, registry, version)
        return outcome

    def _write_page(
        self, store: Store, outcome: dict[str, Any], verdict: Verdict, registry: Registry, version: Version
    ) -> None:
        task, table, curves = self._evidence.task, self._scores.unseen, self._curves
        later = {"Evaluating": self._scores.seconds, "The gate": self._gate_seconds}
        times = where_time_went(self._snapshot, self._summary["training"], task.recipe.train.batch_size, curves, later)
        pictures = worst_samples(task, table, self.dataset) if len(table) else []
        calibration = Calibration.read(self._bundle.store)
        settings = self._changed_settings(registry, verdict.champion, version)
        summary = self._summary | outcome | {"gate": outcome["gate"] | verdict.summary}
        page = render_report(summary, task, pictures, curves, task.confusions(table), times, calibration, settings)
        store.write("report.html", page.encode(errors="backslashreplace"))

    def _advice(
        self, verdict: Verdict, registry: Registry, version: Version, summary: dict[str, Any]
    ) -> dict[str, Any]:
        """A repeated run has no comparison, and should measure nothing. So the version keeps the findings."""
        scores_id = open_store(self.candidate.scores_uri).name
        findings = Findings.from_tag(version.tags.get("findings", ""), scores_id) if verdict.reused else None
        findings = findings or Findings.measure(scores_id, self._evidence, self.dataset, verdict)
        task, confusions = self._evidence.task, self._bundle.task.confusions(self._scores.unseen)
        advisor = Advisor(task, summary, findings, confusions, self._curves, self.workspace.store.uri, self._snapshot)
        warnings = advisor.warnings()
        if version.tags["weights_sha256"] == self._bundle.weights_sha256:  # else they are not about that version
            tags = {"findings": findings.as_tag(), "warnings": " ".join(warnings)}
            registry.tag(version, {key: text for key, text in tags.items() if text != version.tags.get(key, "")})
        actions = [action._asdict() for action in advisor.actions()]
        return {"baseline": findings.baseline, "warnings": warnings, "actions": actions}

    def _changed_settings(self, registry: Registry, number: int | None, version: Version) -> dict[str, Any] | None:
        """Since that champion. None if there was no other, or its recipe is not to be had."""
        try:
            champion = registry.find(number=str(number)) if number not in (None, version.number) else None
            return recipe_changes(registry.record(champion), self._bundle) if champion else None
        except Exception as error:  # each artifact store has its own, and the alias has moved already
            log.info("The report lacks the settings of version %s: %s", number, shown(error))
            return None

    def _announce(
        self, registry: Registry, run: TrainingRun, version: Version, verdict: Verdict, outcome: dict[str, Any]
    ) -> None:
        run.log_file(*open_file(outcome["report"]))
        run.log_documents({_VERDICT: asdict(verdict)})
        text = f"{registry.name} version {version.number}: {HEADLINES[verdict.outcome]} {verdict.reason}"
        text = " ".join([text, *outcome["warnings"]])
        if command := outcome["gate"]["overrule"]:
            text += f" To make it the champion: {command}"
        facts = {"model": registry.name, "version": version.number, "metrics": self._summary["metrics"]}
        webhook.notify(verdict.outcome, text, **facts, report=outcome["report"], run=self._run_id)
        tags = {"promoted": verdict.promoted, "outcome": verdict.outcome, "reason": verdict.reason}
        tags |= {"policy": self.candidate.gate.policy, "settings": self.candidate.settings_id}
        registry.tag(version, {f"gate.{key}": value for key, value in tags.items()})


def _first_verdict(run: TrainingRun) -> Verdict | None:
    """With its evidence, which a repeated run does not measure again."""
    try:
        return Verdict(**run.read_document(_VERDICT))
    except Exception as error:  # each artifact store has its own
        log.info("The report lacks the gate's evidence: %s", shown(error))
        return None


def _text(number: float | None) -> str | None:
    return None if number is None else str(number)
