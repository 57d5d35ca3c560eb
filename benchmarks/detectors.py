"""Detectors that start from a whole model against those that do not, and tiles against whole pictures.

    python benchmarks/detectors.py [CASE ...]

A case is raccoons, bccd, mosaics or coco. Each side is a whole command on one core, in an empty workspace.
"""

import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image

from commands import FLOWERS, KFVISION, measure
from measuring import processor

DATA = FLOWERS.parent
DETR = "facebook/detr-resnet-50"
ACROSS, PHOTO = 4, (640, 480)


def kfvision(*words: object) -> tuple[dict, float]:
    done = measure(KFVISION, *words, "--json", OMP_NUM_THREADS="1")
    return json.loads(done.output), done.cpu_seconds


def row(case: str, title: str, recipe: str, data: Path, *overrides: str, seeds: int = 1) -> None:
    runs = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as workspace:
            keys = (f"-o{one}" for one in (*overrides, f"train.seed={seed}"))
            result, seconds = kfvision("run", recipe, "--data", data, "--workspace", workspace, *keys)
        runs.append((result["metrics"]["ap"], result["metrics"]["ap50"], seconds))
        print(f"{case}, {title}, seed {seed}: {runs[-1]}", file=sys.stderr, flush=True)
    ap, ap50, seconds = map(statistics.mean, zip(*runs, strict=True))
    by_seed = f" ({', '.join(f'{one[0]:.3f}' for one in runs)})" * (seeds > 1)
    print(f"| {case} | {title} | {ap:.3f}{by_seed} | {ap50:.3f} | {seconds:,.0f} |", flush=True)


def raccoons(_: Path) -> None:
    for recipe in ("detect-small", "detect-pretrained-small"):
        row("raccoons", f"`{recipe}`", recipe, DATA / "raccoons", "data.test_share=0.25", seeds=3)


def bccd(_: Path) -> None:
    for recipe in ("detect-small", "detect-pretrained-small"):
        row("BCCD", f"`{recipe}`", recipe, DATA / "bccd")


def write_mosaics(folder: Path) -> Path:
    """Each of BCCD's splits in its own order, sixteen photos to a picture."""
    for split in ("train", "val", "test"):
        names = (DATA / f"bccd/ImageSets/Main/{split}.txt").read_text().split()
        (folder / split).mkdir(parents=True)
        for number in range(len(names) // ACROSS**2):
            picture, labels = (
                Image.new("RGB", (ACROSS * PHOTO[0], ACROSS * PHOTO[1])),
                ElementTree.Element("annotation"),
            )
            for place, name in enumerate(names[number * ACROSS**2 :][: ACROSS**2]):
                offsets = {"x": place % ACROSS * PHOTO[0], "y": place // ACROSS * PHOTO[1]}
                picture.paste(Image.open(DATA / f"bccd/JPEGImages/{name}.jpg"), (offsets["x"], offsets["y"]))
                for one in ElementTree.parse(DATA / f"bccd/Annotations/{name}.xml").findall("object"):
                    for corner in one.find("bndbox"):
                        corner.text = str(int(corner.text) + offsets[corner.tag[0]])
                    labels.append(one)
            picture.save(folder / split / f"{split}-{number}.jpg", quality=95)
            ElementTree.ElementTree(labels).write(folder / split / f"{split}-{number}.xml")
    return folder


def mosaics(scratch: Path) -> None:
    data, room = write_mosaics(scratch / "mosaics"), ("model.queries=370", "model.detections=370")
    row("mosaics", "`detect-small` on tiles", "detect-small", data, "data.tile=640")
    row("mosaics", "`detect-small` on whole pictures", "detect-small", data, *room)


def coco(scratch: Path) -> None:
    """The untrained model. pycocotools scores transformers' boxes, before its pipeline cuts them to whole pixels."""
    import torch
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
    from transformers import pipeline

    labels = DATA / "coco-tiny/annotations/instances_val2017.json"
    kfvision("import", "detect-pretrained", f"hf-hub:{DETR}", "--name", "detr", "--workspace", scratch)
    ours, seconds = kfvision("evaluate", "models:/detr/1", "--data", labels, "--workspace", scratch)
    print("| coco-tiny | the imported model | {ap:.4f} | {ap50:.4f} | {:.0f} |".format(seconds, **ours["metrics"]))

    torch.set_num_threads(1)
    started, found, detect = time.process_time(), [], pipeline("object-detection", DETR)
    with contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
        truth = COCO(labels)
        for image in truth.imgs.values():
            photo = Image.open(DATA / "coco-tiny/val2017" / image["file_name"]).convert("RGB")
            outputs = detect.model(**detect.image_processor(photo, return_tensors="pt"))
            (boxes,) = detect.image_processor.post_process_object_detection(outputs, 0, [photo.size[::-1]])
            rows = (boxes[key].tolist() for key in ("scores", "labels", "boxes"))
            for score, category, (x1, y1, x2, y2) in zip(*rows, strict=True):  # this head's rows are COCO's ids
                box = [x1, y1, x2 - x1, y2 - y1]
                found.append({"image_id": image["id"], "category_id": category, "score": score, "bbox": box})
        scorer = COCOeval(truth, truth.loadRes(found), "bbox")
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    seconds = time.process_time() - started
    print(f"| coco-tiny | transformers | {scorer.stats[0]:.4f} | {scorer.stats[1]:.4f} | {seconds:.0f} |")


CASES = {case.__name__: case for case in (raccoons, bccd, mosaics, coco)}

if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"{processor()}\n\n| data | | AP, and by seed | AP50 | CPU seconds |\n|---|---|---:|---:|---:|")
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](Path(folder))
