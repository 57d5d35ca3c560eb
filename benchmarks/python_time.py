"""What loading costs the training process's own Python threads, for each sample of each published recipe.

    python benchmarks/python_time.py [RECIPE...]

It is the CPU time of those threads with DALI as the loader, for one of eight workers. DALI's copy of the finished batch
is left out, since a GPU makes that by itself. The peer is the same loader without processes.
"""

import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import torch
from nvidia.dali.plugin.pytorch import feed_ndarray

from kfvision.data.loading.feed import Feed, Loading
from kfvision.data.loading.plan import StepPlan, TrainingOrder
from kfvision.system.machine import peak_resident_bytes
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Method
from measuring import processor
from photos import DEFAULT_PHOTOS, lay_out_photos, prepared

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from synthetic_rooms import write_rooms

WORKERS, WARM_UP, ROUNDS = 8, 3, 5
DATA: dict[str, tuple[Callable[[Path], Path], int]] = {  # with the steps of a round
    "resnet50-imagenet": (lambda scratch: lay_out_photos(scratch, DEFAULT_PHOTOS), 12),
    "salience-detr-coco": (lambda _: DEFAULT_PHOTOS, 20),
    "fastpose-coco": (lambda _: DEFAULT_PHOTOS, 8),
    "glore-kinetics": (lambda _: DEFAULT_PHOTOS.parent / "video", 8),
    "lgt-net-mp3d": (lambda scratch: write_rooms(scratch / "rooms", 30), 20),
}


def python_seconds(earlier: set[threading.Thread]) -> float:
    """Without the threads of earlier rounds, whose time would drop out when they end."""
    threads = set(threading.enumerate()) - earlier
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def microseconds(method: Method, plan: StepPlan, steps: int, processes: int) -> float:
    copying, earlier = [0.0], set(threading.enumerate()) - {threading.main_thread()}

    def copy(*given: object, **more: object) -> None:
        started = time.thread_time()
        feed_ndarray(*given, **more)
        copying[0] += time.thread_time() - started

    marks, loading = [], Loading("dali", "bilinear", torch.device("cpu"), processes)
    with (
        patch("kfvision.data.loading.dali_loader.feed_ndarray", copy),
        closing(Feed(plan.split, plan, range(1, 10**6), loading)) as feed,
    ):
        for _, inputs in zip(range(WARM_UP + steps), feed, strict=False):
            method.counts(inputs.micro_batches[0])  # as a step does, which may unpack the plans
            marks.append(python_seconds(earlier) - copying[0])
    return (marks[-1] - marks[WARM_UP - 1]) / (steps * len(plan.slots)) * 1e6


def row(name: str, scratch: Path) -> str:
    task, (find_data, steps) = load_task(name), DATA[name]
    dataset = prepared(task, scratch, find_data(scratch))
    split, method, batch_size = dataset.split("train"), task.method(dataset.classes), task.recipe.train.batch_size
    if (items := task.count_items(dataset.labels_of("train"))) is not None:
        split.list_items(items)
    order = TrainingOrder(len(split), batch_size, 0, task.batch_groups(split.source_sizes))
    slots, fit = order.slots(0, WORKERS if batch_size >= WORKERS else 1), method.reads_whole_batch
    plan = StepPlan(split, order, slots, 1, method.plan_training, task.recipe.mix, method.fit_to_batch if fit else None)
    rounds = [[microseconds(method, plan, steps, processes) for processes in (0, 1)] for _ in range(ROUNDS)]
    (peer, ours), ratios = map(statistics.median, zip(*rounds, strict=True)), [ours / peer for peer, ours in rounds]
    spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
    return f"| {name} | {len(slots)} | {peer:,.0f} | {ours:,.0f} | {spread} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"Microseconds for each sample, on {processor()}\n")
    print(f"| | samples a step | without processes | with one | ratio | range over {ROUNDS} rounds |")
    print("|---|" + "---:|" * 5)
    for recipe in sys.argv[1:] or DATA:
        with tempfile.TemporaryDirectory() as folder:
            print(row(recipe, Path(folder)), flush=True)
    print(f"\nThe peak of this process is {peak_resident_bytes() / 2**20:,.0f} MiB.\n")
