"""Deletes under the workspace's lock, and only files that it listed before it worked out what is needed."""

import logging
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.shard_reader import ShardReader
from kfvision.data.prepared.shards import (
    CATALOG,
    FEWEST_TO_MERGE,
    OUTDATED,
    Position,
    ShardWriter,
    Stored,
    mark_outdated,
    read_index,
)
from kfvision.errors import InputError, KfvisionError, printable
from kfvision.gc import kinds
from kfvision.gc.kinds import DAY_S, Inventory, Kind, storage_time
from kfvision.gc.needs import Needs, features_in_use, find_needs
from kfvision.gc.proofs import Folder, ignoring_bad_content
from kfvision.inference.predictions import OWNER
from kfvision.storage import open_store
from kfvision.storage.listing import check_are_gone
from kfvision.storage.parallel import read_each
from kfvision.storage.records import read_record
from kfvision.workspace import ALIVE, MARKER, Workspace

log = logging.getLogger(__name__)

_BY_AGE = (
    kinds.EVALUATIONS,
    kinds.VERDICTS,
    kinds.REPORTS,
    kinds.PREVIEWS,
    kinds.PAGES,
    kinds.PLANS,
    kinds.LOGS,
    kinds.RECIPES,
)
_WHOLE_MODEL = ("result.json", "bundle/bundle.json", "bundle/trained_keys.safetensors", "bundle/weights.safetensors")

_WORTH_REWRITING = 0.5  # the share of a shard's samples that is still read


@dataclass(frozen=True)
class KeptTraining:
    id: str
    name: str  # of its model
    bytes: int


@dataclass
class Collected:
    freed: dict[str, int] = field(default_factory=dict)  # bytes, by kind
    paths: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    unregistered: list[KeptTraining] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # why something stays that might have gone


def collect(workspace_uri: str, keep_days: float, dry_run: bool = False, trainings: Iterable[str] = ()) -> Collected:
    """`trainings` are finished, unregistered ones that are to go too, whatever their age."""
    store = open_store(workspace_uri)
    if not store.is_folder() or not store.exists(MARKER):  # a listing names a missing bucket
        raise InputError(f"{store.uri} is no kfvision workspace. Give the --workspace of your runs.")
    if not keep_days >= 0:
        raise InputError(f"--keep-days is {keep_days}. Give 0 or more.")
    read_record(store, MARKER, "workspace")
    workspace, keep_s = Workspace(store), keep_days * DAY_S
    if dry_run:  # taking the lock, and asking the storage for its time, would both write
        return _Collector(Inventory(workspace, time.time()), keep_s, None).run(set(trainings))
    with workspace.gc_lock() as check_is_held:
        return _Collector(Inventory(workspace, storage_time(workspace)), keep_s, check_is_held).run(set(trainings))


