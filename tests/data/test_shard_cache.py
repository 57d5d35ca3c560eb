"""Training from a workspace in MinIO, through a cache that is smaller than the dataset."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from batch_loading import stored_files
from helpers import SMALL_NET, prepared, tiny_task, train_here, wait_for, write_shapes
from kfvision.data.prepared import shards
from kfvision.data.prepared.shard_reader import ShardReader


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_SAMPLES", 30)


def shard_bytes(dataset):
    return sum(entry.size for entry in dataset.workspace.shards(dataset.form.id).walk() if entry.key.endswith(".tar"))


def cached_bytes(tmp_path):
    return sum(path.stat().st_size for path in tmp_path.glob("cache/shards/*"))


def is_for_whole_shard(request):
    """A sample never begins where its shard does."""
    return (
        request.method == "GET" and ".tar" in request.path and request.headers.get("Range", "").startswith("bytes=0-")
    )


def test_a_grown_a_fresh_and_a_remote_workspace_train_the_same_weights(s3_root, proxy, tmp_path, monkeypatch):
    task, data = tiny_task(SMALL_NET, "train.epochs=2"), write_shapes(tmp_path / "data", 70, first_seed=30)
    prepared(task, data, tmp_path / "grown")
    shutil.move(data / "red/31.png", data / "blue/relabelled.png")
    (data / "green/40.png").unlink()
    write_shapes(data, 30)
    grown, fresh, remote = (
        prepared(task, data, place)[0] for place in (tmp_path / "grown", tmp_path / "fresh", s3_root)
    )
    monkeypatch.setenv("KFVISION_CACHE_GB", str(shard_bytes(remote) / 4 / 2**30))
    results = [train_here(task, dataset).folder.read_result() for dataset in (grown, fresh, remote)]
    assert len({result["weights_sha256"] for result in results}) == 1
    assert shard_bytes(remote) / 8 < cached_bytes(tmp_path) <= shard_bytes(remote) / 4


@pytest.mark.parametrize(("share", "most_later"), [(0, 1), (0.25, 0.85), (1, 0)])
def test_three_workers_keep_to_the_limit_and_fetch_little_twice(
    s3_root, proxy, tmp_path, monkeypatch, share, most_later
):
    monkeypatch.setattr(shards, "_SHARD_SAMPLES", 60)  # so that all shards arrive at once
    task, data = tiny_task("data.test_share=0.01", "data.val_share=0"), write_shapes(tmp_path / "data", 100)
    dataset, local = prepared(task, data, s3_root)[0], prepared(task, data, tmp_path / "ws")[0].split("train")
    total = shard_bytes(dataset)
    monkeypatch.setenv("KFVISION_CACHE_GB", str((total * share + 1) / 2**30))
    split = dataset.split("train")
    readers = [ShardReader(split.pool, readers=3) for _ in range(3)]

    def read_share(rank):
        numbers = range(rank, len(local), 3)
        assert stored_files(split, split.rows(numbers), readers[rank]) == stored_files(local, local.rows(numbers))

    for most in (1.2, most_later):
        proxy.received.clear()
        with ThreadPoolExecutor(3) as workers:
            list(workers.map(read_share, range(3)))
        assert sum(size for _, size in proxy.received) <= most * total
        assert cached_bytes(tmp_path) <= total * share
    whole = [one.path for one in proxy.requests if is_for_whole_shard(one)]
    assert len(whole) == len(set(whole)) == len(list(tmp_path.glob("cache/shards/*.tar")))


def test_reading_starts_before_any_shard_has_come_and_a_damaged_copy_is_dropped(s3_root, proxy, shapes, tmp_path):
    split, may_pass = prepared(tiny_task(), shapes, s3_root)[0].split("train"), threading.Event()

    def hold_back_whole_shards(request):
        if is_for_whole_shard(request):
            may_pass.wait(60)

    proxy.rule = hold_back_whole_shards
    first = stored_files(split, split.rows([0]))
    assert not list(tmp_path.glob("cache/shards/*.tar"))
    may_pass.set()
    (cached,) = wait_for(lambda: list(tmp_path.glob("cache/shards/*.tar")), 20)
    cached.write_bytes(bytes(cached.stat().st_size))
    assert stored_files(split, split.rows([0])) == first and not cached.exists()


def test_no_reader_waits_for_a_shard_whose_turn_has_not_come(s3_root, proxy, shapes):
    split, may_pass = prepared(tiny_task(), shapes, s3_root)[0].split("train"), threading.Event()
    first, *rows = split.rows(range(len(split)))
    others = [row for row in rows if row.position.shard != first.position.shard]
    reader, has_passed = ShardReader(split.pool, readers=32), []  # each of so many fetches one shard at a time
    proxy.rule = lambda request: has_passed.append(may_pass.wait(60)) if is_for_whole_shard(request) else None
    assert len(stored_files(split, [first, *others], reader)) > 10 and not has_passed
    may_pass.set()
