"""A cold epoch from a bucket with 30 ms of latency, through the whole loader and through WebDataset.

    python benchmarks/cold_epoch.py [FOLDER_OF_PHOTOS]

Both read the same shards of 500 x 375 px JPEGs, cut from the photos, with a process for each core. Both end in uint8
batches of random crops at 224 px. Each epoch runs in a new process, with an empty cache.
"""

import hashlib
import io
import multiprocessing
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import pyarrow as pa
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from far_bucket import serving
from kfvision.data.loading.feed import Feed, Loading
from kfvision.data.loading.plan import StepPlan, TrainingOrder
from kfvision.data.prepared.samples import Split
from kfvision.data.prepared.shards import Geometry, ShardWriter, read_index
from kfvision.data.prepared.stored_form import StoredForm
from kfvision.storage import open_store
from kfvision.system.machine import usable_cores
from kfvision.tasks import load_task
from measuring import process_tree_mib, processor
from photos import DEFAULT_PHOTOS

SIZE, BATCH_SIZE, STEPS, ROUNDS = (375, 500), 256, 32, 5
POOL = "ms30/pool"
FORM = StoredForm(512, 1024, "bilinear", "compressed", "pillow")
TASK = load_task("resnet50-imagenet")
METHOD = TASK.method(["a"])


def pictures(folder: Path) -> Iterator[bytes]:
    photos, draw = [Image.open(path).convert("RGB") for path in sorted(folder.rglob("*.jpg"))[:200]], random.Random(0)
    for number in range(BATCH_SIZE * STEPS):
        photo = photos[number % len(photos)]
        left, top = (draw.uniform(0, side / 5) for side in photo.size)
        box = left, top, left + photo.width * 0.79, top + photo.height * 0.79
        photo.resize(SIZE[::-1], Image.Resampling.BILINEAR, box).save(file := io.BytesIO(), "JPEG", quality=90)
        yield file.getvalue()


def write_shards(folder: Path, files: Iterable[bytes]) -> pa.Table:
    """Store the files as they are, which saves the time that prepare would take. Gives their rows, all of class `a`."""
    pool = open_store(str(folder))
    with ShardWriter(pool) as writer:
        for file in files:
            writer.add(hashlib.sha256(file).digest(), "jpg", file, Geometry(*SIZE, *SIZE))
    stored = sorted(item for name in writer.written for item in read_index(pool, name).items())
    rows = [{"key": key, "label": '"a"', **one.position._asdict(), **one.sizes._asdict()} for key, one in stored]
    table = pa.Table.from_pylist(rows)
    return table.set_column(0, "key", table["key"].cast(pa.binary(32)))


def by_webdataset(urls: list[str]) -> Iterable[torch.Tensor]:
    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    samples = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000).decode("pil").to_tuple("jpg")
    batches = samples.map_tuple(transforms.Compose(crop)).batched(BATCH_SIZE)
    return (images for (images,) in DataLoader(batches, batch_size=None, num_workers=usable_cores()))


def by_kfvision(rows: pa.Table) -> Iterable[torch.Tensor]:
    split = Split(rows, open_store(f"s3://{POOL}"), FORM)
    order = TrainingOrder(len(split), BATCH_SIZE, seed=0)
    plan = StepPlan(split, order, range(BATCH_SIZE), 1, METHOD.plan_training, TASK.recipe.mix)
    loading = Loading("torch", "bilinear", torch.device("cpu"), usable_cores())
    return (inputs.micro_batches[0].images for inputs in Feed(split, plan, range(1, STEPS + 1), loading))


def run_epoch(start: Callable[[], Iterable[torch.Tensor]], results: Connection) -> None:
    started, arrivals, count = time.perf_counter(), [], 0
    for images in start():
        assert images.shape[1:] == (3, 224, 224) and images.dtype == torch.uint8
        arrivals.append(time.perf_counter() - started)
        count += len(images)
    assert count == BATCH_SIZE * STEPS
    results.send((count / arrivals[-1], arrivals[0]))


def epoch(start: Callable[[], Iterable[torch.Tensor]], cache: Path) -> tuple[float, float, float]:
    """Samples a second, the seconds to the first batch, and the peak in MiB."""
    shutil.rmtree(cache, ignore_errors=True)
    os.sync()
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=run_epoch, args=(start, theirs))
    process.start()
    theirs.close()
    peak = 0.0
    while not ours.poll(0.5):
        peak = max(peak, process_tree_mib(os.getpid()))
    process.join()
    return *ours.recv(), peak


def main(scratch: Path, address: str) -> None:
    torch.set_num_threads(1)
    rows = write_shards(scratch / "pool", pictures(Path(sys.argv[1]) if sys.argv[1:] else DEFAULT_PHOTOS))
    shards = sorted((scratch / "pool").glob("*.tar"))
    os.environ["KFVISION_CACHE"] = str(scratch / "cache")
    open_store(f"s3://{POOL}").entry(shards[0].name)  # a worker has read from the bucket before it starts its loaders
    rivals = {
        "WebDataset": partial(by_webdataset, [f"{address}/{POOL}/{path.name}" for path in shards]),
        "kfvision": partial(by_kfvision, rows),
    }
    rounds = [[epoch(start, scratch / "cache") for start in rivals.values()] for _ in range(ROUNDS)]
    kilobytes = statistics.fmean(rows["length"].to_pylist()) / 1000
    print(f"{len(rows):,} pictures of {kilobytes:.0f} kB, {usable_cores()} cores of {processor()}\n")
    print(f"| | {' | '.join(rivals)} | ratio | range over {ROUNDS} rounds |\n|---|" + "---:|" * 4)
    for place, name in enumerate(("samples a second", "seconds to the first batch", "peak MiB")):
        pairs = [(peer[place], ours[place]) for peer, ours in rounds]
        medians, ratios = map(statistics.median, zip(*pairs, strict=True)), [ours / peer for peer, ours in pairs]
        figures = " | ".join(f"{median:,.{2 * (median < 100)}f}" for median in medians)
        print(f"| {name} | {figures} | {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as served_at:
        main(Path(folder), served_at)
