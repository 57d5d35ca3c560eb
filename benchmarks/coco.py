"""COCO's figures at the size of its val split, against pycocotools, and the time of the gate's bootstrap there.

    python benchmarks/coco.py

Both sides start from their own form of the same seeded boxes or poses in memory, and end with all figures.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfvision.gate.bootstrap import paired_bootstrap
from kfvision.tasks import load_task
from measuring import processor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from simulated_coco import by_pycocotools, in_our_form, scores_of, simulate

IMAGES = 5000


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def row(name: str, kind: str, classes: int, detections: int) -> str:
    task, (content, found) = load_task(name), simulate(0, IMAGES, classes, detections, kind == "keypoints")
    pairs = in_our_form(content, found)
    ours, our_s = timed(lambda: task.metrics(scores_of(task, pairs)))
    theirs, their_s = timed(lambda: by_pycocotools(content, found, kind))
    gap = max(abs(one - other) for one, other in zip(ours.values(), theirs, strict=True))
    tables = scores_of(task, pairs), scores_of(task, in_our_form(content, found[::2]))
    _, gate_s = timed(lambda: paired_bootstrap(task, *tables, 0.95))
    sizes = f"{name}: {len(content['annotations']):,} truths, {len(found):,} found"
    return f"| {sizes} | {their_s:.1f} | {our_s:.2f} | {their_s / our_s:.1f} | {gap:.0e} | {gate_s:.1f} |"


if __name__ == "__main__":
    print(f"{IMAGES:,} images, CPU seconds on {processor()}\n")
    print("| | pycocotools | kfvision | ratio | largest difference | bootstrap |\n|---|---:|---:|---:|---:|---:|")
    print(row("detect", "bbox", 80, 100), flush=True)
    print(row("keypoints", "keypoints", 1, 20))
