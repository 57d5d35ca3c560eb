"""A training's folder in the workspace: its job, starting weights, settings, status and result."""

import hashlib
import math
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from kfvision.inference.bundle import FILES, TRAINED_KEYS, WEIGHTS
from kfvision.storage import Store
from kfvision.storage.records import Damaged, damaged, read_record, read_sound_record, write_record
from kfvision.training.checkpoint_files import saved_steps
from kfvision.workspace import Workspace

STEP, VALIDATION = "step", "validation"
Limits = dict[str, int]  # the most samples that a worker takes at a time, in those two
COPIES = "copies/"  # the folder of the workspace's weights that holds those of files, bundles and checkpoints

_COPIED_FILES = {
    "file": (WEIGHTS,),
    "bundle": FILES,
    "checkpoint": (WEIGHTS, TRAINED_KEYS),
    "resume": (WEIGHTS, TRAINED_KEYS),
}


@dataclass(frozen=True)
class StartingWeights:
    kind: Literal["published", "file", "bundle", "checkpoint", "resume"]
    key: str  # in the workspace's weights
    sha256: str
    source: str  # for a person


@dataclass(frozen=True)
class Job:
    """What the workers are to do."""

    id: str
    recipe: dict[str, Any]  # with its model section resolved
    dataset_id: str
    start: StartingWeights | None
    code_sha256: str | None  # of the user's own code
    steps: int
    leaked_val: list[int] = field(default_factory=list)  # the rows of val that the starting weights have met

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Job":
        return replace(cls(**record), start=record["start"] and StartingWeights(**record["start"]))


class TrainingFolder:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.bundle = store.child("bundle")
        self.checkpoints = store.child("checkpoints")
        self.curves = store.child("curves")
        self.ranks = store.child("ranks")  # a heartbeat for each worker
        self.status_interval_s = 0.5 if store.is_local else 2.0  # a bucket charges for each request

    @property
    def workspace(self) -> Workspace:
        return Workspace.holding(self.store)

    def write_job(self, job: Job) -> None:
        write_record(self.store, "job.json", "training", asdict(job))

    def read_job(self) -> Job:
        record = read_record(self.store, "job.json", "training")
        try:
            return Job.from_json(record)
        except (KeyError, TypeError) as error:  # in a file from before checksums
            raise damaged(self.store.uri_of("job.json"), "training") from error

    def write_auto_settings(self, choices: dict[str, Any]) -> None:
        write_record(self.store, "choices.json", "training", choices)

    def read_auto_settings(self) -> dict[str, Any] | None:
        return self._read_if_there("choices.json")

    def write_limits(self, limits: Limits) -> None:
        write_record(self.store, "limits.json", "training", limits)

    def read_limits(self) -> Limits:
        """The most samples that a worker takes at a time. There are none until memory has run out."""
        return self._read_if_there("limits.json") or {}

    def delete_limits(self) -> None:
        self.store.delete("limits.json")

    def write_status(self, state: str, step: int, steps: int, **more: Any) -> None:
        status = {"state": state, "step": step, "steps": steps, "updated_at": time.time(), **more}
        write_record(self.store, "status.json", "training", status)

    def has_stepped(self) -> bool:
        """In the latest attempt, as far as the status tells."""
        status = self.read_status() or {}
        return bool(status.get("step", 0) > status.get("resumed_from_step", math.inf))

    def read_status(self) -> dict[str, Any] | None:
        return self._read_if_there("status.json")

    def has_stopped(self) -> bool:
        """Whether the workers ended in agreement, with their last step saved."""
        return (self.read_status() or {}).get("state") == "stopped"

    def last_saved_step(self) -> int:
        """With no checkpoint of its own, a training may have resumed from another's."""
        resumed_from: int = (self.read_status() or {}).get("resumed_from_step", 0)
        return max(saved_steps(self.checkpoints), default=resumed_from)

    def set_state(self, state: str) -> None:
        self.write_status(state, (self.read_status() or {"step": 0})["step"], self.read_job().steps)

    def write_result(self, result: dict[str, Any]) -> None:
        """Written last: a training is finished once it has a result."""
        write_record(self.store, "result.json", "training", result)

    def read_result(self) -> dict[str, Any] | None:
        return self._read_if_there("result.json")

    def has_result(self) -> bool:
        """Sound or not."""
        return self.store.exists("result.json")

    def delete_result(self) -> None:
        self.store.delete("result.json")

    def _read_if_there(self, key: str) -> dict[str, Any] | None:
        """A damaged one counts as missing, and so is written again."""
        return read_sound_record(self.store, key, "training") if self.store.exists(key) else None


def sha256_of_copy(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()


def is_whole(start: StartingWeights, weights: Store) -> bool:
    """Whether their files still have the hash that is in the training's id."""
    try:
        if start.key.startswith(COPIES):
            folder = weights.child(start.key).parent()
            return sha256_of_copy(map(folder.read, _COPIED_FILES[start.kind])) == start.sha256
        return hashlib.sha256(weights.read(start.key)).hexdigest() == start.sha256
    except OSError:
        return False


def check_is_whole(start: StartingWeights, weights: Store) -> None:
    if not is_whole(start, weights):
        raise Damaged(
            f"The starting weights {weights.uri_of(start.key)} are damaged or missing. "
            f"Run the same command again: it takes them anew from {start.source}."
        )