class _Collector:
    def __init__(self, inventory: Inventory, keep_s: float, check_is_held: Callable[[], None] | None) -> None:
        """Without the lock's check, it is a dry run."""
        self._inventory, self._keep_s, self._check_is_held = inventory, keep_s, check_is_held
        self._result = Collected()

    def run(self, named: set[str]) -> Collected:
        snapshots, trainings = self._inventory.results(kinds.SNAPSHOTS), self._inventory.results(kinds.TRAININGS)
        needs = find_needs(self._inventory.workspace, snapshots, trainings, self._keep_s, named)
        self._result.unfinished = needs.unfinished
        self._delete_old(kinds.SNAPSHOTS, snapshots, needs.snapshots)
        if needs.is_preparing:
            log.warning("A run is preparing its data, and may come to use anything here. Run gc again afterwards.")
            return self._result
        self._collect_trainings(trainings, needs, named)
        for uri in needs.unreadable:
            self._doubt(f"{uri} is damaged or missing, so all datasets, shards and weights stay.")
        if not needs.unreadable:
            self._delete_old(kinds.SOURCES, self._inventory.results(kinds.SOURCES), needs.sources)
            self._collect_data(needs)
        if needs.unfinished:
            log.warning("Some tidying waits for unfinished runs, such as %s.", needs.unfinished[0])
            return self._result
        if not needs.unreadable:
            self._collect_weights(needs)
            self._collect_features([folder for folder in trainings if folder.name in needs.trainings])
        self._collect_predictions(needs)
        for kind in _BY_AGE:
            self._delete_old(kind, self._inventory.results(kind), set())
        return self._result

    def _collect_trainings(self, trainings: list[Folder], needs: Needs, named: set[str]) -> None:
        for folder in trainings:
            if folder.name in named:
                self._delete(kinds.TRAININGS, folder, kinds.TRAININGS.ours(folder))
        self._delete_old(kinds.TRAININGS, trainings, needs.trainings | named)
        gone = {}
        for folder in trainings:
            if folder.name in needs.trainings - needs.checkpoints:
                gone[folder.name] = _spare_checkpoints(folder)
                self._delete(kinds.TRAININGS, folder, gone[folder.name], counted_as="checkpoints")
        for folder in needs.unregistered:
            size = sum(file.size for key, file in folder.files.items() if key not in gone.get(folder.name, ()))
            name = folder.text("job.json", "training", "recipe", "name") or ""
            self._result.unregistered.append(KeptTraining(folder.name, name, size))

    def _collect_data(self, needs: Needs) -> None:
        datasets, pools = self._inventory.results(kinds.DATASETS), self._inventory.results(kinds.POOLS)
        self._check_are_gone(needs.datasets - {folder.name for folder in datasets})
        readers, is_sure, may_rewrite = _Readers(), True, not needs.unfinished
        for folder in datasets:
            if folder.name not in needs.datasets and not (folder.age_s < self._keep_s and _is_dataset(folder)):
                continue
            may_rewrite &= not any(file.is_linked for file in folder.files.values())
            if not readers.add(folder, pools):
                is_sure = False
                self._doubt(f"The dataset {folder.store.uri} is damaged or lacks a shard, so all shards stay.")
        self._delete_old(kinds.DATASETS, datasets, needs.datasets)
        if not is_sure:
            return
        for pool in pools:
            sweep = _sweep_pool(pool, self._keep_s, readers, may_rewrite, dry_run=self._check_is_held is None)
            self._delete(kinds.POOLS, pool, sweep.keys, less_bytes=sweep.rewritten_bytes)

    def _check_are_gone(self, datasets: set[str]) -> None:
        """The shards of a needed dataset must not go because a listing has left it out."""
        names = (name for name in datasets if re.fullmatch(kinds.DATASETS.results, name))  # a tag may hold any text
        check_are_gone(self._inventory.workspace.store, (f"datasets/{name}/manifest.parquet" for name in names), ())

    def _collect_weights(self, needs: Needs) -> None:
        """Published weights stay: a closed site cannot fetch them again."""
        going = {}
        for folder in self._inventory.results(kinds.WEIGHT_COPIES):
            if f"copies/{folder.name}" not in needs.starting_weights and folder.age_s >= self._keep_s:
                going[f"copies/{folder.name}"] = folder, kinds.WEIGHT_COPIES.ours(folder)
        if not going:
            return
        for answer in self._inventory.results(kinds.RESOLVED_WEIGHTS):
            (key,) = answer.files
            if (answer.text(key, "starting-point", "key") or "").rpartition("/")[0] in going:
                self._delete(kinds.RESOLVED_WEIGHTS, answer, kinds.RESOLVED_WEIGHTS.ours(answer))
        for folder, keys in going.values():
            self._delete(kinds.WEIGHT_COPIES, folder, keys)

    def _collect_features(self, kept_trainings: list[Folder]) -> None:
        folders, (needed, unreadable) = self._inventory.results(kinds.FEATURES), features_in_use(kept_trainings)
        if not unreadable:
            self._delete_old(kinds.FEATURES, folders, needed)
        elif folders:
            self._doubt(f"{unreadable[0]} is damaged or missing, so all features stay.")

    def _collect_predictions(self, needs: Needs) -> None:
        """Those of every version stay, since a promotion or a rollback can make any of them the champion."""
        folders = self._inventory.results(kinds.PREDICTIONS)
        needed = {one.name for one in folders if one.text(OWNER, "predictions", "training_id") in needs.versions}
        self._delete_old(kinds.PREDICTIONS, folders, needed)

    def _doubt(self, message: str) -> None:
        self._result.doubts.append(printable(f"{message} Restore it, or delete its folder if you can do without it."))

    def _delete_old(self, kind: Kind, folders: list[Folder], needed: set[str]) -> None:
        for folder in folders:
            if folder.name not in needed and folder.age_s >= self._keep_s:
                self._delete(kind, folder, kind.ours(folder))

    def _delete(self, kind: Kind, folder: Folder, keys: list[str], counted_as: str = "", less_bytes: int = 0) -> None:
        if not keys:
            return
        name, size = counted_as or kind.path.partition("/")[0], sum(folder.files[key].size for key in keys)
        self._result.freed[name] = self._result.freed.get(name, 0) + size - less_bytes
        self._result.paths += [printable(folder.store.uri_of(key)) for key in keys]
        if self._check_is_held is None:
            return
        self._check_is_held()
        try:
            for _, together in groupby(sorted(keys, key=lambda key: kind.place_of(key) or 0), kind.place_of):
                read_each(folder.store, folder.store.delete, list(together))
        except OSError as error:
            raise KfvisionError(f"A file in {folder.store.uri} cannot be deleted: {error.strerror}.") from error
        if folder.store.is_local and kind.results:
            for parent in sorted({parent for key in keys for parent in Path(key).parents}, reverse=True):
                with suppress(OSError):  # it is not empty
                    folder.store.local_path(str(parent)).rmdir()


