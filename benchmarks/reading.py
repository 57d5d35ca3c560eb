"""Samples a second read from a bucket and a network volume, with latency and without.

    python benchmarks/reading.py [bucket | volume]

Samples of 60 kB are planned and read by one loading process, as in a training, and nothing is decoded. The cache is
full, and holds a share of the shards. Each rate is set against the one without latency, measured just before it.
"""

import multiprocessing
import os
import random
import resource
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from far_bucket import serving
from kfvision.data.loading.plan import StepPlan, TrainingOrder
from kfvision.data.loading.processes import LoadingProcesses, StepDataset
from kfvision.data.prepared.samples import Split
from kfvision.data.prepared.shard_reader import ShardCache
from kfvision.storage import Store, open_store
from kfvision.storage.folder import FolderStore
from kfvision.system.machine import usable_cores
from kfvision.tasks import load_task
from made_shards import split_in, write_shards
from measuring import processor

SAMPLE_BYTES, SHARDS, SAMPLES_READ, ROUNDS = 60_000, 8, 10_240, 5
LATENCY_MS = {"bucket": 30, "volume": 5}
TASK = load_task("resnet50-imagenet")
METHOD = TASK.method(["a"])


class Volume(FolderStore):
    def __init__(self, root: Path, latency_ms: int) -> None:
        super().__init__(root)
        self._latency_s = latency_ms / 1000

    def read_range(self, key: str, offset: int, length: int) -> bytearray:
        if self._latency_s:
            time.sleep(self._latency_s)
        return super().read_range(key, offset, length)


def fill_cache(pools: list[Store], shards: list[Path]) -> None:
    for pool in pools:
        cache = ShardCache(pool)
        while not all(cache.find(path.name) for path in shards):
            time.sleep(0.05)


def use_cache_with(pools: list[Store], shards: list[Path], scratch: Path) -> None:
    """It has room for these shards of each pool, and no more."""
    shutil.rmtree(scratch / "cache", ignore_errors=True)
    os.environ["KFVISION_CACHE"] = str(scratch / "cache")
    os.environ["KFVISION_CACHE_GB"] = str((len(pools) * sum(path.stat().st_size for path in shards) + 1) / 2**30)
    filling = multiprocessing.Process(target=fill_cache, args=(pools, shards))  # as a worker, this one reads nothing
    filling.start()
    filling.join()
    os.sync()


def rate(split: Split, batch_size: int, seed: int) -> float:
    """From the first batch on."""
    order = TrainingOrder(len(split), batch_size, seed)
    plan = StepPlan(split, order, range(batch_size), 1, METHOD.plan_training, TASK.recipe.mix)
    steps = range(1, SAMPLES_READ // batch_size + 2)
    work = StepDataset(split, plan, steps, False, lambda pictures, _: sum(len(one.file) for one in pictures), 1)
    with closing(LoadingProcesses(work, 1)) as process:
        process.take()
        started = time.perf_counter()
        sizes = [process.take().pieces[0].images for _ in steps[1:]]
        seconds = time.perf_counter() - started
    assert sum(sizes) == SAMPLES_READ * SAMPLE_BYTES
    return SAMPLES_READ / seconds


def main(scratch: Path) -> None:
    count = SHARDS * -(-64 * 2**20 // SAMPLE_BYTES)
    files = (random.Random(number).randbytes(SAMPLE_BYTES) for number in range(count))
    rows, shards = write_shards(scratch / "pool", files, (375, 500)), sorted((scratch / "pool").glob("*.tar"))
    print(f"{usable_cores()} cores of {processor()}\n")
    print(f"| | cached | batch | without latency | with it | ratio | range over {ROUNDS} rounds |\n|---|" + "---:|" * 6)
    for kind in sys.argv[1:] or LATENCY_MS:
        pools = [
            open_store(f"s3://ms{ms}/pool") if kind == "bucket" else Volume(scratch / "pool", ms)
            for ms in (0, LATENCY_MS[kind])
        ]
        for share in (0, 0.25, 0.75):
            use_cache_with(pools, shards[: round(share * len(shards))], scratch)
            for batch_size in (32, 256):
                rounds = [[rate(split_in(pool, rows), batch_size, seed) for pool in pools] for seed in range(ROUNDS)]
                near, far = map(statistics.median, zip(*rounds, strict=True))
                ratios = [late / prompt for prompt, late in rounds]
                print(
                    f"| {kind}, {LATENCY_MS[kind]} ms | {share:.0%} | {batch_size} | {near:,.0f} | {far:,.0f} | "
                    f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |",
                    flush=True,
                )
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"\nThe peak of a loading process is {peak_mib:,.0f} MiB, with what it shares with its worker.\n")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)),
        patch("kfvision.data.prepared.shard_reader.is_across_network", return_value=True),
    ):
        main(Path(folder))
