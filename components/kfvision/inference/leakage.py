"""Which of the samples that a model is scored on it has met in training. They would flatter it.

A version keeps a table of its samples, so that a gate in any workspace can compare labels and find copies. The table
holds hashes and class names: no path, no label in full and no pixels.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence, Set
from functools import lru_cache, partial
from typing import NamedTuple

import pyarrow as pa

from kfvision.data.duplicates.pictures import FingerprintedPicture, stored_pictures
from kfvision.data.duplicates.search import find_copies
from kfvision.data.prepared.manifest import Dataset
from kfvision.inference.bundle import Bundle
from kfvision.storage import Store
from kfvision.storage.records import Damaged, read_sound_record, read_table, write_table
from kfvision.tasks.protocol import Task
from kfvision.workspace import MARKER, Workspace

SAMPLES = "samples.parquet"  # beside the bundle's files, in the MLflow model
FINGERPRINTS = "fingerprints.parquet"  # beside a workspace's copy of a bundle that trainings start from

_KIND = "version-samples"
_SCHEMA = pa.schema(
    [
        ("key", pa.binary(32)),
        ("label", pa.binary(8)),  # the start of its SHA-256
        ("classes", pa.large_string()),  # a sorted JSON list, with a name for each thing in the label
        ("split", pa.large_string()),
    ]
)


class Leaked(NamedTuple):
    trained_on: Set[bytes]  # by the model or an ancestor: the very file, or a confirmed copy
    unconfirmed: Set[bytes]  # like a training picture whose pixels are not at hand


def leaked_among(
    bundle: Bundle,
    group_of: Mapping[bytes, Hashable],
    pictures: Mapping[bytes, FingerprintedPicture],
    workspace: Workspace | None,
) -> Leaked:
    """`group_of` has each sample's group, or else its own key."""
    return _leaked(bundle.trained_keys(), partial(pictures_of, bundle, workspace=workspace), group_of, pictures)


def leaked_in(bundle: Bundle, dataset: Dataset, split: str) -> Leaked:
    return leaked_among(bundle, *_split(dataset, split), dataset.workspace)


def leaked_in_val(inherited: Set[bytes], copy_sha256: str, dataset: Dataset) -> list[int]:
    """The rows of val that a training's starting weights have met. `inherited` is what those were trained on."""
    group_of, pictures = _split(dataset, "val")
    find = partial(inherited_pictures, copy_sha256, workspace=dataset.workspace, prefer=dataset.form.id)
    leaked = _leaked(inherited, find, group_of, pictures)
    return [row for row, key in enumerate(group_of) if key in leaked.trained_on or key in leaked.unconfirmed]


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
    pictures = pictures_of(bundle, set(keys), dataset.workspace, dataset.form.id)
    write_table(store, SAMPLES, _KIND, table.append_column("fingerprint", _fingerprints(keys, pictures)))


def hand_down_fingerprints(ancestor: Bundle, workspace: Workspace, copy_sha256: str) -> None:
    """The models that start from it must know its training pictures, whose pixels may be in another workspace."""
    store = _copy_folder(workspace, copy_sha256)
    if store.exists(FINGERPRINTS):
        return
    keys = sorted(ancestor.trained_keys())
    pictures = pictures_of(ancestor, set(keys), home_of(ancestor, workspace.store))
    table = pa.table({"key": pa.array(keys, pa.binary(32)), "fingerprint": _fingerprints(keys, pictures)})
    write_table(store, FINGERPRINTS, _KIND, table)


def read_samples(bundle: Bundle, today: Dataset | None) -> pa.Table | None:
    """Those of the model's own dataset, as `samples_of` gives them. None if neither it nor this workspace has them."""
    if bundle.store.exists(SAMPLES):
        return read_table(bundle.store, SAMPLES, _KIND).select(_SCHEMA.names).drop_null()
    try:
        dataset = today.sibling(bundle.lineage["dataset_id"]) if today else None
        return samples_of(bundle.task, dataset) if dataset else None
    except Damaged:  # only a prepare of that day's data could make it again
        return None