def _spare_checkpoints(training: Folder) -> list[str]:
    """Nothing unless its model is whole, since a checkpoint is all that could make the model again."""
    keys = kinds.TRAININGS.ours(training, [key for key in training.files if key.startswith("checkpoints/")])
    return keys if keys and all(kinds.TRAININGS.is_proven(training, key) for key in _WHOLE_MODEL) else []


def _is_dataset(folder: Folder) -> bool:
    """Whole or not."""
    keys = folder.files.keys() - {ALIVE}
    is_ours = any(folder.has_mark(ALIVE) or kinds.DATASETS.is_proven(folder, key) for key in keys)
    return is_ours and kinds.DATASETS.is_in_place(folder)


@dataclass
class _Readers:
    """The kept datasets, and what they read."""

    datasets: list[Dataset] = field(default_factory=list)
    offsets: dict[tuple[str, str], set[int]] = field(default_factory=lambda: defaultdict(set))  # by pool and shard

    def add(self, folder: Folder, pools: Sequence[Folder]) -> bool:
        """False if it cannot be read, or names a shard that is not there: a damaged name may stand for any shard."""
        with ignoring_bad_content():
            dataset = Dataset(folder.store)
            places = list(dataset.offsets())
            for place, offsets in places:
                self.offsets[place].update(offsets)
            self.datasets.append(dataset)
            files = {pool.name: pool.files for pool in pools}
            return all(shard in files[pool] for (pool, shard), _ in places)
        return False


class _Sweep(NamedTuple):
    keys: list[str]  # to delete
    rewritten_bytes: int


