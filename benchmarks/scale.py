"""Prepare on ten times the files, and the first batch from a manifest of ten million samples.

Each measurement is a process of its own. The pictures are small, so that the bookkeeping is not hidden by decoding.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image

from kfvision.data.prepared.manifest import Dataset
from kfvision.storage.records import read_record, read_table, write_record, write_table

FEW, MANY, SAMPLES = 20_000, 200_000, 10_000_000
PREPARE = "from kfvision_pipelines.cli.main import main; main()"
FIRST_BATCH = """
import sys, time
from kfvision.datasets.manifest import Dataset
from kfvision.launch.job import describe_job
from kfvision.tasks import load_task
from kfvision.training.training_folder import TrainingFolder
from kfvision.training.run import Run
from kfvision.training.world import World

job = describe_job(load_task("digits", ["train.batch_size=256"]), dataset := Dataset.open(sys.argv[1]))
(folder := TrainingFolder(dataset.workspace.training(job.id))).write_job(job)
started = time.perf_counter()
(run := Run(folder, World())).start_loading()
assert len(run.next_inputs()[0].row_numbers) == 256
print(time.perf_counter() - started)
"""


def measured(code: str, *words: object) -> tuple[float, float, str]:
    """Seconds, peak resident MiB, and the output."""
    started = time.perf_counter()
    command = [sys.executable, "-c", code, *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    assert status == 0, output
    return time.perf_counter() - started, usage.ru_maxrss / 1024, output


def write_pictures(folder: Path, numbers: range) -> None:
    random = np.random.default_rng(numbers.start)
    for number in numbers:
        (folder / str(number % 100)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((64, 48)).save(
            file := io.BytesIO(), "JPEG"
        )
        (folder / f"{number % 100}/{number}.jpg").write_bytes(file.getvalue())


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


def main(scratch: Path) -> None:
    print("| files | seconds | ms a file | ratio | peak MiB | again, seconds |\n|---:|---:|---:|---:|---:|---:|")
    first = None
    for numbers in (range(FEW), range(FEW, MANY)):
        write_pictures(scratch / "data", numbers)
        words = "prepare", "digits", "--data", scratch / "data", "--workspace", scratch / str(numbers.stop)
        (seconds, peak, _), (again, peak_again, _) = measured(PREPARE, *words), measured(PREPARE, *words)
        each = 1000 * seconds / numbers.stop
        first = first or each
        print(
            f"| {numbers.stop:,} | {seconds:.1f} | {each:.3f} | {each / first:.2f} | {max(peak, peak_again):,.0f} |",
            f"{again:.1f} |",
            flush=True,
        )
    (dataset,) = scratch.glob(f"{MANY}/datasets/*")
    print("\n| samples | seconds to the first batch | peak MiB |\n|---:|---:|---:|")
    # In a child, because a process starts with its parent's peak.
    large = measured("import sys, scale; print(scale.inflate(scale.Dataset.open(sys.argv[1])))", dataset)[2].strip()
    for count, uri in ((MANY, dataset), (SAMPLES, large)):
        _, peak, output = measured(FIRST_BATCH, uri)
        print(f"| {count:,} | {float(output.split()[-1]):.1f} | {peak:,.0f} |")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    with tempfile.TemporaryDirectory() as scratch_folder:
        main(Path(scratch_folder))
