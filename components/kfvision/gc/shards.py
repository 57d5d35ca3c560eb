"""Deletes shards that no kept dataset reads, and rewrites those of which little is read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kfvision.datasets.manifest import Dataset
from kfvision.datasets.shards import Position, ShardReader, ShardWriter, Stored, read_index
from kfvision.gc.inventory import Item

_WORTH_REWRITING = 0.5  # the share of a shard's samples that is still read


class Sweep(NamedTuple):
    keys: list[str]  # to delete, in the pool's parent
    rewritten_bytes: int


def read_offsets(datasets: Sequence[Dataset]) -> dict[tuple[str, str], set[int]]:
    """By pool and shard."""
    offsets = defaultdict(set)
    for dataset in datasets:
        for place, some in dataset.offsets():
            offsets[place].update(some)
    return offsets


def sweep_pool(
    pool: Item,
    old_keys: Sequence[str],
    offsets: dict[tuple[str, str], set[int]],
    datasets: Sequence[Dataset] | None,
    dry_run: bool,
) -> Sweep:
    """Without `datasets`, nothing is rewritten. Their manifests name the new shards before any old one goes."""
    is_read = any(name == pool.name for name, _ in offsets)
    keys, sparse, rewritten_bytes = [], {}, 0
    for key in sorted(old_keys):
        stem = key.partition("/")[2].rpartition(".")[0]
        read = offsets.get((pool.name, f"{stem}.tar"))
        holds_only_refusals = key.endswith(".parquet") and not pool.has(f"{stem}.tar")
        if not read and not (is_read and holds_only_refusals):
            keys.append(key)
        elif read and datasets and key.endswith(".tar") and pool.has(f"{stem}.parquet"):
            held = _stored_in(pool, f"{stem}.parquet")
            if len(read) < _WORTH_REWRITING * len(held):
                sparse[stem] = {sample: one for sample, one in held.items() if one.position.offset in read}
                rewritten_bytes += pool.files[key].size * len(read) // len(held)
    if sparse and datasets and not dry_run:
        moves = _rewrite(pool, sparse)
        for dataset in datasets:
            dataset.move_samples(pool.name, moves)
        # A shard is named by its content, so an earlier try that was killed may have written the very same one.
        new = {f"{pool.name}/{to.shard.removesuffix('.tar')}" for to in moves.values()}
        keys = [key for key in keys if key.rpartition(".")[0] not in new]
        sparse = {stem: kept for stem, kept in sparse.items() if f"{pool.name}/{stem}" not in new}
    return Sweep(
        [*keys, *(f"{pool.name}/{stem}.{end}" for stem in sparse for end in ("parquet", "tar"))], rewritten_bytes
    )


def _stored_in(pool: Item, index_name: str) -> dict[bytes, Stored]:
    """Without the refusals."""
    return {key: one for key, one in read_index(pool.store, index_name).items() if isinstance(one, Stored)}


def _rewrite(pool: Item, sparse: dict[str, dict[bytes, Stored]]) -> dict[tuple[str, int], Position]:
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