def home_of(bundle: Bundle, otherwise: Store | None) -> Workspace | None:
    """The workspace that may hold the model's training pictures: the one that it lies in, or else the given one."""
    stores = [otherwise] if otherwise else []
    if bundle.store.uri.endswith(f"/trainings/{bundle.lineage.get('training_id')}/bundle"):
        stores.insert(0, bundle.store.parent().parent().parent())
    return next((Workspace(store) for store in stores if store.exists(MARKER)), None)


def dataset_of(bundle: Bundle, otherwise: Store | None) -> Dataset | None:
    """The one that the model was trained on, if its home has it."""
    home, own_id = home_of(bundle, otherwise), bundle.lineage.get("dataset_id")
    store = home.dataset(own_id) if home and own_id else None
    return Dataset(store) if store and store.exists("dataset.json") else None


def pictures_of(
    bundle: Bundle, keys: Collection[bytes], workspace: Workspace | None, prefer: str | None = None
) -> dict[bytes, FingerprintedPicture]:
    """These samples of the model: with pixels where the workspace has them, or else by their fingerprints alone."""
    if workspace and not prefer and (own := bundle.lineage.get("dataset_id")):
        prefer = (read_sound_record(workspace.dataset(own), "dataset.json", "dataset") or {}).get("pool")
    if bundle.store.exists(SAMPLES):
        return _pictures(keys, workspace, prefer, bundle.store, SAMPLES)
    start = bundle.lineage.get("starting_weights")
    if workspace and start:
        return inherited_pictures(start["sha256"], keys, workspace, prefer)
    return stored_pictures(workspace, keys, prefer) if workspace else {}


def inherited_pictures(
    copy_sha256: str, keys: Collection[bytes], workspace: Workspace, prefer: str | None = None
) -> dict[bytes, FingerprintedPicture]:
    """Likewise, with the fingerprints that these starting weights handed down."""
    return _pictures(keys, workspace, prefer, _copy_folder(workspace, copy_sha256), FINGERPRINTS)


def _pictures(
    keys: Collection[bytes], workspace: Workspace | None, prefer: str | None, store: Store, table: str
) -> dict[bytes, FingerprintedPicture]:
    pictures = stored_pictures(workspace, keys, prefer) if workspace and keys else {}
    if len(pictures) < len(keys) and store.exists(table):
        kept = read_table(store, table, _KIND)
        for key, fingerprint in zip(kept["key"].to_pylist(), kept["fingerprint"].to_pylist(), strict=True):
            if fingerprint and key in keys and key not in pictures:
                pictures[key] = FingerprintedPicture(fingerprint, lambda: None)
    return pictures


def _copy_folder(workspace: Workspace, sha256: str) -> Store:
    return workspace.weights().child(f"copies/{sha256}")


def _fingerprints(keys: Sequence[bytes], pictures: Mapping[bytes, FingerprintedPicture]) -> pa.Array:
    return pa.array([pictures[key].fingerprint if key in pictures else None for key in keys], pa.binary())


def _split(dataset: Dataset, name: str) -> tuple[dict[bytes, Hashable], dict[bytes, FingerprintedPicture]]:
    """The groups and the pictures of its samples, in the order of its rows."""
    labels = dataset.labels()
    rows = zip(*(labels[column].to_pylist() for column in ("key", "split", "group")), strict=True)
    group_of = {key: group or key for key, split, group in rows if split == name}
    return group_of, stored_pictures(dataset.workspace, group_of.keys(), dataset.form.id)


def _leaked(
    trained: Set[bytes],
    find_pictures: Callable[[Set[bytes]], dict[bytes, FingerprintedPicture]],
    group_of: Mapping[bytes, Hashable],
    pictures: Mapping[bytes, FingerprintedPicture],
) -> Leaked:
    """A group of which it trained on one sample is not new to it."""
    same = {key for key in group_of if key in trained}
    others = {key: picture for key, picture in pictures.items() if key not in same}
    at_hand = {key: pictures[key] for key in same if key in pictures}
    copies = find_copies(others, find_pictures(trained - at_hand.keys()) | at_hand)
    met = {group_of[key] for key in same | copies.confirmed.keys() if key in group_of}
    trained_on = {key for key, group in group_of.items() if group in met}
    return Leaked(trained_on, copies.unconfirmed - trained_on)
