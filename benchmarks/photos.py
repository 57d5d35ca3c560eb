"""The photos that a benchmark reads: those in the folder on its command line, or else the default ones."""

import shutil
import sys
from pathlib import Path

from PIL import Image

from kfvision.data.prepared.manifest import Dataset
from kfvision.steps.commit import commit
from kfvision.steps.prepare import prepare
from kfvision.steps.snapshot import snapshot
from kfvision.tasks.protocol import Task

DEFAULT_PHOTOS = Path(__file__).resolve().parents[1].parent / "shared/data/coco-tiny"


def lay_out_photos(scratch: Path, photos: Path | None = None) -> Path:
    """Put every photo in data/train, so that both sides read all of them; prepare also wants one test image."""
    photos, data = photos or (Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_PHOTOS), scratch / "data"
    if not any(photos.rglob("*.jpg")):
        sys.exit(f"{photos} holds no .jpg files. Name a folder of photos: make bench DATA=photos")
    for number, path in enumerate(sorted(photos.rglob("*.jpg"))):
        (data / "train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, data / "train" / "ab"[number % 2] / f"{number}.jpg")
    (data / "test/a").mkdir(parents=True)
    Image.new("RGB", (64, 64)).save(data / "test/a/blank.jpg")
    return data


def prepared(task: Task, scratch: Path, data: Path | None = None) -> Dataset:
    listed = snapshot(task, str(data or scratch / "data"), str(scratch / "workspace"), for_training=False)
    for part in listed.parts:
        prepare(part)
    return Dataset.open(commit(listed.uri).uri)
