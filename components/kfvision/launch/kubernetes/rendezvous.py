"""The rendezvous of a job's pods: the launcher orders who takes part in an attempt, and each pod reports its end.

Both are files in the training's `cluster/`, so a pod needs no rights.
"""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from kfvision.storage import Store
from kfvision.storage.records import read_sound_record, write_record

RENDEZVOUS_PORT = 29400


class WorkerPod(NamedTuple):
    address: str  # first, since torchrun ranks nodes by it
    name: str
    uid: str
    restarts: int


@dataclass(frozen=True)
class Order:
    attempt: int = 0
    members: tuple[WorkerPod, ...] = ()  # sorted
    stop_within_s: float | None = None
    beat: str = ""  # the launcher's heartbeat: it changes for as long as a launcher lives


class Rendezvous:
    def __init__(self, training: Store) -> None:
        self._store, self._ends = training.child("cluster"), training.child("cluster/ended")

    def write(self, order: Order) -> None:
        write_record(self._store, "order.json", "training", asdict(order))

    def read(self) -> Order:
        record = read_sound_record(self._store, "order.json", "training")
        if record is None:  # a launcher writes it again every few seconds
            return Order()
        members = tuple(WorkerPod(*member) for member in record.pop("members"))
        return Order(**record, members=members)

    def report_end(self, attempt: int, uid: str) -> None:
        self._ends.write(f"{attempt}/{uid}", b"")

    def ended(self, attempt: int) -> set[str]:
        """The uids of the pods whose workers have ended."""
        return {entry.key for entry in self._ends.child(str(attempt)).walk()}
