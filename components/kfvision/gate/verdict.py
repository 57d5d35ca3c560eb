"""The verdict on a candidate: the one that the registry already holds, or else the policy's on fresh evidence."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from kfvision.data.prepared.manifest import Dataset
from kfvision.errors import InputError
from kfvision.gate import policy
from kfvision.gate.evidence import FEWEST_TO_FIT, Candidate, Evidence, score_version
from kfvision.gate.policy import Decision, Outcome
from kfvision.identity import content_id
from kfvision.inference.bundle import Bundle
from kfvision.recipe.schema import GateSection
from kfvision.registry.client import connect, has_registry, shown
from kfvision.registry.promotion import THE_GATE, anchor_of, has_been_champion, rollback_hold, rollback_note
from kfvision.registry.versions import DamagedVersion, Registry, Version
from kfvision.storage import open_store
from kfvision.storage.records import read_record, write_record
from kfvision.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str
    champion: int | None  # the version that held the alias when this was decided
    reused: bool = False  # the registry already holds this decision
    comparison: dict[str, Any] | None = None
    changes: dict[str, int] | None = None  # since the champion's dataset
    anchor: int | None = None  # the version that it is to keep as its anchor. None: itself

    @property
    def promoted(self) -> bool:
        return self.outcome == "promoted"

    @property
    def summary(self) -> dict[str, Any]:
        return {"promoted": self.promoted, **asdict(self)}


def decide(candidate: Candidate, registry: Registry) -> Verdict:
    """It changes nothing in the registry."""
    evidence = Evidence(candidate)
    champion, registered = registry.champion(), registry.version_of(evidence.bundle.lineage["training_id"])
    if registered and registered.tags["weights_sha256"] != evidence.bundle.weights_sha256:
        return _of_other_weights(registered, champion)
    if registered and champion and registered.number == champion.number and _was_cut_short(champion):
        replaced = registry.find(number=champion.tags["replaced"]) if "replaced" in champion.tags else None
        verdict = _fresh_verdict(candidate.gate, evidence, registry, replaced)
        return replace(verdict, outcome="promoted", reason=champion.tags["promoted.why"])
    if registered and (standing := _standing_verdict(candidate, registry, registered, champion)):
        return standing
    verdict = _fresh_verdict(candidate.gate, evidence, registry, champion)
    if verdict.promoted and (hold := rollback_hold(registry, champion)):
        reason = f"{hold} Later models wait until a person promotes a newer version. {verdict.reason}"
        return replace(verdict, outcome="held", reason=reason)
    if candidate.gate.policy == "manual":
        return replace(verdict, outcome="held", reason=f"gate.policy is 'manual'. {verdict.reason}")
    return verdict


def score_rivals(candidate: Candidate, bundle: Bundle, dataset: Dataset) -> None:
    """Score the versions that `decide` will compare it with, in the step before the gate, which may have a GPU.

    The gate looks the versions up again, scores any that are left, and says what a fault means for the verdict.
    """
    if not has_registry(dataset.workspace):
        return
    with _leaving_to_the_gate("The champion"), connect(dataset.workspace) as client:
        registry = Registry(client, candidate.name)
        for version in _rivals_of(candidate, bundle.lineage["training_id"], registry):
            with _leaving_to_the_gate(f"Version {version.number}"), registry.bundle(version) as rival:
                score_version(version, rival, dataset)


def write_verdict(workspace: Workspace, candidate: Candidate, verdict: Verdict, seconds: float) -> str:
    """Gives the address that the gate hands on to the register step."""
    record = {
        "candidate": vars(candidate) | {"gate": candidate.gate.model_dump(mode="json")},
        "verdict": asdict(verdict),
    }
    store = workspace.verdict(content_id(record))
    write_record(store, "verdict.json", "verdict", record | {"seconds": seconds})
    return store.uri


def read_verdict(uri: str) -> tuple[Candidate, Verdict, float]:
    """With the seconds that it took."""
    record = read_record(open_store(uri), "verdict.json", "verdict")
    candidate = Candidate(**record["candidate"] | {"gate": GateSection(**record["candidate"]["gate"])})
    return candidate, Verdict(**record["verdict"]), record["seconds"]


def _fresh_verdict(gate: GateSection, evidence: Evidence, registry: Registry, champion: Version | None) -> Verdict:
    broken = " ".join(policy.broken_limits(gate, evidence))
    if gate.policy == "always":
        verdict = Verdict("promoted", "gate.policy is 'always'.", champion.number if champion else None)
    elif champion is None:
        verdict = Verdict(*_against_baselines(evidence), None)
    else:
        verdict = _against_champion(gate, evidence, registry, champion)
    if broken:
        return replace(verdict, outcome="rejected", reason=broken)
    unknown = [name for name in gate.floors if name not in evidence.metrics]
    if verdict.promoted and unknown:
        reason = f"gate.floors names {unknown[0]}, but no test sample that is new to the model gives it. Add some."
        return replace(verdict, outcome="held", reason=reason)
    return verdict


def _against_baselines(evidence: Evidence) -> Decision:
    """Where test is unlike train, always giving test's commonest answer beats the guess that is fitted to train."""
    decision = policy.against_baseline(evidence.against_baseline("train"))
    if decision.outcome == "promoted" and len(evidence.tests) >= FEWEST_TO_FIT:
        return policy.against_baseline(evidence.against_baseline("test"))
    return decision


