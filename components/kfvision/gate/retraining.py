"""Whether the data has changed enough to train again."""

from collections import defaultdict
from typing import Any

import pyarrow.compute as pc

from kfvision.data.prepared.manifest import Dataset
from kfvision.data.prepared.shards import Catalog
from kfvision.identity import content_id
from kfvision.recipe.schema import Recipe
from kfvision.storage.records import Damaged, read_record, write_record


def remember_dataset(recipe: Recipe, dataset: Dataset) -> None:
    """Changes count from here, whether or not the model was promoted."""
    write_record(dataset.workspace.retraining(), _key(recipe), "retraining", {"dataset": dataset.id})


def weigh_changes(recipe: Recipe, dataset: Dataset) -> dict[str, Any] | None:
    """With `skipped`, the run goes on with the earlier dataset, and so finds all its work done."""
    store, least = dataset.workspace.retraining(), recipe.retrain.min_changed
    if least == 1 or not store.exists(_key(recipe)):
        return None
    try:
        earlier = dataset.sibling(read_record(store, _key(recipe), "retraining")["dataset"])
        if earlier is None or earlier.form != dataset.form:
            return None
        changed = _count_changes(earlier, dataset)
    except Damaged:  # this run trains, and changes count from it
        return None
    if 0 < changed < least and not _has_its_samples(earlier):
        return None
    return {"changed": changed, "min_changed": least, "skipped": changed < least, "earlier_dataset": earlier.id}


def _count_changes(old: Dataset, new: Dataset) -> int:
    """The samples that were added, removed, relabelled or moved to another split."""
    if old.id == new.id:
        return 0
    before, now = (dataset.labels().select(["key", "label", "split"]) for dataset in (old, new))
    both = now.join(before, "key", join_type="inner", right_suffix="_before")
    differs = (pc.field("label") != pc.field("label_before")) | (pc.field("split") != pc.field("split_before"))
    return len(now) + len(before) - 2 * len(both) + len(both.filter(differs))


def _has_its_samples(dataset: Dataset) -> bool:
    """Prepare stores damaged samples anew only for the dataset of today's data."""
    by_pool: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for (pool, shard), offsets in dataset.offsets():
        by_pool[pool][shard] = offsets
    samples = sum(dataset.split_sizes.values())
    return all(Catalog(dataset.workspace.shards(pool), samples).holds(read) for pool, read in by_pool.items())


def _key(recipe: Recipe) -> str:
    return f"{content_id(recipe.name, recipe.result_keys(), recipe.model.pretrained, recipe.retrain.start)}.json"
