"""Where a run's time went."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from kfvision.datasets.snapshot import Snapshot
from kfvision.storage.formats import read_record
from kfvision.training.curves import Point


def where_time_went(
    snapshot: Snapshot | None,
    training: Mapping[str, Any],
    batch_size: int,
    curves: Sequence[Point],
    later_steps: Mapping[str, float],
) -> dict[str, float]:
    """In seconds. A result that was reused counts with the time that it took to make."""
    stepping = training["steps"] * batch_size / max(training["samples_per_second"], 0.05)
    waiting = stepping * statistics.fmean([one["data_wait_share"] for one in curves if "data_wait_share" in one] or [0])
    times = {"Training steps": stepping - waiting, "Waiting for data in them": waiting, **later_steps}
    if snapshot is None:
        return times
    prepared_at = read_record(snapshot.store, "run.json", "snapshot")["prepared_at"]
    rest = max(0, time.time() - prepared_at - sum(times.values()))
    preparing = max(0, prepared_at - snapshot.started_at)
    return {"Listing and preparing": preparing, **times, "Queueing, starting, validating, saving": rest}
