"""The time to find the layout of 20,000 and of 200,000 files and read their labels, against a plain walk.

    python benchmarks/find_layout.py [SHAPE ...]

The counts include the label files. Nothing is decoded, so the images are sparse files of different sizes.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kfvision.errors import InputError
from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Task
from kfvision.tasks.reading import read_labels
from measuring import processor

FEW, MANY = 20_000, 200_000
LIMIT_S = 45
PER_FOLDER = 20

Files = Iterator[tuple[str, str | None]]  # each path, with its text, or with None for an image

YOLO_LINE = "0 0.5 0.5 0.2 0.2\n"
VOC_XML = (
    "<annotation><filename>{}.jpg</filename><size><width>64</width><height>48</height></size><object><name>nut</name>"
    "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object></annotation>"
)


def split_of(number: int) -> str:
    return "train" if number % 10 else "val"


def coco_json(names: list[str]) -> str:
    images = [{"id": at, "file_name": name, "width": 64, "height": 48} for at, name in enumerate(names)]
    boxes = [{"id": at, "image_id": at, "category_id": 1, "bbox": [1, 2, 30, 40]} for at in range(len(names))]
    return json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "nut"}]})


def class_folders(count: int) -> Files:
    for number in range(count):
        yield f"{split_of(number)}/class{number // 10 % 100}/{number}.jpg", None


def many_class_folders(count: int) -> Files:
    for number in range(count):
        yield f"class{number // PER_FOLDER}/{number % PER_FOLDER}.jpg", None


def table(count: int) -> Files:
    for number in range(count - 1):
        yield f"images/{number}.jpg", None
    yield "labels.csv", "id,label\n" + "".join(f"{number},class{number % 100}\n" for number in range(count - 1))


def table_from_elsewhere(count: int) -> Files:
    paths = [f"day{number // PER_FOLDER}/{number % PER_FOLDER}.jpg" for number in range(count - 1)]
    for path in paths:
        yield f"images/{path}", None
    yield "labels.csv", "path,label\n" + "".join(f"/mnt/old/{path},class{at % 7}\n" for at, path in enumerate(paths))


def many_tables(count: int) -> Files:
    names = [f"{number}.jpg" for number in range(PER_FOLDER - 1)]
    for folder in range(count // PER_FOLDER):
        yield from ((f"day{folder}/{name}", None) for name in names)
        rows = "".join(f"{name},class{(folder + at) % 7}\n" for at, name in enumerate(names))
        yield f"day{folder}/labels.csv", f"file,label\n{rows}"


def coco(count: int) -> Files:
    for split in ("train", "val"):
        names = [f"{number}.jpg" for number in range(count - 2) if split_of(number) == split]
        yield from ((f"{split}2017/{name}", None) for name in names)
        yield f"annotations/instances_{split}2017.json", coco_json(names)


def many_coco_files(count: int) -> Files:
    names = [f"{number}.jpg" for number in range(PER_FOLDER - 1)]
    for folder in range(count // PER_FOLDER):
        yield from ((f"task{folder}/images/{name}", None) for name in names)
        yield f"task{folder}/annotations/instances_default.json", coco_json(names)


def voc(count: int) -> Files:
    numbers = range(count // 2 - 1)
    for number in numbers:
        yield f"JPEGImages/{number}.jpg", None
        yield f"Annotations/{number}.xml", VOC_XML.format(number)
    for split in ("train", "val"):
        yield f"ImageSets/Main/{split}.txt", "".join(f"{number}\n" for number in numbers if split_of(number) == split)


def many_voc_folders(count: int) -> Files:
    for number in range(count // 2):
        folder, name = divmod(number, PER_FOLDER // 2)
        yield f"task{folder}/JPEGImages/{name}.jpg", None
        yield f"task{folder}/Annotations/{name}.xml", VOC_XML.format(name)


def yolo(count: int) -> Files:
    for number in range(count // 2):
        yield f"images/{split_of(number)}/{number}.jpg", None
        yield f"labels/{split_of(number)}/{number}.txt", YOLO_LINE
    yield "data.yaml", "train: images/train\nval: images/val\nnames: [nut]\n"


def many_yolo_exports(count: int) -> Files:
    stems = [f"obj_train_data/frame_{number:06}" for number in range(PER_FOLDER // 2 - 1)]
    for folder in range(count // PER_FOLDER):
        for stem in stems:
            yield f"task{folder}/{stem}.jpg", None
            yield f"task{folder}/{stem}.txt", YOLO_LINE
        yield f"task{folder}/obj.names", "nut\n"
        yield f"task{folder}/train.txt", "".join(f"data/{stem}.jpg\n" for stem in stems)


SHAPES: dict[Callable[[int], Files], tuple[str, str]] = {
    class_folders: ("classify", "class folders"),
    many_class_folders: ("classify", "many class folders"),
    table: ("classify", "a table"),
    table_from_elsewhere: ("classify", "a table with another machine's paths, many folders"),
    many_tables: ("classify", "many folders, each with its table"),
    coco: ("detect", "COCO"),
    many_coco_files: ("detect", "many COCO exports"),
    voc: ("detect", "VOC"),
    many_voc_folders: ("detect", "many VOC exports"),
    yolo: ("detect", "YOLO"),
    many_yolo_exports: ("detect", "many YOLO exports"),
}


def write(folder: str, files: Files) -> int:
    """Gives the number of images."""
    images, folders = 0, set()
    for path, text in files:
        if (parent := path.rpartition("/")[0]) not in folders:
            Path(folder, parent).mkdir(parents=True, exist_ok=True)
            folders.add(parent)
        file = os.open(f"{folder}/{path}", os.O_WRONLY | os.O_CREAT)
        if text is None:
            images += 1
            os.ftruncate(file, 1000 + images)
        else:
            os.write(file, text.encode())
        os.close(file)
    return images


def walk(folder: str) -> int:
    """What any reader must do: see each file's name and size."""
    with os.scandir(folder) as entries:
        return sum(walk(entry.path) if entry.is_dir() else entry.stat().st_size for entry in entries)


