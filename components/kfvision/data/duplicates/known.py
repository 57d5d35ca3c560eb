"""The copies that were last found in a source, so that a prepare of the same files decodes nothing."""

import hashlib
from collections.abc import Mapping, Sequence

from kfvision.data.duplicates.pictures import pictures_in
from kfvision.data.prepared.shards import Stored
from kfvision.data.prepared.snapshot import Snapshot
from kfvision.data.source.index import source_id
from kfvision.identity import content_id
from kfvision.storage.records import read_sound_record, write_record

_KIND = "known-copies"
_REVISION = 1  # raise it when the same pictures give other copies


class KnownCopies:
    def __init__(self, snapshot: Snapshot, pool: Mapping[bytes, Stored | str]) -> None:
        self._workspace, self._form, self._pool = snapshot.workspace, snapshot.form, pool
        self._store = self._workspace.source(source_id(snapshot.source_uri))
        # Recipes that read one source differently must not overwrite each other's record night after night.
        self._name = f"copies-{content_id(self._form.id, snapshot.recipe['task'], snapshot.recipe['data'])}.json"

    def sets_among(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        """The keys are sorted, and the record holds their places."""
        inputs = content_id(_REVISION, self._form.id, hashlib.sha256(b"".join(keys)).hexdigest())
        record = read_sound_record(self._store, self._name, _KIND)
        if record is None or record["inputs"] != inputs:
            record = {"inputs": inputs, "sets": self._search(keys)}
            write_record(self._store, self._name, _KIND, record)
        return [[keys[at] for at in places] for places in record["sets"]]

    def _search(self, keys: Sequence[bytes]) -> list[list[int]]:
        from kfvision.data.duplicates.search import copy_sets  # SciPy is slow to load

        held = {key: stored for key in keys if isinstance(stored := self._pool[key], Stored)}
        places = {key: at for at, key in enumerate(keys)}
        sets = copy_sets(pictures_in(self._workspace.shards(self._form.id), held))
        return [[places[key] for key in one] for one in sets]
