"""Two workers of one thread each against one, on the same global batch, by the training's own clock.

python benchmarks/workers.py [FOLDER_OF_CLASS_FOLDERS]
"""

import json
import tempfile
from functools import partial

from commands import KFVISION, class_folders, measure
from measuring import compare


def samples_per_second(workspace: str, workers: int) -> float:
    words = (
        "train",
        "classify-small",
        "--data",
        class_folders(),
        "--workspace",
        workspace,
        "--procs",
        workers,
        "--fresh",
    )
    done = measure(KFVISION, *words, "--json", "-otrain.max_steps=20", "-odata.val_share=0", OMP_NUM_THREADS="1")
    return json.loads(done.output)["training"]["samples_per_second"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compare(
            {f"{count} x 1 thread": partial(samples_per_second, folder, count) for count in (1, 2)},
            2,
            "samples per second",
        )
