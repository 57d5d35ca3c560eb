"""Gathers the evidence on a candidate, unless the registry already holds its verdict."""

import json
from dataclasses import replace

import pyarrow.compute as pc

from kfvision.datasets.changes import changes_between
from kfvision.datasets.manifest import Dataset
from kfvision.release.bundle import Bundle
from kfvision.release.comparison import Comparison, compare
from kfvision.release.limits import broken_limits
from kfvision.release.policy import Decision, Outcome, judge
from kfvision.release.promotion import rollback_note, rolled_back_on
from kfvision.release.registry import Registry, Version
from kfvision.release.scoring import Scores, read_scores, score_test_split
from kfvision.release.verdict import Candidate, Verdict
from kfvision.storage import open_store


def decide(candidate: Candidate, registry: Registry) -> Verdict:
    bundle = Bundle(open_store(candidate.bundle_uri))
    champion, registered = registry.champion(), registry.version_of(bundle.lineage["training_id"])
    if registered and (earlier := _earlier_verdict(candidate, registered, champion)):
        return earlier
    verdict = _judge(candidate, bundle, registry, champion)
    if verdict.promoted and (undone := rolled_back_on(registry, bundle.lineage["dataset_id"])):
        return replace(verdict, outcome="held", reason=f"{rollback_note(undone)} This model has the same data.")
    if candidate.gate.policy == "manual":
        return replace(verdict, outcome="held", reason=f"gate.policy is 'manual'. {verdict.reason}")
    return verdict


def _earlier_verdict(candidate: Candidate, version: Version, champion: Version | None) -> Verdict | None:
    """The settings are tagged last, so a registration that was cut short is decided again. So is one under others."""
    tags, number = version.tags, champion.number if champion else None
    is_finished, this = "gate.settings" in tags, f"This training is version {version.number}"
    if version.number == number:
        return Verdict("promoted", f"{this}, which is already the champion.", number, reused=is_finished)
    if tags.get("rolled_back"):
        return Verdict("held", f"{this}. {rollback_note(version)}", number, reused=is_finished)
    if tags.get("gate.settings") != candidate.settings_id or (tags["gate.outcome"] == "promoted" and not champion):
        return None
    earlier = "It was promoted before." if "promoted.at" in tags else tags["gate.reason"]
    outcome: Outcome = "held" if tags["gate.outcome"] == "held" else "rejected"
    return Verdict(outcome, f"{this}, which is not the champion. {earlier}", number, reused=True)


def _judge(candidate: Candidate, bundle: Bundle, registry: Registry, champion: Version | None) -> Verdict:
    gate, dataset = candidate.gate, Dataset.open(candidate.dataset_uri)
    scores = read_scores(open_store(candidate.scores_uri))
    broken = " ".join(broken_limits(gate, bundle, bundle.task.metrics(scores.table), dataset))
    refusal = Decision("rejected", broken) if broken else None
    if champion is None:
        return Verdict(*refusal or Decision("promoted", f"'{candidate.name}' had no champion."), None)
    if gate.policy == "always":
        return Verdict(*refusal or Decision("promoted", "gate.policy is 'always'."), champion.number)
    with registry.bundle(champion) as rival:
        comparison = _compare(bundle, rival, scores, dataset, gate.confidence)
    before = dataset.sibling(champion.tags["dataset"])
    changes = changes_between(before, dataset) if before else None
    decision = refusal or judge(gate, comparison, changes, champion.number)
    return Verdict(*decision, champion.number, False, comparison.to_json(), changes._asdict() if changes else None)


def _compare(bundle: Bundle, rival: Bundle, scores: Scores, dataset: Dataset, confidence: float) -> Comparison:
    theirs, tests = read_scores(score_test_split(rival, dataset, "Scoring the champion")), dataset.labels()
    tests = tests.filter(pc.field("split") == "test").to_pydict()
    classes_of = {
        key: bundle.task.classes_in(json.loads(label)) for key, label in zip(tests["key"], tests["label"], strict=True)
    }
    trained, known = bundle.trained_keys() | rival.trained_keys(), (set(bundle.classes), set(rival.classes))
    return compare(bundle.task, scores.table, theirs.table, trained, known, classes_of, confidence)
