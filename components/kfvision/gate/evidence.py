"""Gathers the evidence on a candidate, unless the registry already holds its verdict."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError
from kfvision.gate import policy
from kfvision.gate.bootstrap import Comparison, Tested, compare
from kfvision.gate.data_changes import DataChanges, changes_since
from kfvision.gate.limits import broken_limits
from kfvision.gate.policy import Decision, Outcome
from kfvision.gate.verdict import Candidate, Verdict
from kfvision.inference.bundle import Bundle
from kfvision.inference.scoring import read_scores, score_test_split
from kfvision.registry.client import connect, has_registry, shown
from kfvision.registry.promotion import THE_GATE, anchor_of, has_been_champion, rollback_hold, rollback_note
from kfvision.registry.versions import DamagedVersion, Registry, Version
from kfvision.storage import Store, open_store
from kfvision.tasks.protocol import Task

log = logging.getLogger(__name__)


# MERGED: What a predictor scores that never looks at a picture.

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
        prediction = predict(sample._replace(label=None, extra=task.extra_of(sample.label)))
        rows.append(task.score(prediction, sample.label) | {"key": key.tobytes()})
    return pa.Table.from_pylist(rows)


# MERGED: (the main part)

_FEWEST_TO_FIT = 20


def decide(candidate: Candidate, registry: Registry) -> Verdict:
    evidence = _Evidence(candidate, registry)
    champion, registered = registry.champion(), registry.version_of(evidence.bundle.lineage["training_id"])
    if registered and registered.tags["weights_sha256"] != evidence.bundle.weights_sha256:
        return _of_other_weights(registered, champion)
    if registered and champion and registered.number == champion.number and _was_cut_short(champion):
        replaced = registry.find(number=champion.tags["replaced"]) if "replaced" in champion.tags else None
        return replace(evidence.verdict(replaced), outcome="promoted", reason=champion.tags["promoted.why"])
    if registered and (standing := _standing_verdict(candidate, registry, registered, champion)):
        return standing
    verdict = evidence.verdict(champion)
    if verdict.promoted and (hold := rollback_hold(registry, champion)):
        reason = f"{hold} Later models wait until a person promotes a newer version. {verdict.reason}"
        return replace(verdict, outcome="held", reason=reason)
    if candidate.gate.policy == "manual":
        return replace(verdict, outcome="held", reason=f"gate.policy is 'manual'. {verdict.reason}")
    return verdict


def rivals_of(candidate: Candidate, training_id: str, registry: Registry) -> list[Version]:
    """The versions that `decide` may compare it with, as the registry is now: the champion, and its anchor."""
    if candidate.gate.policy == "always" or (champion := registry.champion()) is None:
        return []
    registered = registry.version_of(training_id)
    if registered and _standing_verdict(candidate, registry, registered, champion):
        return []
    number = anchor_of(registry, champion)
    anchor = None if number == champion.number else registry.find(number=str(number))
    return [champion, anchor] if anchor else [champion]


def scores_of(version: Version, bundle: Bundle, dataset: Dataset) -> Store:
    return score_test_split(bundle, dataset, f"Scoring version {version.number}")


def _standing_verdict(
    candidate: Candidate, registry: Registry, version: Version, champion: Version | None
) -> Verdict | None:
    if champion and _was_left_for(version, champion) and (hold := rollback_hold(registry, champion)):
        return Verdict("held", f"This training is version {version.number}. {hold}", champion.number, reused=True)
    return _earlier_verdict(candidate, version, champion)


def _of_other_weights(version: Version, champion: Version | None) -> Verdict:
    """The same training was done twice, as in two workspaces, and a GPU does not repeat its rounding."""
    number = champion.number if champion else None
    reason = (
        f"This training is already version {version.number}, with other weights, so these scores are not that "
        "version's. To register these settings anew, raise train.attempt."
    )
    return Verdict("promoted" if version.number == number else "held", reason, number, reused=True)


def _was_cut_short(champion: Version) -> bool:
    """The gate moved the alias, and was killed before it had recorded why."""
    return champion.tags.get("promoted.by") == THE_GATE and (
        champion.tags.get("gate.outcome") != "promoted" or "gate.settings" not in champion.tags
    )


def _was_left_for(version: Version, champion: Version) -> bool:
    """Its tags are the record of the hold, so it is not judged again."""
    return version.number > champion.number and has_been_champion(version)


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


class _Evidence:
    def __init__(self, candidate: Candidate, registry: Registry) -> None:
        self._gate, self._registry = candidate.gate, registry
        self.bundle, self._dataset = Bundle(open_store(candidate.bundle_uri)), Dataset.open(candidate.dataset_uri)
        self._scores = read_scores(open_store(candidate.scores_uri))
        # The bundle's recipe has the gate's keys of the day when it was trained.
        self._task = type(self.bundle.task)(self.bundle.task.recipe.model_copy(update={"gate": candidate.gate}))

    def verdict(self, champion: Version | None) -> Verdict:
        metrics = self._scores.summary(self.bundle)["metrics"]
        broken = " ".join(broken_limits(self._gate, self.bundle, metrics, self._dataset))
        if self._gate.policy == "always":
            verdict = Verdict("promoted", "gate.policy is 'always'.", champion.number if champion else None)
        elif champion is None:
            verdict = Verdict(*self._against_baselines(), None)
        else:
            verdict = self._against_champion(champion)
        if broken:
            return replace(verdict, outcome="rejected", reason=broken)
        if verdict.promoted and (unknown := [name for name in self._gate.floors if name not in metrics]):
            reason = f"gate.floors names {unknown[0]}, but no test sample that is new to the model gives it. Add some."
            return replace(verdict, outcome="held", reason=reason)
        return verdict

    def _against_baselines(self) -> Decision:
        """Where test is unlike train, always giving test's commonest answer beats the guess that is fitted to train.

        Among a few samples the commonest answer is chance, so a guess that knows it would be unfair.
        """
        decision = policy.judge_first(self._against_baseline("train"))
        if decision.outcome == "promoted" and len(self._tests) >= _FEWEST_TO_FIT:
            return policy.judge_first(self._against_baseline("test"))
        return decision

    def _against_baseline(self, fitted_on: str) -> Comparison | None:
        baseline, classes = baseline_scores(self._task, self._dataset, fitted_on), set(self.bundle.classes)
        if baseline is None:
            return None
        return compare(self._task, self._scores.unseen, baseline, (classes, classes), self._tests)

    def _against_champion(self, champion: Version) -> Verdict:
        try:
            comparison, changes = self._against(champion)
        except DamagedVersion as error:
            return Verdict("held", f"It cannot be compared with the champion. {error}", champion.number)
        decision, anchor = policy.judge(self._gate, comparison, changes, champion.number), None
        if decision.outcome == "promoted":
            decision, anchor = self._against_anchor(champion, decision, policy.is_better(comparison))
        counts = changes.counts._asdict() if changes else None
        return Verdict(*decision, champion.number, False, comparison.to_json(), counts, anchor)

    def _against_anchor(self, champion: Version, promotion: Decision, is_better: bool) -> tuple[Decision, int | None]:
        """With the anchor that the model is to keep. None makes it the new one."""
        number = anchor_of(self._registry, champion)
        if number == champion.number:
            return promotion, None if is_better else number
        anchor, comparison = self._registry.find(number=str(number)), None
        try:
            if anchor is None:
                raise DamagedVersion(f"Version {number} has been deleted.")
            comparison, changes = self._against(anchor)
            doubt = policy.has_slid(self._gate, comparison, changes, number)
        except InputError as error:  # also where the user's code that it names has gone
            doubt = f"It cannot be compared with version {number}, the last that was better or chosen. {error}"
        if is_better:  # than a champion that has slid, which must not lower the mark
            has_caught_up = comparison and comparison.paired and comparison.paired.gain.value >= 0
            return promotion, None if has_caught_up else number
        return (Decision("held", f"{promotion.reason} {doubt}") if doubt else promotion), number

    def _against(self, version: Version) -> tuple[Comparison, DataChanges | None]:
        with self._registry.bundle(version) as rival:
            theirs = read_scores(scores_of(version, rival, self._dataset))
            changes = changes_since(rival, self._dataset)
        known = set(self.bundle.classes), set(rival.classes)
        comparison = compare(self._task, self._scores.unseen, theirs.unseen, known, self._tests)
        unconfirmed = self._scores.leaked.unconfirmed | theirs.leaked.unconfirmed
        return replace(comparison, unconfirmed=len(unconfirmed)), changes

    @cached_property
    def _tests(self) -> dict[bytes, Tested]:
        rows = self._dataset.labels().filter(pc.field("split") == "test").to_pylist()
        return {
            row["key"]: Tested(self._task.classes_in(json.loads(row["label"])), row["group"] or row["key"])
            for row in rows
        }


# MERGED: Scores the versions that the gate will compare a model with, in the step before it, which may have a GPU.


def score_rivals(candidate: Candidate, bundle: Bundle, dataset: Dataset) -> None:
    """The gate looks the versions up again, scores any that are left, and says what a fault means for the verdict."""
    if not has_registry(dataset.workspace):
        return
    with _leaving_to_the_gate("The champion"), connect(dataset.workspace) as client:
        registry = Registry(client, candidate.name)
        for version in rivals_of(candidate, bundle.lineage["training_id"], registry):
            with _leaving_to_the_gate(f"Version {version.number}"), registry.bundle(version) as rival:
                scores_of(version, rival, dataset)


@contextmanager
def _leaving_to_the_gate(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # also torch's, and those of the user's code
        log.info(f"{subject} could not be scored here, so the gate will try: {shown(error)}")
