"""Deletes under the workspace's lock, and only files that it listed before it worked out what is needed."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from kfvision import progress
from kfvision.datasets.manifest import Dataset
from kfvision.errors import InputError
from kfvision.gc.inventory import DAY_S, Inventory, Item
from kfvision.gc.needs import Needs, find_needs
from kfvision.gc.shards import read_offsets, sweep_pool
from kfvision.storage import open_store
from kfvision.storage.formats import read_record
from kfvision.storage.parallel import read_each
from kfvision.workspace import MARKER, Workspace

_BY_AGE = ("evaluations", "verdicts", "reports", "logs", "recipes")
_FINISHING_RECORDS = ("result.json", "dataset.json", "scores.json", "archive.json")


@dataclass
class Collected:
    freed: dict[str, int] = field(default_factory=dict)  # bytes, by kind
    unfinished: list[str] = field(default_factory=list)


def collect(workspace_uri: str, keep_days: float, dry_run: bool = False) -> Collected:
    store = open_store(workspace_uri)
    if not store.is_folder() or not store.exists(MARKER):  # a listing names a missing bucket
        raise InputError(f"{store.uri} is no kfvision workspace. Give the --workspace of your runs.")
    if not keep_days >= 0:
        raise InputError(f"--keep-days is {keep_days}. Give 0 or more.")
    read_record(store, MARKER, "workspace")
    workspace = Workspace(store)
    with workspace.gc_lock() as check_is_held:
        return _Collector(Inventory(workspace), keep_days * DAY_S, dry_run, check_is_held).run()


class _Collector:
    def __init__(self, inventory: Inventory, keep_s: float, dry_run: bool, check_is_held: Callable[[], None]) -> None:
        self._inventory, self._keep_s, self._dry_run, self._check_is_held = inventory, keep_s, dry_run, check_is_held
        self._result = Collected()

    def run(self) -> Collected:
        snapshots, trainings = self._inventory.items("snapshots"), self._inventory.items("trainings")
        needs = find_needs(self._inventory.workspace, snapshots, trainings, self._keep_s)
        self._result.unfinished = needs.unfinished
        self._delete_old("snapshots", snapshots, needs.snapshots)
        if needs.is_preparing:
            progress.note("A run is preparing its data, and may come to use anything here. Run gc again afterwards.")
            return self._result
        self._delete_old("trainings", trainings, needs.trainings)
        for item in trainings:
            if item.name in needs.trainings - needs.checkpoints and item.has("result.json"):
                self._delete("checkpoints", item, [key for key in item.files if "/checkpoints/" in key])
        self._delete_old("sources", self._inventory.items("sources"), needs.sources)
        self._collect_data(needs)
        if needs.unfinished:
            progress.note(f"Some tidying waits for unfinished runs, such as {needs.unfinished[0]}.")
            return self._result
        self._collect_weights(needs)
        for kind in _BY_AGE:
            self._delete_old(kind, self._inventory.items(kind), set())
        return self._result

    def _collect_data(self, needs: Needs) -> None:
        items = self._inventory.items("datasets")
        kept = [item for item in items if item.name in needs.datasets or item.age_s < self._keep_s]
        datasets = [Dataset(item.store) for item in kept if item.has("dataset.json")]
        offsets = read_offsets(datasets)
        self._delete_old("datasets", items, needs.datasets)
        for pool in self._inventory.items("shards"):
            old = [key for key, file in pool.files.items() if self._inventory.age_s(file) >= self._keep_s]
            sweep = sweep_pool(pool, old, offsets, None if needs.unfinished else datasets, self._dry_run)
            self._delete("shards", pool, sweep.keys, less_bytes=sweep.rewritten_bytes)

    def _collect_weights(self, needs: Needs) -> None:
        """Published weights stay: a closed site cannot fetch them again."""
        copies = self._inventory.items("weights/copies")
        kept = {
            item.name for item in copies if f"copies/{item.name}" in needs.starting_weights or item.age_s < self._keep_s
        }
        going = tuple(f"copies/{item.name}/" for item in copies if item.name not in kept)
        for item in self._inventory.items("weights/resolved") if going else ():
            record = read_record(item.parent, item.name, "starting-point") if item.name.endswith(".json") else {}
            if str(record.get("key")).startswith(going):
                self._delete("weights", item, item.files)
        self._delete_old("weights", copies, kept)

    def _delete_old(self, kind: str, items: list[Item], needed: set[str]) -> None:
        for item in items:
            if item.name not in needed and item.age_s >= self._keep_s:
                self._delete(kind, item, item.files)

    def _delete(self, kind: str, item: Item, keys: Iterable[str], less_bytes: int = 0) -> None:
        """What marks a result as finished goes first, so that a killed gc leaves none that seems whole."""
        if not (keys := list(keys)):
            return
        self._result.freed[kind] = (
            self._result.freed.get(kind, 0) + sum(item.files[key].size for key in keys) - less_bytes
        )
        if self._dry_run:
            return
        self._check_is_held()
        for are_records in (True, False):
            read_each(
                item.parent,
                item.parent.delete,
                [key for key in keys if key.endswith(_FINISHING_RECORDS) == are_records],
            )
        if item.parent.is_local:
            for folder in sorted({parent for key in keys for parent in Path(key).parents[:-1]}, reverse=True):
                with suppress(OSError):
                    item.parent.local_path(str(folder)).rmdir()
