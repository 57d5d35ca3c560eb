"""The loading processes, their reads ahead, and what a run says of its wait for data."""

import gc
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import Connection
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from batch_loading import CPU, step_inputs, stored_files
from helpers import SMALL_NET, curve, start_run, tiny_task, wait_for
from kfvision.data.loading import processes as loading_processes
from kfvision.data.loading.feed import Feed, Loading
from kfvision.data.loading.processes import is_lost_process, read_ahead
from kfvision.data.prepared import shard_reader
from kfvision.data.prepared.shard_reader import ShardCache, ShardReader
from kfvision.errors import InputError
from kfvision.storage import folder as mounts
from kfvision.storage.folder import FolderStore
from kfvision.system import machine
from kfvision.training.loop import train
from kfvision.training.outcome import write_outcome
from kfvision_pipelines.cli import summary


@pytest.fixture
def run(new_dataset):
    return start_run(tiny_task(SMALL_NET), new_dataset())


@pytest.fixture
def on_a_network_volume(monkeypatch, tmp_path):
    """The workspace is, and the cache is not."""
    monkeypatch.setattr(shard_reader, "is_across_network", lambda folder: folder != str(tmp_path / "cache/shards"))
    monkeypatch.setenv("KFVISION_CACHE", str(tmp_path / "cache"))


def before_each_read(monkeypatch, pool, action):
    read = FolderStore.read_range

    def read_range(store, *place):
        if store.uri == pool.uri:
            action()
        return read(store, *place)

    monkeypatch.setattr(FolderStore, "read_range", read_range)


def test_any_number_of_processes_gives_the_same_weights_and_scores_and_none_is_left(new_dataset):
    task = tiny_task(SMALL_NET, "train.epochs=2", "mix.mixup_alpha=1", "train.precise_bn_batches=2", "ema.decay=0.9")
    results, before = [], set(multiprocessing.active_children())
    for processes in (0, 3):
        run = start_run(task, new_dataset())
        run.loading = replace(run.loading, processes=processes)
        train(run, lambda: False)
        results.append((write_outcome(run)["weights_sha256"], [one["metrics"] for one in run.history.validations]))
    assert results[0] == results[1] and len(results[0][1]) > 1
    assert set(multiprocessing.active_children()) <= before


def test_misses_of_several_steps_are_under_way_at_once(run, on_a_network_volume, monkeypatch):
    monkeypatch.setenv("KFVISION_CACHE_GB", "0")
    split, steps = run.train_split, [run.step_plan(step) for step in (1, 2, 3)]
    expected = [stored_files(split, [row for row, _ in piece.planned]) for (piece,) in steps]
    reads = read_ahead(split, ShardReader(split.pool), [run.step_plan(4), *steps])
    next(reads).wait()
    before_each_read(monkeypatch, split.pool, threading.Barrier(sum(map(len, expected)), timeout=20).wait)
    assert [[image.file for image in step.wait()[0]] for step in reads] == expected


def test_a_network_volume_is_cached_and_then_read_inline(run, on_a_network_volume, monkeypatch):
    split = run.train_split
    reader, rows = ShardReader(split.pool), split.rows(range(len(split)))
    expected = stored_files(split, rows, reader)
    wait_for(lambda: all(reader.cache.find(row.position.shard) for row in rows), 20)
    shutil.rmtree(split.pool.uri)
    readings = [reader.start(row.position) for row in rows]
    assert [one.result() for one in readings] == expected and not any(one.is_remote for one in readings)


@pytest.mark.parametrize("is_bucket", [False, True])
def test_a_cache_on_a_network_volume_is_never_read_inline(run, on_a_network_volume, monkeypatch, tmp_path, is_bucket):
    monkeypatch.setattr(shard_reader, "is_across_network", lambda _: True)
    monkeypatch.setattr(run.train_split.pool, "is_local", not is_bucket)
    reader, (row,) = ShardReader(run.train_split.pool), run.train_split.rows([0])
    wait_for(lambda: reader.cache.find(row.position.shard) or reader.cache.is_full, 20)
    assert reader.start(row.position).is_remote and bool(list(tmp_path.glob("cache/shards/*.tar"))) == is_bucket


