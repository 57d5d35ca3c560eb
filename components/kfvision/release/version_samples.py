"""What a version keeps of its data, so that a gate in any workspace can compare labels and find copies.

It holds hashes and class names: no path, no label in full and no pixels.
"""

import hashlib
import json
from collections.abc import Collection
from functools import lru_cache

import pyarrow as pa

from kfvision.datasets.manifest import Dataset
from kfvision.datasets.pictures import Picture, stored_pictures
from kfvision.release.bundle import Bundle
from kfvision.storage import Store
from kfvision.storage.formats import Damaged, read_table, write_table
from kfvision.tasks.protocol import Task
from kfvision.workspace import Workspace

SAMPLES = "samples.parquet"  # beside the bundle's files, in the MLflow model

_KIND = "version-samples"
_SCHEMA = pa.schema(
    [
        ("key", pa.binary(32)),
        ("label", pa.binary(8)),  # the start of its SHA-256
        ("classes", pa.large_string()),  # a sorted JSON list, with a name for each thing in the label
        ("split", pa.large_string()),
    ]
)


def samples_of(task: Task, dataset: Dataset) -> pa.Table:
    @lru_cache(maxsize=2**16)
    def describe(label: str) -> tuple[bytes, str]:
        return hashlib.sha256(label.encode()).digest()[:8], json.dumps(sorted(task.classes_in(json.loads(label))))

    labels = dataset.labels()
    hashes, classes = zip(*map(describe, labels["label"].to_pylist()), strict=True)
    return pa.table([labels["key"], hashes, classes, labels["split"]], schema=_SCHEMA)


def write_samples(store: Store, bundle: Bundle, dataset: Dataset) -> None:
    """A row for each sample of the dataset, and one with no label for each other that an ancestor trained on."""
    samples = samples_of(bundle.task, dataset)
    inherited = sorted(bundle.trained_keys().difference(samples["key"].to_pylist()))
    table = pa.concat_tables([samples, pa.Table.from_pylist([{"key": key} for key in inherited], _SCHEMA)])
    keys = table["key"].to_pylist()
    pictures = stored_pictures(dataset.workspace, set(keys), dataset.form.id)
    fingerprints = pa.array([pictures[key].fingerprint if key in pictures else None for key in keys], pa.binary())
    write_table(store, SAMPLES, _KIND, table.append_column("fingerprint", fingerprints))


def read_samples(bundle: Bundle, today: Dataset) -> pa.Table | None:
    """Those of the model's own dataset, as `samples_of` gives them. None if neither it nor this workspace has them."""
    if bundle.store.exists(SAMPLES):
        return read_table(bundle.store, SAMPLES, _KIND).select(_SCHEMA.names).drop_null()
    try:
        dataset = today.sibling(bundle.lineage["dataset_id"])
        return samples_of(bundle.task, dataset) if dataset else None
    except Damaged:  # only a prepare of that day's data could make it again
        return None


def pictures_of(bundle: Bundle, keys: Collection[bytes], workspace: Workspace | None) -> dict[bytes, Picture]:
    """These samples of the model: with pixels where the workspace has them, or else by their fingerprints alone."""
    pictures = stored_pictures(workspace, keys) if workspace and keys else {}
    if len(pictures) < len(keys) and bundle.store.exists(SAMPLES):
        kept = read_table(bundle.store, SAMPLES, _KIND)
        for key, fingerprint in zip(kept["key"].to_pylist(), kept["fingerprint"].to_pylist(), strict=True):
            if fingerprint and key in keys and key not in pictures:
                pictures[key] = Picture(fingerprint, lambda: None)
    return pictures
