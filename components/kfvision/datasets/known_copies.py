"""A snapshot's record keeps the copies that were found, so that a prepare of the same files decodes nothing."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from kfvision.datasets.pictures import pictures_in
from kfvision.datasets.shards import Stored
from kfvision.datasets.snapshot import Snapshot
from kfvision.identity import content_id
from kfvision.storage.formats import read_sound_record

_REVISION = 1  # raise it when the same pictures give other copies
_RECENT_SNAPSHOTS = 32


class KnownCopies:
    def __init__(self, snapshot: Snapshot, pool: Mapping[bytes, Stored | str]) -> None:
        self._workspace, self._form, self._pool = snapshot.workspace, snapshot.form, pool
        self.record: dict[str, Any] = {}  # for the snapshot's run.json

    def sets_among(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        """The keys are sorted, and the record holds their places."""
        inputs = content_id(_REVISION, self._form.id, hashlib.sha256(b"".join(keys)).hexdigest())
        self.record = self._earlier(inputs) or {"inputs": inputs, "sets": self._search(keys)}
        return [[keys[at] for at in places] for places in self.record["sets"]]

    def _earlier(self, inputs: str) -> dict[str, Any] | None:
        snapshots = self._workspace.store.child("snapshots")
        names = sorted((entry.key for entry in snapshots.walk() if entry.key.endswith("/run.json")), reverse=True)
        for name in names[:_RECENT_SNAPSHOTS]:
            record: dict[str, Any] = (read_sound_record(snapshots, name, "snapshot") or {}).get("copies", {})
            if record.get("inputs") == inputs:
                return record
        return None

    def _search(self, keys: Sequence[bytes]) -> list[list[int]]:
        from kfvision.datasets.copies import copy_sets  # SciPy is slow to load

        held = {key: stored for key in keys if isinstance(stored := self._pool[key], Stored)}
        places = {key: at for at, key in enumerate(keys)}
        sets = copy_sets(pictures_in(self._workspace.shards(self._form.id), held))
        return [[places[key] for key in one] for one in sets]
