"""A run clears away files of its own as it goes. It takes no file of a user's with them."""

import io
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import SMALL_NET, prepared, read_files, tiny_task, train_here, wait_for, write_files, write_shapes
from kfvision.data.prepared.shard_reader import ShardCache
from kfvision.launch.heartbeat import Heartbeat, clear_heartbeats, read_heartbeats, write_heartbeat
from kfvision.steps.commit import commit
from kfvision.steps.prepare import prepare
from kfvision.steps.snapshot import snapshot
from kfvision.storage import open_store


def users_table():
    pq.write_table(pa.table({"mine": [1]}), file := io.BytesIO())
    return file.getvalue()


def test_prepare_leaves_them_in_a_snapshot_a_sources_index_and_a_pool(tmp_path):
    photos, workspace = write_shapes(tmp_path / "photos", 30), tmp_path / "ws"
    prepared(tiny_task(), photos, workspace)
    (index,) = workspace.glob("sources/*/*.parquet")
    folder = index.parent.relative_to(workspace)
    theirs = {f"{folder}/{name}.parquet": users_table() for name in ("mine", "a" * 32)}
    theirs |= {f"{folder}/backup.parquet": index.read_bytes()}
    theirs |= {"shards/originals/prime.suspect": b"", f"shards/originals/{'a' * 20}.suspect": b"mine"}
    write_files(workspace, theirs)
    for path in photos.glob("*/[12]?.png"):  # so that the index is mostly stale, and is rewritten
        path.unlink()
    listed = snapshot(tiny_task(), str(write_shapes(photos, 1, 50)), str(workspace), for_training=False)
    folder = os.path.relpath(listed.uri, workspace)
    theirs |= {f"{folder}/{name}.parquet": users_table() for name in ("mine", "read-7", "more/unchanged")}
    write_files(workspace, {key: content for key, content in theirs.items() if key.startswith(folder)})
    prepare(*listed.parts)
    commit(listed.uri)
    assert theirs.items() <= read_files(workspace).items()
    assert not index.exists() and not (workspace / folder / "unchanged.parquet").exists()


def test_a_training_leaves_them_among_its_checkpoints_curves_and_reports(new_dataset):
    task, dataset = tiny_task(SMALL_NET, "train.max_steps=4", "checkpoint.keep=1"), new_dataset()
    folder = train_here(task, dataset, stop_after=1).folder
    path = folder.store.local_path("")
    (first,) = path.glob("checkpoints/*")
    names = "best.safetensors", "step-1.safetensors", f"old/{first.name}"
    theirs = {f"checkpoints/{name}": first.read_bytes() for name in names}
    theirs |= {"curves/plot.json": b"{}", "ranks/mine.json": b"{}", "ranks/notes.txt": b"1"}
    write_files(path, theirs | {(draft := f"checkpoints/.{'a' * 32}.partial"): b""})
    write_heartbeat(folder, Heartbeat(0, 1, 0, "ended", 1))
    clear_heartbeats(folder)
    assert train_here(task, dataset).folder.read_result()["resumed_from_step"] == 1
    assert theirs.items() <= read_files(path).items()
    assert not first.exists() and not (path / draft).exists() and not read_heartbeats(folder)


@pytest.mark.parametrize("gigabytes", ["0", "0.000001"])
def test_the_shard_cache_leaves_them_when_it_makes_room(tmp_path, monkeypatch, gigabytes):
    theirs = {"mine.tar": bytes(2000), "notes.draft": b"1"}
    cached = write_files(tmp_path / "cache/shards", theirs | {(unused := f"{'a' * 20}.tar"): bytes(1000)})
    for path in cached.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setenv("KFVISION_CACHE", str(cached.parent))
    monkeypatch.setenv("KFVISION_CACHE_GB", gigabytes)
    ShardCache(open_store(str(write_files(tmp_path / "pool", {"1.tar": bytes(1000)})))).find("1.tar")
    wait_for(lambda: not (cached / unused).exists(), 20)
    assert theirs == {name: (cached / name).read_bytes() for name in theirs}
