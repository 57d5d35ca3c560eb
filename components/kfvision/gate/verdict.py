"""What the gate hands on to the register step."""

from dataclasses import asdict, dataclass
from typing import Any

from kfvision.gate.policy import Outcome
from kfvision.identity import content_id
from kfvision.recipe.schema import GateSection
from kfvision.storage import open_store
from kfvision.storage.records import read_record, write_record
from kfvision.workspace import Workspace


@dataclass(frozen=True)
class Candidate:
    name: str
    gate: GateSection
    bundle_uri: str
    dataset_uri: str
    scores_uri: str

    @property
    def settings_id(self) -> str:
        return content_id(self.gate.model_dump(mode="json", exclude_defaults=True))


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


def write_verdict(workspace: Workspace, candidate: Candidate, verdict: Verdict, seconds: float) -> str:
    record = {
        "candidate": vars(candidate) | {"gate": candidate.gate.model_dump(mode="json")},
        "verdict": asdict(verdict),
    }
    write_record(
        store := workspace.verdict(content_id(record)), "verdict.json", "verdict", record | {"seconds": seconds}
    )
    return store.uri


def read_verdict(uri: str) -> tuple[Candidate, Verdict, float]:
    """With the seconds that it took."""
    record = read_record(open_store(uri), "verdict.json", "verdict")
    candidate = Candidate(**record["candidate"] | {"gate": GateSection(**record["candidate"]["gate"])})
    return candidate, Verdict(**record["verdict"]), record["seconds"]