def test_a_cache_that_cannot_be_written_counts_as_full(run, on_a_network_volume, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    reader = ShardReader(run.train_split.pool)
    assert all(stored_files(run.train_split, reader=reader))
    wait_for(lambda: reader.cache.is_full, 20)


MOUNTS = r"""/dev/vda / ext4 rw 0 0
server:/all /mnt/my\040data nfs4 rw 0 0
/dev/vdb /mnt/my\040data/scratch xfs rw 0 0
/dev/vdc /work ext4 rw 0 0
bucket /work fuse.gcsfuse rw 0 0
"""


@pytest.mark.parametrize(
    ("folder", "is_far"),
    [
        ("/mnt", False),
        ("/mnt/my data/ws", True),
        ("/mnt/my data2", False),
        ("/mnt/my data/scratch/a", False),
        ("/work", True),
    ],
)
def test_a_network_volume_is_known_by_its_mount(folder, is_far, tmp_path, monkeypatch):
    (tmp_path / "mounts").write_text(MOUNTS)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.setattr(mounts, "_MOUNTS", tmp_path / "mounts")
    assert mounts.is_across_network(folder) == mounts.is_across_network(str(tmp_path / "link")) == is_far


@pytest.mark.parametrize(
    ("limit", "total", "free", "most"),
    [("", 1000, 600, 500), ("", 1000, 50, 20), ("", 1000, 10, 8), ("30", 1000, 600, 30), ("700", 1000, 600, 598)],
)
def test_the_cache_takes_what_the_disk_has_room_for(limit, total, free, most, tmp_path, monkeypatch):
    """In GiB."""
    monkeypatch.setenv("KFVISION_CACHE", str(tmp_path))
    monkeypatch.setenv("KFVISION_CACHE_GB", limit)
    monkeypatch.setattr(
        shard_reader.shutil, "disk_usage", lambda _: SimpleNamespace(total=total << 30, free=free << 30)
    )
    (tmp_path / "shards").mkdir()
    cache = ShardCache(FolderStore(tmp_path / "pool"))
    assert cache._make_room(most << 30) and not cache._make_room((most << 30) + 1)


@pytest.mark.parametrize("error", [InputError("a bad label"), KeyError("a fault in a user's plan")])
def test_an_error_in_a_process_reaches_the_worker_as_it_is(run, error):
    def plan(step):
        raise error

    with pytest.raises(type(error)) as raised, closing(Feed(run.train_split, plan, [1], run.loading)) as feed:
        list(feed)
    assert raised.value.args == error.args


def test_a_process_outlives_a_strangers_signal_and_its_death_may_pass(run):
    before = set(multiprocessing.active_children())
    with closing(Feed(run.train_split, run.step_plan, range(1, 99), run.loading)) as feed, closing(iter(feed)) as steps:
        next(steps)
        (process,) = set(multiprocessing.active_children()) - before
        assert os.system(f"kill -TERM {process.pid}") == 0
        assert len([next(steps) for _ in range(10)]) == 10
        with pytest.raises(RuntimeError) as raised:
            os.kill(process.pid, signal.SIGKILL)
            list(steps)
    assert is_lost_process(raised.value)


def test_a_process_that_is_killed_while_it_sends_does_not_hang_its_worker(run, monkeypatch):
    def send_a_part(connection, *_):
        os.write(connection.fileno(), (1000).to_bytes(4) + b"too few")
        os.kill(os.getpid(), signal.SIGKILL)

    def plan(step):
        Connection._send = send_a_part  # in the loading process alone
        return run.step_plan(step)

    monkeypatch.setattr("kfvision.data.loading.feed._LEAVING_S", 0.1)
    with pytest.raises(RuntimeError) as raised, closing(Feed(run.train_split, plan, [1], run.loading)) as feed:
        list(feed)
    assert is_lost_process(raised.value)


def test_a_process_never_frees_its_workers_garbage(run, tmp_path):
    class Garbage:
        def __del__(self):
            (tmp_path / f"freed-by-{os.getpid()}").touch()

    def plan(step):
        gc.collect()
        return run.step_plan(step)

    def collect_if_allowed(_):  # the first thing that DataLoader does in a process
        if gc.isenabled():
            gc.collect()

    garbage = Garbage()
    garbage.itself = garbage
    gc.collect()  # it is old now, so only a full collection finds it
    del garbage
    with patch("torch.manual_seed", collect_if_allowed), closing(Feed(run.train_split, plan, [1], run.loading)) as feed:
        assert len(list(feed)) == 1
    gc.collect()
    assert [path.name for path in tmp_path.glob("freed-by-*")] == [f"freed-by-{os.getpid()}"]


def test_batches_take_a_pipe_when_shared_memory_is_full(run, monkeypatch):
    def refuse(_):
        raise RuntimeError("unable to allocate shared memory(shm) for file: No space left on device")

    monkeypatch.setattr(loading_processes, "_SHARED_FROM_BYTES", 0)
    (([shared], _),) = step_inputs(run, [1])
    monkeypatch.setattr(torch.Tensor, "share_memory_", refuse)
    (([piped], _),) = step_inputs(run, [1])
    assert shared.images.is_shared() and not piped.images.is_shared() and torch.equal(shared.images, piped.images)


def test_the_loading_thread_leaves_the_step_its_cores(run):
    before, counts = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        plan = lambda step: counts.append(torch.get_num_threads()) or run.step_plan(step)  # noqa: E731
        for _ in Feed(run.train_split, plan, [1], replace(run.loading, processes=0)):
            counts.append(torch.get_num_threads())
    finally:
        torch.set_num_threads(before)
    assert counts == [1, 2]


@pytest.mark.parametrize(
    ("loader", "device", "processes"), [("torch", "cuda", 11), ("dali", "cuda", 4), ("torch", "cpu", 2)]
)
def test_each_worker_loads_on_its_share_of_the_cores(loader, device, processes, monkeypatch):
    monkeypatch.setattr("kfvision.data.loading.feed.usable_cores", lambda: 96)
    loading = Loading.for_worker(loader, "bilinear", torch.device(device), workers_on_node=8)
    assert (loading.processes, loading.cores) == (processes, 12)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_pods_cpu_limit_counts_under_both_versions_of_cgroups(files, cores, tmp_path, monkeypatch):
    for name, text in files.items():
        FolderStore(tmp_path).write(name, text.encode())
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(("wait_s", "share", "is_named"), [(1, 0.25, True), (0.2, 0.0625, False)])
def test_the_wait_for_data_is_measured_and_explained_above_a_tenth(run, monkeypatch, wait_s, share, is_named):
    """On a clock that moves only while a step waits for its inputs or learns (3 s)."""
    clock, feed = [0.0], Feed.__iter__

    def slow(self):
        for inputs in feed(self):
            clock[0] += wait_s
            yield inputs

    def step(*given, learn=run.learner.step):
        clock[0] += 3
        return learn(*given)

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr(Feed, "__iter__", slow)
    monkeypatch.setattr(run.learner, "step", step)
    run.metrics.restart_clock()
    train(run, lambda: False)
    result, shares = write_outcome(run), list(curve(run, "data_wait_share").values())
    assert shares == pytest.approx([share] * len(shares)) and result["data_wait_share"] == share
    assert result["samples_per_second"] == 16 / (3 + wait_s) and bool(result["data_wait_cause"]) == is_named
    said = summary.closing({"training": result | {"reused": False, "bundle": "b"}}, [])
    assert f"{share:.0%} of the steps' time went to waiting for data" in said and ("mostly for" in said) == is_named


@pytest.mark.parametrize(
    ("slow", "cause"),
    [("volume", "the cache has no room"), ("disk", "this node's disk"), ("plan", "more CPUs")],
)
def test_the_slowest_stage_is_named(run, request, monkeypatch, slow, cause):
    """A stage is slow on a clock of the test's own."""
    clock, plan = [0.0], run.step_plan

    def tick():
        clock[0] += 1

    def result(future, get=Future.result):
        tick() if threading.current_thread().name.startswith("feed") else None
        return get(future)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    if slow == "volume":
        request.getfixturevalue("on_a_network_volume")
        monkeypatch.setenv("KFVISION_CACHE_GB", "0")
        monkeypatch.setattr(Future, "result", result)
    elif slow == "disk":
        before_each_read(monkeypatch, run.train_split.pool, tick)
    else:
        plan = lambda step: tick() or run.step_plan(step)  # noqa: E731
    (inputs,) = Feed(run.train_split, plan, [1], Loading("torch", "bilinear", CPU, 0))
    assert cause in inputs.slowest_stage
