"""Decides which files become samples, and lists the others with the reason."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kfvision.datasets.fingerprints import similar_pairs
from kfvision.datasets.settling import BadLabel, SettleLabel, Settler, SourceImage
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
    near_duplicates: list[dict[str, Any]] = field(default_factory=list)
    leaks: list[dict[str, Any]] = field(default_factory=list)
    conflicts: list[dict[str, Any]] = field(default_factory=list)
    annotations: dict[str, dict[str, Any]] = field(default_factory=dict)


def select_samples(
    files: Sequence[SnapshotFile],
    pool: Mapping[bytes, Stored | str],
    rule: SplitRule,
    merge_labels: Callable[[Sequence[Label]], Label | None],
    settle_label: SettleLabel,
) -> tuple[list[Kept], Audit]:
    """The samples, sorted by key. Of exact copies one is kept, on the side furthest from training."""
    audit = Audit()
    settler = Settler(settle_label, audit.annotations)
    copies: dict[bytes, list[Kept]] = defaultdict(list)
    for file, key, refusal in sorted(files, key=lambda file: file.file.entry.key):
        path, stored = printable(file.entry.key), pool[key] if key else refusal
        if not key or not isinstance(stored, Stored):
            audit.quarantined.append({"path": path, "reason": str(stored)})
        elif isinstance(label := settler.settle(file.label, _source_of(stored), path), BadLabel):
            audit.quarantined.append({"path": path, "reason": str(label)})
        else:
            copies[key].append(Kept(key, label, rule.split_of(key, file.given_split, file.group), path))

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
    _report_similar(samples, pool, audit)
    return samples, audit


def _report_similar(samples: Sequence[Kept], pool: Mapping[bytes, Stored | str], audit: Audit) -> None:
    """A likeness can be wrong, so they stay. Each is listed once, with the likeness that matters most."""
    marked = [
        (one, mark) for one in samples if isinstance(held := pool[one.key], Stored) and (mark := held.fingerprint)
    ]
    twins: dict[str, tuple[tuple[bool, bool], Kept, Kept]] = {}
    for pair in similar_pairs([mark for _, mark in marked]).tolist():
        first, second = sorted((marked[at][0] for at in pair), key=lambda one: (-SPLITS.index(one.split), one.path))
        gravity = first.split != second.split, first.label != second.label
        if second.path not in twins or gravity > twins[second.path][0]:
            twins[second.path] = gravity, first, second
    for path, ((is_leak, is_conflict), first, _) in sorted(twins.items()):
        audit.near_duplicates.append({"path": path, "same_as": first.path, "same_label": not is_conflict})
        if is_leak:
            audit.leaks.append({"path": path, "same_as": first.path, "near": True})


def _source_of(stored: Stored) -> SourceImage:
    return SourceImage(stored.sizes.source_height, stored.sizes.source_width, stored.sizes.orientation)