def _against_champion(gate: GateSection, evidence: Evidence, registry: Registry, champion: Version) -> Verdict:
    try:
        comparison, changes = evidence.against_version(registry, champion)
    except DamagedVersion as error:
        return Verdict("held", f"It cannot be compared with the champion. {error}", champion.number)
    outcome, reason = policy.against_champion(gate, comparison, changes, champion.number)
    counts = changes.counts._asdict() if changes and changes.had_data else None
    verdict = Verdict(outcome, reason, champion.number, comparison=comparison.to_json(), changes=counts)
    if not verdict.promoted:
        return verdict

    # Small losses must not add up, so the model also meets the anchor: the last champion that was better or chosen.
    anchor, is_better = anchor_of(registry, champion), policy.is_better(comparison)
    if anchor == champion.number:
        return verdict if is_better else replace(verdict, anchor=anchor)
    doubt, has_caught_up = _against_anchor(gate, evidence, registry, anchor)
    if is_better:  # Beating a champion that has slid must not lower the mark.
        return verdict if has_caught_up else replace(verdict, anchor=anchor)
    if doubt:
        return replace(verdict, outcome="held", reason=f"{reason} {doubt}", anchor=anchor)
    return replace(verdict, anchor=anchor)


def _against_anchor(gate: GateSection, evidence: Evidence, registry: Registry, number: int) -> tuple[str | None, bool]:
    """Why the model must wait, if it must, and whether it scores at least what the anchor does."""
    unknown = f"It cannot be compared with version {number}, the last that was better or chosen."
    anchor = registry.find(number=str(number))
    if anchor is None:
        return f"{unknown} Version {number} has been deleted.", False
    try:
        comparison, changes = evidence.against_version(registry, anchor)
    except InputError as error:  # also where the user's code that it names has gone
        return f"{unknown} {error}", False
    has_caught_up = comparison.paired is not None and comparison.paired.gain.value >= 0
    return policy.doubt_against_anchor(gate, comparison, changes, number), has_caught_up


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


def _rivals_of(candidate: Candidate, training_id: str, registry: Registry) -> list[Version]:
    """The versions that `decide` may compare it with, as the registry is now: the champion, and its anchor."""
    if candidate.gate.policy == "always" or (champion := registry.champion()) is None:
        return []
    registered = registry.version_of(training_id)
    if registered and _standing_verdict(candidate, registry, registered, champion):
        return []
    number = anchor_of(registry, champion)
    anchor = None if number == champion.number else registry.find(number=str(number))
    return [champion, anchor] if anchor else [champion]


@contextmanager
def _leaving_to_the_gate(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # also torch's, and those of the user's code
        log.info("%s could not be scored here, so the gate will try: %s", subject, shown(error))
