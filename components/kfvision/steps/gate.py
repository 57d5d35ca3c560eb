"""Decides whether a model is to become the champion. It changes nothing in the registry."""

from dataclasses import asdict, dataclass

from kfvision.datasets.manifest import Dataset
from kfvision.identity import content_id
from kfvision.recipe.schema import Recipe
from kfvision.release.bundle import Bundle
from kfvision.release.comparison import Decision, compare
from kfvision.release.registry import Registry, Version
from kfvision.release.scoring import read_scores, score_test_split
from kfvision.steps import StepResult
from kfvision.storage import open_store
from kfvision.storage.formats import read_record, write_record
from kfvision.tracking.client import connect


@dataclass(frozen=True)
class Candidate:
    name: str
    policy: str
    bundle_uri: str
    dataset_uri: str
    scores_uri: str


@dataclass(frozen=True)
class Verdict:
    promoted: bool
    reason: str
    champion: int | None  # the version that held the alias when this was decided
    reused: bool = False  # the registry already holds this decision


def gate(recipe: Recipe, bundle_uri: str, dataset_uri: str, scores_uri: str) -> StepResult:
    candidate = Candidate(recipe.name, recipe.gate.policy, bundle_uri, dataset_uri, scores_uri)
    workspace = Dataset.open(candidate.dataset_uri).workspace
    with connect(workspace) as client:
        verdict = decide(candidate, Registry(client, candidate.name))
    record = {"candidate": asdict(candidate), "verdict": asdict(verdict)}
    store = workspace.verdict(content_id(record))
    write_record(store, "verdict.json", "verdict", record)
    return StepResult(store.uri, {"gate": asdict(verdict)})


def read_verdict(uri: str) -> tuple[Candidate, Verdict]:
    record = read_record(open_store(uri), "verdict.json", "verdict")
    return Candidate(**record["candidate"]), Verdict(**record["verdict"])


def decide(candidate: Candidate, registry: Registry) -> Verdict:
    bundle = Bundle(open_store(candidate.bundle_uri))
    champion, registered = registry.champion(), registry.version_of(bundle.lineage["training_id"])
    champion_number = champion.number if champion else None
    # The policy is tagged last, so a registration that was cut short is decided again. So is one under a new policy.
    decided_under = registered.tags.get("gate.policy") if registered else None
    if registered and registered.number == champion_number:
        reason = f"This training is version {registered.number}, which is already the champion."
        return Verdict(True, reason, champion_number, reused=decided_under is not None)
    if registered and champion and decided_under == candidate.policy:
        earlier = (
            "It was promoted before." if registered.tags["gate.promoted"] == "True" else registered.tags["gate.reason"]
        )
        reason = f"This training is version {registered.number}, which is not the champion. {earlier}"
        return Verdict(False, reason, champion_number, reused=True)
    return Verdict(*_judge(candidate, bundle, registry, champion), champion_number)


def _judge(candidate: Candidate, bundle: Bundle, registry: Registry, champion: Version | None) -> Decision:
    if champion is None:
        return Decision(True, f"'{candidate.name}' had no champion.")
    if candidate.policy == "always":
        return Decision(True, "gate.policy is 'always'.")
    with registry.bundle(champion) as rival:
        theirs = read_scores(score_test_split(rival, Dataset.open(candidate.dataset_uri), "Scoring the champion"))
        trained_keys = bundle.trained_keys() | rival.trained_keys()
    ours = read_scores(open_store(candidate.scores_uri))
    return compare(bundle.task, ours.table, theirs.table, trained_keys, champion.number)
