"""Nights on which a few new pictures come and are prepared: for real, or simulated in a fraction of the time."""

import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from helpers import encoded, prepared, texture, tiny_task, write_files
from kfvision.data.prepared.shard_reader import ShardReader
from kfvision.data.prepared.shards import ShardWriter, read_index
from kfvision.identity import content_id, sample_key
from kfvision.storage import open_store


@cache
def picture(number):
    return encoded(texture(number, 48, 48))


@dataclass(frozen=True)
class Nights:
    """Night 0 brings the `first` pictures, and each later one `each` more."""

    first: int
    each: int
    keeps_all: bool  # or else as many of the oldest go

    def new_on(self, night):
        end = self.first + night * self.each
        return _files(range(end - self.each if night else 0, end))

    def data_on(self, night):
        return _files(range(0 if self.keeps_all else night * self.each, self.first + night * self.each))

    def change(self, data, night):
        store = open_store(str(data))
        for key in self.data_on(night - 1).keys() - self.data_on(night).keys() if night else ():
            store.delete(key)
        for key, content in self.new_on(night).items():
            store.write(key, content)

    def live(self, data, workspace, night):
        self.change(data, night)
        return prepared(tiny_task(), data, workspace)

    def simulate(self, data, workspace, count):
        """Leaves the folders as after `count` nights, but for the catalogs and the source's index.

        The next real night adds those. The shards and their indexes are the real ones. Each night's snapshot,
        dataset and preview is a copy of the first's.
        """
        with tempfile.TemporaryDirectory() as scratch:
            everything = {key: content for night in range(count) for key, content in self.new_on(night).items()}
            prepared(tiny_task(), write_files(Path(scratch, "data"), everything), Path(scratch, "ws"))
            self.live(Path(scratch, "first"), workspace, 0)
            shutil.rmtree(workspace / "sources")
            for pool in Path(scratch, "ws/shards").iterdir():
                self._store_by_night(pool, workspace / "shards" / pool.name, count)
        kinds = "snapshots", "datasets", "previews"
        (snapshot,), (dataset,), (preview,) = (list((workspace / kind).iterdir()) for kind in kinds)
        for night in range(1, count):
            shutil.copytree(snapshot, snapshot.with_name(f"20200101T000000-{night:08x}"))
            shutil.copytree(dataset, dataset.with_name(content_id(night)))
            shutil.copytree(preview, preview.with_name(content_id(night)))
        write_files(data, self.data_on(count - 1))

    def _store_by_night(self, all_at_once, pool, count):
        store, members = open_store(str(all_at_once)), {}
        for index in all_at_once.glob("*.parquet"):
            held = read_index(store, index.name)
            contents = ShardReader(store, caches=False).members([one.position for one in held.values()])
            for (key, one), (suffix, content) in zip(held.items(), contents, strict=True):
                members[key] = key, suffix, content, one.sizes, one.fingerprint
        for night in range(1, count):
            with ShardWriter(open_store(str(pool))) as writer:
                for _, content in sorted(self.new_on(night).items()):
                    if member := members.get(sample_key(content)):
                        writer.add(*member)


def _files(numbers):
    return {f"{number % 2}/{number:06}.png": picture(number) for number in numbers}
