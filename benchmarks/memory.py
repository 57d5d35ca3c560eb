"""A worker's peak memory along a digits run of ten times the usual length, against that at the usual length.

python benchmarks/memory.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.training.metrics import read_curves

TIMES = 10


def main(workspace: str) -> None:
    overrides = (
        f"train.epochs={TIMES * load_task('digits').recipe.train.epochs}",
        "ema.decay=0.99",
        "mix.mixup_alpha=0.2",
    )
    command = [Path(sys.executable).with_name("kfvision"), "train", "digits", "--workspace", workspace, "--json"]
    output = subprocess.check_output([*command, *(f"-o{override}" for override in overrides)])
    training = json.loads(output)["training"]
    curves = read_curves(open_store(training["bundle"]).parent().child("curves"))
    peaks = {point["step"]: point["memory_mb"] for point in curves if "memory_mb" in point}

    def peak_after(lengths: int) -> float:
        return max(peak for step, peak in peaks.items() if step <= training["steps"] * lengths / TIMES)

    print("| length | peak resident MiB | ratio |\n|---|---:|---:|")
    for lengths in (1, 2, 5, TIMES):
        print(f"| {lengths}x | {peak_after(lengths):,.0f} | {peak_after(lengths) / peak_after(1):.3f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
