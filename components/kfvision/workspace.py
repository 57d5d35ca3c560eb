"""Where each kind of result lives."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from kfvision.errors import InputError, KfvisionError
from kfvision.storage import Store, open_store
from kfvision.storage.records import read_sound_record, write_record

log = logging.getLogger(__name__)

MARKER = ".kfvision-workspace.json"
# Empty files, which tell gc by their times what is in use.
ALIVE, ENDED = "alive", "ended"


def mark_in_use(result: Store) -> None:
    result.write(ALIVE, b"")


def end_run(snapshot_uri: str) -> None:
    """No later step will need this snapshot or its dataset."""
    with suppress(KfvisionError):
        open_store(snapshot_uri).write(ENDED, b"")


class Workspace:
    def __init__(self, store: Store) -> None:
        self.store = store

    @classmethod
    def create(cls, uri: str) -> "Workspace":
        """Open the workspace at `uri`, making it if need be."""
        store = open_store(uri)
        if store.exists(MARKER) and read_sound_record(store, MARKER, "workspace") is not None:
            return cls(store)
        try:
            write_record(store, MARKER, "workspace", {})
        except KfvisionError as error:
            if not store.is_local:
                raise
            raise InputError(f"{error} Choose a writable folder as the workspace.") from error
        return cls(store)

    @classmethod
    def holding(cls, result: Store) -> "Workspace":
        """The workspace of a snapshot, dataset or other result, so that steps need only pass the result's URI."""
        store = result.parent().parent()
        if not store.exists(MARKER):
            raise InputError(f"{result.uri} is not in a kfvision workspace. Pass the output of the step before.")
        return cls(store)

    def claim(self, result: Store) -> None:
        """Call this before looking at what the result builds on. Then gc has either seen the claim, or finished."""
        mark_in_use(result)
        with self.gc_lock():
            pass

    def gc_lock(self) -> AbstractContextManager[Callable[[], None]]:
        return self.store.lock("gc.lock", on_wait=lambda: log.info("Waiting for the workspace's lock."))

    def example(self, name: str) -> Store:
        return self.store.child(f"examples/{name}")

    def source(self, source_id: str) -> Store:
        return self.store.child(f"sources/{source_id}")

    def snapshot(self, snapshot_id: str) -> Store:
        return self.store.child(f"snapshots/{snapshot_id}")

    def shards(self, pool_id: str) -> Store:
        return self.store.child(f"shards/{pool_id}")

    def dataset(self, dataset_id: str) -> Store:
        return self.store.child(f"datasets/{dataset_id}")

    def weights(self) -> Store:
        return self.store.child("weights")

    def features(self, features_id: str) -> Store:
        return self.store.child(f"features/{features_id}")

    def recipes(self) -> Store:
        return self.store.child("recipes")

    def training(self, training_id: str) -> Store:
        return self.store.child(f"trainings/{training_id}")

    def imported(self, import_id: str) -> Store:
        return self.store.child(f"imports/{import_id}")

    def predictions(self, predictions_id: str) -> Store:
        return self.store.child(f"predictions/{predictions_id}")

    def plan(self, plan_id: str) -> Store:
        return self.store.child(f"plans/{plan_id}")

    def evaluation(self, evaluation_id: str) -> Store:
        return self.store.child(f"evaluations/{evaluation_id}")

    def verdict(self, verdict_id: str) -> Store:
        return self.store.child(f"verdicts/{verdict_id}")

    def retraining(self) -> Store:
        return self.store.child("retraining")

    def report(self, report_id: str) -> Store:
        return self.store.child(f"reports/{report_id}")

    def preview(self, preview_id: str) -> Store:
        return self.store.child(f"previews/{preview_id}")

    def page(self, page_id: str) -> Store:
        return self.store.child(f"pages/{page_id}")

    def mlflow(self) -> Store:
        return self.store.child("mlflow")

    def logs(self) -> Store:
        return self.store.child("logs")
