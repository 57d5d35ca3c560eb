"""`kfvision predict --data` beside a plain DataLoader script, and on ten times the files.

    python benchmarks/batch_prediction.py [FOLDER OF CLASS FOLDERS]

Each side is a whole command, with an empty workspace. The model is a ResNet-18, trained for a few steps.
"""

import csv
import shutil
import sys
import tempfile
from pathlib import Path

from commands import KFVISION, class_folders, measure
from kfvision import api
from measuring import processor

ROUNDS, FEW, MANY = 3, 500, 5000


def distinct_copies(photos: list[Path], count: int, folder: Path) -> Path:
    """Bytes after a JPEG's end make it another file with the same pixels."""
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(photos[number % len(photos)].read_bytes() + b"%d" % number)
    return folder


def labels_in(table: Path) -> dict[str, str]:
    with table.open(newline="") as file:
        return {row["path"]: row["label"] for row in csv.DictReader(file)}


def main(scratch: Path) -> None:
    data = class_folders()
    photos = sorted(data.rglob("*.jpg"), key=lambda path: path.name)
    for photo in photos[:200]:
        (scratch / "train" / photo.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, scratch / "train" / photo.parent.name)
    steps = {"train.max_steps": 10}
    bundle = api.train("classify-resnet-small", data=scratch / "train", workspace=scratch / "w", overrides=steps)
    bundle = bundle.training.bundle

    def ours(folder: Path, again: bool = False):
        if not again:
            shutil.rmtree(scratch / "empty", ignore_errors=True)
        options = "--data", folder, "--output", scratch / "ours.csv", "--workspace", scratch / "empty"
        return measure(KFVISION, "predict", bundle, *options)

    print(f"{processor()}\n\n| round | script, images/s | kfvision | ratio |\n|---|---:|---:|---:|")
    for number in range(ROUNDS):
        theirs = measure(sys.executable, Path(__file__).with_name("plain_predict.py"), bundle, data, scratch / "p.csv")
        own = ours(data)
        rates = len(photos) / theirs.seconds, len(photos) / own.seconds
        print(f"| {number + 1} | {rates[0]:.1f} | {rates[1]:.1f} | {rates[1] / rates[0]:.2f} |", flush=True)
    table, plain = labels_in(scratch / "ours.csv"), labels_in(scratch / "p.csv")
    with api.load_model(bundle) as model:
        one_by_one = {str(path.relative_to(data)): model.predict([path])[0]["label"] for path in photos[:FEW]}
    for name, other in (("`predict` on single files", one_by_one), ("the script", plain)):
        print(f"\nThe same label as {name}: {sum(table[path] == other[path] for path in other):,} of {len(other):,}.")

    print("\n| files | seconds | peak MiB | seconds of a second run |\n|---:|---:|---:|---:|")
    for count in (1, FEW, MANY):
        folder = distinct_copies(photos, count, scratch / str(count))
        first, second = ours(folder), ours(folder, again=True)
        print(f"| {count:,} | {first.seconds:.1f} | {first.peak_mib:.0f} | {second.seconds:.1f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
