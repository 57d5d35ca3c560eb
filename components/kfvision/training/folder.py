"""A training's folder in the workspace: all that its launcher and its workers say to each other."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

from kfvision.storage import Store
from kfvision.storage.formats import read_record, write_record

STOPPED_EXIT_STATUS = 75  # not 0, for which the agents on other nodes would wait five minutes

Point = dict[str, float]  # a point of the curves: `step` and some metrics


@dataclass(frozen=True)
class Job:
    id: str
    recipe: dict[str, Any]  # with its model section resolved
    dataset_id: str
    starting_weights: str | None  # a key in the workspace's weights
    starting_weights_sha256: str | None
    steps: int


class TrainingFolder:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.bundle = store.child("bundle")
        self.checkpoints = store.child("checkpoints")
        self._failures = store.child("failures")

    def write_job(self, job: Job) -> None:
        write_record(self.store, "job.json", "training", asdict(job))

    def read_job(self) -> Job:
        return Job(**read_record(self.store, "job.json", "training"))

    def write_choices(self, choices: dict[str, Any]) -> None:
        write_record(self.store, "choices.json", "training", choices)

    def read_choices(self) -> dict[str, Any] | None:
        return self._read_if_there("choices.json")

    def write_status(self, state: str, step: int, steps: int, **figures: float) -> None:
        status = {"state": state, "step": step, "steps": steps, "updated_at": time.time(), **figures}
        write_record(self.store, "status.json", "training", status)

    def read_status(self) -> dict[str, Any] | None:
        return self._read_if_there("status.json")

    def write_curves(self, points: list[Point]) -> None:
        write_record(self.store, "curves.json", "training", {"points": points})

    def read_curves(self) -> list[Point]:
        points: list[Point] = (self._read_if_there("curves.json") or {"points": []})["points"]
        return points

    def write_result(self, result: dict[str, Any]) -> None:
        """Written last: a training is finished once it has a result."""
        write_record(self.store, "result.json", "training", result)

    def read_result(self) -> dict[str, Any] | None:
        return self._read_if_there("result.json")

    def write_failure(self, rank: int, message: str, exit_status: int) -> None:
        failure = {"at": time.time(), "rank": rank, "message": message, "exit_status": exit_status}
        self._failures.write(f"rank-{rank}.json", json.dumps(failure).encode())

    def take_first_failure(self) -> dict[str, Any] | None:
        """The earliest failure, since the other ranks only fail for having lost that one. All are then cleared."""
        keys = [entry.key for entry in self._failures.walk() if entry.key.endswith(".json")]
        failures: list[dict[str, Any]] = [json.loads(self._failures.read(key)) for key in keys]
        for key in keys:
            self._failures.delete(key)
        return min(failures, key=lambda failure: failure["at"], default=None)

    def _read_if_there(self, key: str) -> dict[str, Any] | None:
        return read_record(self.store, key, "training") if self.store.exists(key) else None