def time_both(task: Task, folder: str, images: int) -> tuple[float, float]:
    """The seconds of kfvision and of the walk."""
    started = time.perf_counter()
    _, found = read_labels(task, folder, open_store(f"{folder}-scratch").child)
    read = time.perf_counter()
    walk(folder)
    if len(found.files) != images:
        raise InputError(f"{len(found.files):,} samples for {images:,} images")
    return read - started, time.perf_counter() - read


def measure(task: Task, folder: str, images: int) -> tuple[float, float]:
    """In a process of its own, so that no cache outlives a measurement, and a slow one can be ended."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(time_both, (task, folder, images)).get(LIMIT_S)


def figures(task: Task, shape: Callable[[int], Files]) -> str:
    """The small folder is timed before and after the large one, so that a change in the machine's speed hits both."""
    in_memory = "/dev/shm" if Path("/dev/shm").is_dir() else None
    with tempfile.TemporaryDirectory(dir=in_memory) as scratch:
        few, many = ((f"{scratch}/{count}", write(f"{scratch}/{count}", shape(count))) for count in (FEW, MANY))
        before = [measure(task, *few)[0] for _ in range(2)]
        many_s, walk_s = measure(task, *many)
        few_s = statistics.median(before + [measure(task, *few)[0] for _ in range(2)])
    return f"{few_s:.2f} | {many_s:.1f} | {many_s / few_s:.1f} | {walk_s:.2f} | {many_s / walk_s:.1f}"


def main(names: list[str]) -> None:
    print(f"{processor()}\n")
    print(f"| layout | seconds for {FEW:,} files | for {MANY:,} | ratio | a walk of {MANY:,} | times the walk |")
    print("|---|---:|---:|---:|---:|---:|")
    for shape, (recipe, title) in SHAPES.items():
        if shape.__name__ in names or not names:
            try:
                cells = figures(load_task(recipe), shape)
            except multiprocessing.TimeoutError:
                cells = f"not done after {LIMIT_S} seconds"
            except InputError as error:
                cells = f"misread: {error}"
            print(f"| {title} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
