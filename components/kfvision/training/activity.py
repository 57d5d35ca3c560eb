"""What a worker is doing now. Its heartbeats carry this, so that a hang can be found and named."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# The phases that other code looks for. Each phase completes the sentence "Worker 3 hung while ...".
STARTING = "starting"
WAITING = "waiting for the others"
BACKWARD = "in the backward pass"
VALIDATING = "validating"
FEATURES = "computing features"
SAVING = "saving a checkpoint"


@dataclass
class Activity:
    phase: str = STARTING
    beats: int = 0  # it rises for as long as there is progress

    def enter(self, phase: str) -> None:
        self.phase = phase
        self.beats += 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        before = self.phase
        self.enter(WAITING)
        yield
        self.enter(before)
