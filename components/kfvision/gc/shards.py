"""Finds the shards that no kept dataset reads, and rewrites those of which little is read."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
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
from kfvision.gc.kinds import POOLS
from kfvision.gc.proofs import Folder, ignoring_bad_content

_WORTH_REWRITING = 0.5  # the share of a shard's samples that is still read


@dataclass
class Readers:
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


class Sweep(NamedTuple):
    keys: list[str]  # to delete
    rewritten_bytes: int


def sweep_pool(pool: Folder, keep_s: float, readers: Readers, may_rewrite: bool, dry_run: bool) -> Sweep:
    """The manifests name the new shards before any old one goes."""
    is_read = any(name == pool.name for name, _ in readers.offsets)
    unread, sparse, rewritten_bytes = [], {}, 0
    for key in (key for key, file in pool.files.items() if file.age_s >= keep_s and key not in (CATALOG, OUTDATED)):
        stem = key.rpartition(".")[0]
        read = readers.offsets.get((pool.name, f"{stem}.tar"))
        if not read:
            if not (is_read and _holds_only_refusals(pool, key)) and not _waits_for_its_shard(pool, key, keep_s):
                unread.append(key)
        elif may_rewrite and key.endswith(".tar") and (found := _few_that_are_read(pool, stem, read)):
            sparse[stem], share = found
            rewritten_bytes += int(pool.files[key].size * share)
    keys = [*POOLS.ours(pool, unread), *(f"{stem}.{end}" for stem in sparse for end in ("tar", "parquet"))]
    if sparse and not dry_run:
        moves = _rewrite(pool, sparse)
        for dataset in readers.datasets:
            dataset.move_samples(pool.name, moves)
        # A shard is named by its content, so an earlier try that was killed may have written the very same one.
        new = {to.shard.removesuffix(".tar") for to in moves.values()}
        keys = [key for key in keys if key.rpartition(".")[0] not in new]
    indexes_left = len(sparse) + sum(key.endswith(".parquet") for key in pool.files.keys() - keys)
    if indexes_left < FEWEST_TO_MERGE:
        keys += POOLS.ours(pool, [key for key in (CATALOG, OUTDATED) if key in pool.files])
    if keys and CATALOG not in keys and not dry_run:
        mark_outdated(pool.store)
    return Sweep(keys, rewritten_bytes)


def _holds_only_refusals(pool: Folder, key: str) -> bool:
    """Such an index has no shard, and spares the next run from decoding those files again."""
    with ignoring_bad_content():
        return key.endswith(".parquet") and POOLS.is_proven(pool, key) and not _stored_in(pool, key)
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
        if len(POOLS.ours(pool, [f"{stem}.tar", f"{stem}.parquet"])) == 2:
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
