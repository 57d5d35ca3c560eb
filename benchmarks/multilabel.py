"""Several labels for a picture: `kfvision train multilabel-small` against plain_one_against_rest.py.

    python benchmarks/multilabel.py [FOLDER_OF_CLASS_FOLDERS [MOSAICS [SEEDS]]]

A picture is a mosaic of 2 x 2 real photos, and its labels are their classes. No photo is in two splits. Each side is a
whole command with the same starting weights. Ours starts in an empty workspace, prepares all files and validates. The
peer has no seed, so it runs once for each view. Scoring comes after the clock has stopped, and is scikit-learn's for
both sides.
"""

import csv
import hashlib
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from sklearn.metrics import average_precision_score, f1_score

from commands import KFVISION, Measured, class_folders, measure
from kfvision.api import load_model
from kfvision.launch.starting_weights import fetch_for_later
from kfvision.media import IMAGES
from measuring import processor

RECIPE, MOSAICS, SEEDS = "multilabel-small", 800, 3
SHARES = {"train": 0.625, "val": 0.125, "test": 0.25}  # of the photos, and of the mosaics
TILE = 224
PEER = Path(__file__).with_name("plain_one_against_rest.py")


class Scored(NamedTuple):
    done: Measured
    map: float
    macro_f1: float


def write_mosaics(photos: Path, folder: Path, count: int) -> Path:
    """Gives their table. A split's photos are each used once before any is used again."""
    paths = [path for path in sorted(photos.glob("*/*")) if IMAGES.has_suffix(path.name)]
    paths = list({hashlib.sha256(path.read_bytes()).digest(): path for path in paths}.values())  # copies count once
    random, rows, start = Random(0), [("file", "labels", "split")], 0
    random.shuffle(paths)
    (folder / "images").mkdir(parents=True)
    for split, share in SHARES.items():
        own, unused = paths[start : (start := start + int(share * len(paths)))], list[Path]()
        for _ in range(round(share * count)):
            if len(unused) < 4:
                unused = random.sample(own, len(own))
            four, mosaic = [unused.pop() for _ in range(4)], Image.new("RGB", (2 * TILE, 2 * TILE))
            for place, path in enumerate(four):
                with Image.open(path) as photo:
                    mosaic.paste(
                        ImageOps.fit(photo.convert("RGB"), (TILE, TILE)), (place % 2 * TILE, place // 2 * TILE)
                    )
            mosaic.save(folder / (name := f"images/{len(rows)}.jpg"), quality=90)
            rows.append((name, ";".join(sorted({path.parent.name for path in four})), split))
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


def rows_of_test(table: Path) -> list[dict[str, str]]:
    return [row for row in csv.DictReader(table.read_text().splitlines()) if row["split"] == "test"]


def scored(done: Measured, table: Path, classes: list[str], scores: np.ndarray, said: np.ndarray) -> Scored:
    truths = np.array([[name in row["labels"].split(";") for name in classes] for row in rows_of_test(table)])
    return Scored(done, average_precision_score(truths, scores), f1_score(truths, said, average="macro"))


def by_peer(table: Path, weights: str, view: str, scratch: Path) -> Scored:
    done = measure(sys.executable, PEER, weights, table, "train", view, scratch / "head.npz")
    measure(sys.executable, PEER, weights, table, "test", view, scratch / "test.npz")
    head = np.load(scratch / "head.npz")
    logits = np.load(scratch / "test.npz")["features"] @ head["weight"].T + head["bias"]
    return scored(done, table, head["classes"].tolist(), logits, logits > 0)


def by_us(table: Path, fetched: Path, override: str) -> Scored:
    workspace = shutil.copytree(fetched, fetched.with_name(override), ignore=shutil.ignore_patterns("resolved"))
    done = measure(
        KFVISION, "train", RECIPE, "--data", table.parent, "--workspace", workspace, "-o", override, "--json"
    )
    with load_model(json.loads(done.output)["training"]["bundle"]) as model:
        predictions = model.predict([table.parent / row["file"] for row in rows_of_test(table)])
    classes = list(predictions[0]["scores"])
    scores = [[one["scores"][name] for name in classes] for one in predictions]
    said = [[any(label["label"] == name for label in one["labels"]) for name in classes] for one in predictions]
    return scored(done, table, classes, np.array(scores), np.array(said))


def shown(values: list[float], digits: int) -> str:
    each = f" ({', '.join(f'{value:.{digits}f}' for value in values)})" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{each}"


def main(photos: Path, scratch: Path, mosaics: int = MOSAICS, seeds: int = SEEDS) -> None:
    table = write_mosaics(photos, scratch / "mosaics", mosaics)
    weights = str(fetch_for_later([RECIPE], [], str(fetched := scratch / "fetched"))[0]["path"])
    runs = {
        "the script": [by_peer(table, weights, "centre", scratch)],
        "the script, on the whole picture": [by_peer(table, weights, "whole", scratch)],
        f"`{RECIPE}`, only its probe": [by_us(table, fetched, "train.epochs=0")],
        f"`{RECIPE}`": [by_us(table, fetched, f"train.seed={seed}") for seed in range(seeds)],
    }
    print(f"{processor()}; {mosaics} mosaics of {photos.name}; means, and each seed's figure\n")
    print("| | test mAP | test macro F1 | CPU seconds |\n|---|---:|---:|---:|")
    for name, own in runs.items():
        figures = shown([one.map for one in own], 3), shown([one.macro_f1 for one in own], 3)
        print(f"| {name} | {' | '.join(figures)} | {shown([one.done.cpu_seconds for one in own], 0)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(class_folders(), Path(folder), *map(int, sys.argv[2:]))
