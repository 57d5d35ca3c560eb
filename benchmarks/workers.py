"""Two workers of one thread each against one, on the same global batch.

    python benchmarks/workers.py [FOLDER_OF_CLASS_FOLDERS]

A figure is the median of the training's own curve, which leaves out its start. The last row is the machine's ceiling:
two trainings of one worker at the same time, which exchange nothing.
"""

import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from commands import KFVISION, class_folders, measure
from kfvision.storage import open_store
from kfvision.training.metrics import read_curves
from kfvision.training.training_folder import TrainingFolder
from measuring import compare

SETTINGS = "train.max_steps=24", "log.every_steps=3", "data.val_share=0"
CORES = sorted(os.sched_getaffinity(0))[:2]


def samples_per_second(workspace: str, cores: list[int]) -> float:
    """A core for each worker, so that a lone one cannot load on an idle core."""
    words = "train", "classify-small", "--data", class_folders(), "--workspace", workspace, "--procs", len(cores)
    options = "--fresh", "--json", *(f"-o{one}" for one in SETTINGS)
    done = measure(KFVISION, *words, *options, cores=cores, OMP_NUM_THREADS="1")
    print(f"peak: {done.peak_mib:.0f} MiB", file=sys.stderr)
    folder = TrainingFolder(open_store(json.loads(done.output)["training"]["bundle"]).parent())
    return statistics.median(point["samples_per_second"] for point in read_curves(folder.curves))


def side_by_side(scratch: str) -> float:
    with ThreadPoolExecutor(2) as threads:
        return sum(threads.map(samples_per_second, (f"{scratch}/a", f"{scratch}/b"), (CORES[:1], CORES[1:])))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rivals = {
            "one worker": partial(samples_per_second, f"{scratch}/a", CORES[:1]),
            "two workers": partial(samples_per_second, f"{scratch}/b", CORES),
            "two separate trainings": partial(side_by_side, scratch),
        }
        compare(rivals, 3, "samples per second", warms_up=False)
