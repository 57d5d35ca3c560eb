"""What `classify-probe` costs after a few new photos, and how its features grow with the data.

    python benchmarks/stored_features.py [FOLDER_OF_CLASS_FOLDERS]

The growth is measured on generated pictures at 28 px, where enough of them take little time for their memory to show.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from against_a_probe import link
from commands import KFVISION, Measured, class_folders, measure
from kfvision.launch.starting_weights import fetch_for_later
from measuring import processor

RECIPE, EVERY_NEW = "classify-probe", 21  # so that the new photos are 5% of the old
FEW, MANY = 2_000, 20_000
FEATURES_MIB = 768 * 4 / 2**20  # of one sample


def command(verb: str, data: Path, workspace: Path, *words: str) -> tuple[Measured, dict[str, Any]]:
    fetch_for_later([RECIPE], [], str(workspace))
    done = measure(KFVISION, verb, RECIPE, "--data", data, "--workspace", workspace, "--json", *words)
    return done, json.loads(done.output)


def count_predictions(workspace: Path) -> int:
    return sum(pq.read_metadata(path).num_rows for path in workspace.glob("predictions/*/*.parquet"))


def two_nights(photos: Path, scratch: Path) -> None:
    print("| night | photos | test | features computed | predictions made | CPU seconds | share |\n|---|" + "---:|" * 6)
    paths, workspace, costs = sorted(photos.glob("*/*")), scratch / "nights", []
    new = paths[::EVERY_NEW]
    for night, added in enumerate((sorted(set(paths) - set(new)), new), 1):
        link(added, scratch / "photos")
        before = count_predictions(workspace)
        done, result = command("run", scratch / "photos", workspace)
        costs.append(done.cpu_seconds)
        splits, computed = result["dataset"]["splits"], result["training"]["probe"]["computed"]
        counts = f"{sum(splits.values()):,} | {splits['test']} | {computed:,} | {count_predictions(workspace) - before}"
        print(f"| {night} | {counts} | {costs[-1]:.0f} | {costs[-1] / costs[0]:.2f} |", flush=True)


def growth(scratch: Path) -> None:
    print("\n| features | seconds, with the fit | their own MiB | peak MiB of the largest process |\n|" + "---:|" * 4)
    random = np.random.default_rng(0)
    for count in (FEW, MANY):
        data, workspace = scratch / f"pictures-{count}", scratch / f"workspace-{count}"
        for number in range(count):
            (data / str(number % 5)).mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 200, (32, 32, 3), np.uint8) + np.uint8(10 * (number % 5))
            Image.fromarray(pixels).save(data / f"{number % 5}/{number}.png")
        done, result = command("train", data, workspace, "-odata.size=28")
        computed, seconds = (result["training"]["probe"][name] for name in ("computed", "seconds"))
        print(f"| {computed:,} | {seconds} | {computed * FEATURES_MIB:.0f} | {done.peak_mib:,.0f} |", flush=True)


if __name__ == "__main__":
    print(f"{processor()}\n")
    with tempfile.TemporaryDirectory() as folder:
        two_nights(class_folders(), Path(folder))
        growth(Path(folder))
