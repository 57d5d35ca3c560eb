"""Decides which files become samples, and lists the others with the reason."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kfvision.data.duplicates.pictures import pictures_in
from kfvision.data.duplicates.search import copy_sets
from kfvision.data.labels.validation import BadLabel, LabelValidator, SourceImage, ValidateLabel
from kfvision.data.prepared.shards import Stored
from kfvision.data.prepared.snapshot import Snapshot, SnapshotFile
from kfvision.data.source.files import Label
from kfvision.data.source.index import source_id
from kfvision.data.source.splits import SPLITS, SplitRule
from kfvision.errors import printable
from kfvision.identity import content_id
from kfvision.storage.records import read_sound_record, write_record

_COPIES_REVISION = 1  # raise it when the same pictures give other copies


class KeptSample(NamedTuple):
    key: bytes
    label: Label
    split: str
    path: str
    group: str | None = None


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
    settle_label: ValidateLabel,
    copy_sets: Callable[[list[bytes]], list[list[bytes]]],
) -> tuple[list[KeptSample], Audit]:
    """The samples, sorted by key. Copies, and the files of a group, stay only on their side furthest from training.

    `copy_sets` tells which of some sorted keys are one picture in different files.
    """
    audit = Audit()
    validator = LabelValidator(settle_label, audit.annotations)
    copies: dict[bytes, list[KeptSample]] = defaultdict(list)
    for file, key, refusal in sorted(files, key=lambda file: file.file.entry.key):
        path, stored = printable(file.entry.key), pool[key] if key else refusal
        if not key or not isinstance(stored, Stored):
            audit.quarantined.append({"path": path, "reason": str(stored)})
            continue
        label = validator.validate(file.label, _source_of(stored), path)
        if isinstance(label, BadLabel):
            audit.quarantined.append({"path": path, "reason": str(label)})
        else:
            split = rule.split_of(key, file.given_split, file.group)
            copies[key].append(KeptSample(key, label, split, path, file.group or None))

    samples = []
    for key in sorted(copies):
        kept, *others = sorted(copies[key], key=_furthest_first)
        label = merge_labels([copy.label for copy in (kept, *others)]) if others else kept.label
        if label is None:
            audit.conflicts.append({"paths": [copy.path for copy in copies[key]]})
        else:
            # The group is part of the dataset's id, so it must not follow from the files' names.
            groups = [copy.group for copy in copies[key] if copy.split == kept.split and copy.group]
            samples.append(kept._replace(label=label, group=min(groups, default=None)))
        for other in others:
            if other.split != kept.split:
                audit.leaks.append({"path": other.path, "same_as": kept.path})
            elif label is not None:
                audit.duplicates.append({"path": other.path, "same_as": kept.path})

    by_key = {sample.key: sample for sample in samples}
    sets = [sorted((by_key[key] for key in keys), key=_furthest_first) for keys in copy_sets(list(by_key))]
    leaked = _leaks_of_groups(samples, (copy for key in by_key for copy in copies[key])) | _leaks_of_copies(sets)
    audit.leaks += sorted(leaked.values(), key=lambda leak: leak["path"])
    audit.near_duplicates = _near_duplicates(sets)
    return _group_test_copies([sample for sample in samples if sample.key not in leaked], sets), audit


class KnownCopies:
    """The copies that were last found in a source, so that a prepare of the same files decodes nothing."""

    def __init__(self, snapshot: Snapshot, pool: Mapping[bytes, Stored | str]) -> None:
        self._workspace, self._form, self._pool = snapshot.workspace, snapshot.form, pool
        self._store = self._workspace.source(source_id(snapshot.source_uri))
        # Recipes that read one source differently must not overwrite each other's record night after night.
        self._name = f"copies-{content_id(self._form.id, snapshot.recipe['task'], snapshot.recipe['data'])}.json"

    def sets_among(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        """The keys are sorted, and the record holds their places."""
        inputs = content_id(_COPIES_REVISION, self._form.id, hashlib.sha256(b"".join(keys)).hexdigest())
        record = read_sound_record(self._store, self._name, "known-copies")
        if record is None or record["inputs"] != inputs:
            record = {"inputs": inputs, "sets": self._search(keys)}
            write_record(self._store, self._name, "known-copies", record)
        return [[keys[at] for at in places] for places in record["sets"]]

    def _search(self, keys: Sequence[bytes]) -> list[list[int]]:
        places = {key: at for at, key in enumerate(keys)}
        held = {key: stored for key, stored in self._pool.items() if key in places and isinstance(stored, Stored)}
        sets = copy_sets(pictures_in(self._workspace.shards(self._form.id), held))
        return [[places[key] for key in one] for one in sets]


def _furthest_first(sample: KeptSample) -> tuple[int, str]:
    return -SPLITS.index(sample.split), sample.path


def _leaks_of_copies(sets: Iterable[Sequence[KeptSample]]) -> dict[bytes, dict[str, Any]]:
    return {
        other.key: {"path": other.path, "same_as": first.path, "near": True}
        for first, *others in sets
        for other in others
        if other.split != first.split
    }


def _leaks_of_groups(samples: Sequence[KeptSample], files: Iterable[KeptSample]) -> dict[bytes, dict[str, Any]]:
    """Only a split that the data gives can part a group."""
    furthest: dict[str, KeptSample] = {}
    for file in files:
        if file.group:
            furthest[file.group] = min(furthest.get(file.group, file), file, key=_furthest_first)
    return {
        sample.key: {"path": sample.path, "same_as": furthest[sample.group].path, "group": sample.group}
        for sample in samples
        if sample.group and sample.split != furthest[sample.group].split
    }


def _near_duplicates(sets: Iterable[Sequence[KeptSample]]) -> list[dict[str, Any]]:
    found = [
        {"path": other.path, "same_as": first.path, "same_label": other.label == first.label}
        for first, *others in sets
        for other in others
    ]
    return sorted(found, key=lambda one: str(one["path"]))


def _group_test_copies(samples: list[KeptSample], sets: Iterable[Sequence[KeptSample]]) -> list[KeptSample]:
    """They are one sample's worth of evidence. So the groups that they are in become one, under its first name."""
    in_test = ([copy for copy in copies if copy.split == "test"] for copies in sets)
    pairs = [(copies[0], other) for copies in in_test for other in copies[1:]]
    if not pairs:
        return samples
    from scipy.cluster.hierarchy import DisjointSet  # slow to load

    grouped = {copy.key for pair in pairs for copy in pair}
    linked = DisjointSet(_group_or_own(copy) for pair in pairs for copy in pair)
    for pair in pairs:
        linked.merge(*map(_group_or_own, pair))
    names = {}
    for subset in linked.subsets():
        names.update(dict.fromkeys(subset, min(subset)))
    return [
        sample._replace(group=names[_group_or_own(sample)])
        if sample.key in grouped or sample.group in names
        else sample
        for sample in samples
    ]


def _group_or_own(sample: KeptSample) -> str:
    return sample.group or f"copies of {sample.key.hex()[:20]}"


def _source_of(stored: Stored) -> SourceImage:
    return SourceImage(stored.sizes.source_height, stored.sizes.source_width, stored.sizes.orientation)