def _sweep_pool(pool: Folder, keep_s: float, readers: _Readers, may_rewrite: bool, dry_run: bool) -> _Sweep:
    """Finds the shards that no kept dataset reads, and rewrites those of which little is read.

    The manifests name the new shards before any old one goes.
    """
    is_read = any(name == pool.name for name, _ in readers.offsets)
    unread, sparse, rewritten_bytes = [], {}, 0
    for key, file in pool.files.items():
        if file.age_s < keep_s or key in (CATALOG, OUTDATED):
            continue
        stem = key.rpartition(".")[0]
        read = readers.offsets.get((pool.name, f"{stem}.tar"))
        if not read:
            if not (is_read and _holds_only_refusals(pool, key)) and not _waits_for_its_shard(pool, key, keep_s):
                unread.append(key)
        elif may_rewrite and key.endswith(".tar"):
            found = _few_that_are_read(pool, stem, read)
            if found:
                sparse[stem], share = found
                rewritten_bytes += int(file.size * share)
    keys = [*kinds.POOLS.ours(pool, unread), *(f"{stem}.{end}" for stem in sparse for end in ("tar", "parquet"))]
    if sparse and not dry_run:
        moves = _rewrite(pool, sparse)
        for dataset in readers.datasets:
            dataset.move_samples(pool.name, moves)
        # A shard is named by its content, so an earlier try that was killed may have written the very same one.
        new = {to.shard.removesuffix(".tar") for to in moves.values()}
        keys = [key for key in keys if key.rpartition(".")[0] not in new]
    indexes_left = len(sparse) + sum(key.endswith(".parquet") for key in pool.files.keys() - keys)
    if indexes_left < FEWEST_TO_MERGE:
        keys += kinds.POOLS.ours(pool, [key for key in (CATALOG, OUTDATED) if key in pool.files])
    if keys and CATALOG not in keys and not dry_run:
        mark_outdated(pool.store)
    return _Sweep(keys, rewritten_bytes)


def _holds_only_refusals(pool: Folder, key: str) -> bool:
    """Such an index has no shard, and spares the next run from decoding those files again."""
    with ignoring_bad_content():
        return key.endswith(".parquet") and kinds.POOLS.is_proven(pool, key) and not _stored_in(pool, key)
    return False


def _waits_for_its_shard(pool: Folder, key: str, keep_s: float) -> bool:
    shard = pool.files.get(key.removesuffix(".parquet") + ".tar")
    return shard is not None and shard.age_s < keep_s


def _few_that_are_read(pool: Folder, stem: str, read: set[int]) -> tuple[dict[bytes, Stored], float] | None:
    """With their share, if the shard is worth rewriting and all that is read of it is sound."""
    with ignoring_bad_content():
        held = _stored_in(pool, f"{stem}.parquet")
        kept = {key: one for key, one in held.items() if one.position.offset in read}
        if len(kept) != len(read) or len(kept) >= _WORTH_REWRITING * len(held):
            return None
        if len(kinds.POOLS.ours(pool, [f"{stem}.tar", f"{stem}.parquet"])) == 2:
            shard, positions = pool.store.read(f"{stem}.tar"), [one.position for one in kept.values()]
            if all(zlib.crc32(shard[at.offset : at.offset + at.length]) == at.crc32 for at in positions):
                return kept, len(kept) / len(held)
    return None


def _stored_in(pool: Folder, index_name: str) -> dict[bytes, Stored]:
    """Without the refusals."""
    return {key: one for key, one in read_index(pool.store, index_name).items() if isinstance(one, Stored)}


def _rewrite(pool: Folder, sparse: dict[str, dict[bytes, Stored]]) -> dict[tuple[str, int], Position]:
    """Gives the new positions, by the old shard and offset."""
    reader, done = ShardReader(pool.store, caches=False), set[bytes]()
    with ShardWriter(pool.store) as writer:
        for kept in sparse.values():
            fresh = {key: one for key, one in kept.items() if key not in done}
            done.update(fresh)
            for (key, one), (suffix, content) in zip(
                fresh.items(), reader.members([one.position for one in fresh.values()]), strict=True
            ):
                writer.add(key, suffix, content, one.sizes, one.fingerprint)
    new = {key: one for name in writer.written for key, one in _stored_in(pool, name).items()}
    return {one.position[:2]: new[key].position for kept in sparse.values() for key, one in kept.items()}
