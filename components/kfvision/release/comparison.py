"""Whether a challenger beats the champion, on the same test samples."""

from collections.abc import Set
from typing import NamedTuple

import pyarrow as pa

from kfvision.tasks.protocol import Task


class Decision(NamedTuple):
    promoted: bool
    reason: str


def compare(task: Task, challenger: pa.Table, champion: pa.Table, trained_keys: Set[bytes], version: int) -> Decision:
    """Samples that either model trained on would flatter it, and are left out."""
    shared = (set(challenger["key"].to_pylist()) & set(champion["key"].to_pylist())) - trained_keys
    if not shared:
        return Decision(
            False,
            f"It cannot be compared with the champion (version {version}): one of the two trained on every test "
            "sample. Add new test images, or set gate.policy=always.",
        )
    ours, theirs = (
        task.metrics(scores.filter([key in shared for key in scores["key"].to_pylist()]))[task.main_metric]
        for scores in (challenger, champion)
    )
    return Decision(
        bool(ours > theirs),
        f"{task.main_metric} is {ours:.4f}, {'better than' if ours > theirs else 'no better than'} the champion's "
        f"{theirs:.4f} (version {version}), on the same {len(shared)} test samples.",
    )
