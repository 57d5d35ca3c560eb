"""The time and memory that large data takes: to prepare many files, and to start training on ten million samples.

    python benchmarks/scale.py

Each measurement is a process of its own. The pictures are small, so that the bookkeeping is not hidden by decoding.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from commands import KFVISION, measure
from kfvision.data.prepared.manifest import Dataset
from kfvision.storage.records import read_record, read_table, write_record, write_table
from kfvision.tasks import load_task
from loader import our_batches
from measuring import processor

FEW, MANY, SAMPLES = 10_000, 100_000, 10_000_000


def write_pictures(folder: Path, numbers: range) -> None:
    random = np.random.default_rng(numbers.start)
    for number in numbers:
        (folder / str(number % 100)).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8))
        picture.resize((64, 48)).save(folder / f"{number % 100}/{number}.jpg")


def inflate(dataset: Dataset) -> str:
    """A manifest with new keys and paths, whose rows lead to the real one's pixels again and again."""
    table, random = read_table(dataset.store, "manifest.parquet", "dataset"), np.random.default_rng(0)
    sizes = {"train": SAMPLES * 8 // 10, "val": SAMPLES // 10, "test": SAMPLES // 10}
    ends = np.cumsum([0, *(dataset.split_sizes[split] for split in sizes)])
    table = table.take(
        np.concatenate([random.integers(*ends[at : at + 2], size) for at, size in enumerate(sizes.values())])
    )
    keys = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(32), SAMPLES, [None, pa.py_buffer(random.bytes(32 * SAMPLES))]
    )
    store, record = dataset.workspace.dataset("inflated"), read_record(dataset.store, "dataset.json", "dataset")
    write_table(store, "manifest.parquet", "dataset", table.set_column(0, "key", keys))
    write_record(store, "dataset.json", "dataset", record | {"id": "inflated", "splits": sizes})
    return store.uri


def seconds_to_first_batch(dataset_uri: str) -> float:
    task, started = load_task("digits"), time.perf_counter()
    next(our_batches(task, Dataset.open(dataset_uri), "torch"))
    return time.perf_counter() - started


def main(scratch: Path) -> None:
    print(f"{processor()}\n\n| files | seconds | peak MiB | again, seconds |\n|---:|---:|---:|---:|")
    for numbers in (range(FEW), range(FEW, MANY)):
        write_pictures(scratch / "data", numbers)
        words = KFVISION, "prepare", "digits", "--data", scratch / "data", "--workspace", scratch / str(numbers.stop)
        first, again = measure(*words), measure(*words)
        peak = max(first.peak_mib, again.peak_mib)
        print(f"| {numbers.stop:,} | {first.seconds:.1f} | {peak:,.0f} | {again.seconds:.1f} |", flush=True)

    (dataset,) = scratch.glob(f"{MANY}/datasets/*")
    print("\n| samples | seconds to the first batch | peak MiB |\n|---:|---:|---:|")
    for count, uri in ((MANY, dataset), (SAMPLES, inflate(Dataset.open(str(dataset))))):
        done = measure(sys.executable, __file__, "--first-batch", uri)
        print(f"| {count:,} | {float(done.output):.1f} | {done.peak_mib:,.0f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--first-batch"]:
        print(seconds_to_first_batch(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
