"""Decides which files become samples, and lists the others with the reason."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kfvision.datasets.shards import Stored
from kfvision.datasets.snapshot import SnapshotFile
from kfvision.datasets.source import Label
from kfvision.datasets.splits import SPLITS, SplitRule
from kfvision.errors import printable


class Kept(NamedTuple):
    key: bytes
    label: Label
    split: str
    path: str


@dataclass
class Audit:
    quarantined: list[dict[str, str]] = field(default_factory=list)
    duplicates: list[dict[str, str]] = field(default_factory=list)
    leaks: list[dict[str, str]] = field(default_factory=list)
    conflicts: list[dict[str, Any]] = field(default_factory=list)


def select_samples(
    files: Sequence[SnapshotFile],
    pool: Mapping[bytes, Stored | str],
    rule: SplitRule,
    merge_labels: Callable[[Sequence[Label]], Label | None],
) -> tuple[list[Kept], Audit]:
    """The samples, sorted by key. Of exact copies one is kept, on the side furthest from training."""
    audit = Audit()
    copies: dict[bytes, list[Kept]] = defaultdict(list)
    for file, key, refusal in sorted(files, key=lambda file: file.file.entry.key):
        path, stored = printable(file.entry.key), pool[key] if key else refusal
        if key and isinstance(stored, Stored):
            copies[key].append(Kept(key, file.label, rule.split_of(key, file.given_split), path))
        else:
            audit.quarantined.append({"path": path, "reason": str(stored)})

    samples = []
    for key in sorted(copies):
        kept, *others = sorted(copies[key], key=lambda copy: -SPLITS.index(copy.split))
        label = merge_labels([copy.label for copy in (kept, *others)]) if others else kept.label
        if label is None:
            audit.conflicts.append({"paths": [copy.path for copy in copies[key]]})
        else:
            samples.append(kept._replace(label=label))
        for other in others:
            if other.split != kept.split:
                audit.leaks.append({"path": other.path, "same_as": kept.path})
            elif label is not None:
                audit.duplicates.append({"path": other.path, "same_as": kept.path})
    return samples, audit
