"""Clips per CPU-second from prepared shards, against seeking and decoding the original files with PyAV.

    python benchmarks/video_loader.py [FOLDER_OF_LABELLED_VIDEOS]

Both sides take the same random clips on one thread, cut them alike with the same resize, and end with a uint8 batch.
The peer seeks to the key frame before the clip, converts only the frames that it keeps, and stops at the last.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import av
import torch

from kfvision.data.loading.feed import Feed, LoaderName, Loading
from kfvision.data.loading.plan import PlannedSample, Region, StepPlan, TrainingOrder, plan_step
from kfvision.data.loading.torch_loader import cut_view, stack_padded
from kfvision.media.images import Pixels
from kfvision.system.machine import has_dali
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Task
from measuring import compare, processor
from photos import DEFAULT_PHOTOS, prepared

BATCH_SIZE, BATCHES, ROUNDS = 8, 4, 5


def clips_per_cpu_second(batches: Iterator[torch.Tensor]) -> Callable[[], float]:
    def measure() -> float:
        started = time.process_time()
        assert len(list(itertools.islice(batches, BATCHES))) == BATCHES
        time.sleep(1)  # so that what it loads ahead counts as its own
        return BATCHES * BATCH_SIZE / (time.process_time() - started)

    return measure


def by_pyav(path: Path, planned: PlannedSample, seconds_per_frame: float) -> Iterator[Pixels]:
    views = list(planned.plan.views)
    scale = planned.row.sample.source_size[0] / planned.row.sample.size[0]
    crop = Region(*(int(value * scale) for value in views[0].crop))
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        container.seek(int(views[0].frame * seconds_per_frame / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            while views and frame.time >= views[0].frame * seconds_per_frame - 0.01:
                pixels = frame.to_ndarray(format="rgb24", threads=1)
                yield cut_view(pixels, views.pop(0)._replace(crop=crop), "bilinear")
            if not views:
                return


def rivals(task: Task, data: Path, scratch: Path) -> dict[str, Iterator[torch.Tensor]]:
    dataset = prepared(task, scratch, data)
    split, method, form = dataset.split("train"), task.method(dataset.classes), dataset.form
    order, paths = TrainingOrder(len(split), BATCH_SIZE, seed=0), dataset.paths("train", range(len(split)))

    def plans() -> Iterator[list[PlannedSample]]:
        return (plan_step(split, order, step, order.slots(0, 1), method.plan_training) for step in itertools.count(1))

    def peer(batch: list[PlannedSample]) -> torch.Tensor:
        clips = (by_pyav(data / paths[one.row.number], one, form.frame_step / form.frame_rate) for one in batch)
        return stack_padded([frame for clip in clips for frame in clip])

    def by(loader: LoaderName) -> Iterator[torch.Tensor]:
        plan = StepPlan(split, order, order.slots(0, 1), 1, method.plan_training, task.recipe.mix)
        feed = Feed(split, plan, range(1, 10**6), Loading(loader, "bilinear", torch.device("cpu"), processes=0))
        return (inputs.micro_batches[0].images for inputs in feed)

    loaders: tuple[LoaderName, ...] = ("torch", "dali") if has_dali() else ("torch",)
    ours = {f"{loader} loader, {form.encoding} shards": by(loader) for loader in loaders}
    return {"PyAV, original files": map(peer, plans()), **ours}


def main(scratch: Path) -> None:
    torch.set_num_threads(1)
    data = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_PHOTOS.parent / "video"
    if not data.is_dir():
        print(f"The video loader is not measured: {data} is not there. Run: python {sys.argv[0]} FOLDER_OF_CLASSES")
        return
    for recipe in ("video-small", "glore-kinetics"):
        batches = {}
        for encoding in ("compressed", "raw"):
            batches |= rivals(load_task(recipe, [f"data.encoding={encoding}"]), data, scratch)
        print(f"{recipe}, {processor()}, PyAV {av.__version__}\n")
        compare({name: clips_per_cpu_second(own) for name, own in batches.items()}, ROUNDS, "clips per CPU-second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
