"""What has changed in the data since an earlier version's, as a whole and class by class."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from kfvision.data.duplicates.pictures import stored_pictures
from kfvision.data.duplicates.search import find_copies
from kfvision.data.prepared.manifest import Dataset
from kfvision.inference.bundle import Bundle
from kfvision.inference.leakage import pictures_of, read_samples, samples_of


class Changes(NamedTuple):
    added: int = 0
    removed: int = 0
    relabelled: int = 0
    moved: int = 0  # to another split
    shared_tests: int = 0  # in today's test split, and anywhere in the earlier dataset
    relabelled_tests: int = 0


@dataclass
class ClassChanges:
    before: Counter[str] = field(default_factory=Counter)  # by split
    now: Counter[str] = field(default_factory=Counter)
    shared: int = 0  # the samples that had this class, and are still there
    relabelled: int = 0  # those of them that no longer have it
    gone: int = 0  # the samples that had this class, and are not found


class DataChanges(NamedTuple):
    counts: Changes
    shared: int  # in any split
    classes: dict[str, ClassChanges]


class _Row(NamedTuple):
    label: bytes
    classes: tuple[str, ...]
    split: str


def changes_since(earlier: Bundle, dataset: Dataset) -> DataChanges | None:
    """None if the earlier labels are not to be had. A file that was saved again is the sample that it was."""
    kept = read_samples(earlier, dataset)
    if kept is None:
        return None
    before, now = _rows(kept), _rows(samples_of(earlier.task, dataset))
    earlier_key = {key: key for key in now.keys() & before.keys()}
    gone, new = before.keys() - now.keys(), now.keys() - before.keys()
    if gone and new:
        newcomers = stored_pictures(dataset.workspace, new, dataset.form.id)
        copies = find_copies(newcomers, pictures_of(earlier, gone, dataset.workspace)).confirmed
        earlier_key |= {key: _most_alike(now[key], twins, before) for key, twins in copies.items()}

    classes: dict[str, ClassChanges] = defaultdict(ClassChanges)
    for row in before.values():
        for name in row.classes:
            classes[name].before[row.split] += 1
    for row in now.values():
        for name in row.classes:
            classes[name].now[row.split] += 1

    tally: Counter[str] = Counter()
    for key, old_key in earlier_key.items():
        was, row = before[old_key], now[key]
        # A copy may be of another size, which changes the positions in its label.
        is_relabelled = was.label != row.label if key == old_key else was.classes != row.classes
        tally["relabelled"] += is_relabelled
        tally["moved"] += not is_relabelled and was.split != row.split
        tally["shared_tests"] += row.split == "test"
        tally["relabelled_tests"] += row.split == "test" and is_relabelled
        for name in set(was.classes):
            classes[name].shared += 1
            classes[name].relabelled += name not in row.classes
    removed = before.keys() - earlier_key.values()
    for key in removed:
        for name in set(before[key].classes):
            classes[name].gone += 1
    counts = Changes(added=len(now) - len(earlier_key), removed=len(removed), **tally)
    return DataChanges(counts, len(earlier_key), dict(sorted(classes.items())))


def _most_alike(row: _Row, twins: list[bytes], before: dict[bytes, _Row]) -> bytes:
    return min(twins, key=lambda twin: (before[twin].classes != row.classes, twin))


def _rows(samples: pa.Table) -> dict[bytes, _Row]:
    names = lru_cache(maxsize=2**16)(lambda text: tuple(json.loads(text)))
    columns = (samples[name].to_pylist() for name in ("key", "label", "classes", "split"))
    return {key: _Row(label, names(classes), split) for key, label, classes, split in zip(*columns, strict=True)}
