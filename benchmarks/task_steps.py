"""A step of each small recipe, against the same model, losses and batches in a plain eager loop.

    python benchmarks/task_steps.py [TASK...]

Each side has a process of its own, since allocator settings and peak memory belong to one. They take turns.
Both use our loader on generated data, and the precision that `auto` picks.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from kfvision.data.loading.batch import Batch
from kfvision.data.loading.feed import Feed
from kfvision.data.prepared.manifest import Dataset
from kfvision.launch.torchrun import CPU_MALLOC_SETTINGS
from kfvision.system.devices import has_bf16
from kfvision.system.machine import peak_resident_bytes, usable_cores
from kfvision.tasks import load_task
from kfvision.training.batch_norm import frozen_layers
from kfvision.training.run import Run
from measuring import processor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))
from helpers import prepared, start_run, texture
from synthetic_boxes import write_scenes
from synthetic_keypoints import write_figures
from synthetic_rooms import write_rooms
from synthetic_videos import write_motions

STEPS, ROUNDS = 4, 9


def write_photos(folder: Path) -> Path:
    for seed in range(60):
        (folder / str(seed % 2)).mkdir(parents=True, exist_ok=True)
        texture(seed, 320, 240).save(folder / f"{seed % 2}/{seed}.jpg")
    return folder


DATA: dict[str, Callable[[Path], Path]] = {
    "classify": write_photos,
    "detect": lambda folder: write_scenes(folder, 60),
    "keypoints": lambda folder: write_figures(folder, 60),
    "video": lambda folder: write_motions(folder, 12, side=128),
    "layout": lambda folder: write_rooms(folder, 60),
}


def plain_step(run: Run) -> Callable[[Batch], object]:
    model, section = run.method.build_model(), run.task.recipe.optimizer
    model.load_state_dict(run.learner.model.state_dict())
    run.learner.model.to("meta")  # or the peer's memory would count a second model
    for name in frozen_layers(model, run.task.recipe.model):
        model.get_submodule(name).eval()
    optimizer = getattr(torch.optim, section.name)([one for one in model.parameters() if one.requires_grad], 1e-4)

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        batch, counts = replace(batch, images=batch.images.contiguous()), run.method.counts(batch)
        with torch.autocast("cpu", enabled=run.settings.precision == "bf16"):
            losses = run.method.losses(model, batch)
        sum(total / (counts[name] or 1) for name, total in losses.items()).backward()
        if section.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), section.clip_norm)
        optimizer.step()

    return step


def serve(name: str, dataset_uri: str, is_plain: bool, orders: Connection) -> None:
    run = start_run(load_task(f"{name}-small", ["train.epochs=200"]), Dataset.open(dataset_uri))
    run.start_loading()
    step = plain_step(run) if is_plain else lambda batch: run.learner.step(1, [batch], run.method.counts(batch), 1e-4)

    def timed(steps: int) -> tuple[float, float]:
        started, waited = time.perf_counter(), 0.0
        for _ in range(steps):
            inputs, seconds = run.next_inputs()
            step(inputs.micro_batches[0])
            waited += seconds
        return time.perf_counter() - started, waited

    while orders.recv():
        orders.send(timed(STEPS)[0])
    peak = peak_resident_bytes()
    if is_plain:
        with FlopCounterMode(display=False) as counter:
            timed(STEPS)
        orders.send((peak, counter.get_total_flops()))
    else:
        timed(STEPS)  # these were loaded during the peer's turn
        seconds, waited = timed(3 * STEPS)
        started = time.perf_counter()
        list(Feed(run.train_split, run.step_plan, range(1, 3 * STEPS + 1), replace(run.loading, processes=0)))
        orders.send((peak, waited / seconds, (time.perf_counter() - started) / seconds))


def row(name: str, scratch: Path, peak_flops: float) -> str:
    dataset, sides = prepared(load_task(f"{name}-small"), DATA[name](scratch / name), scratch / "workspace")[0], []
    for is_plain in (True, False):
        ours, theirs = multiprocessing.Pipe()
        with patch.dict(os.environ, {} if is_plain else CPU_MALLOC_SETTINGS):
            multiprocessing.get_context("spawn").Process(
                target=serve, args=(name, dataset.store.uri, is_plain, theirs)
            ).start()
        theirs.close()
        ours.send(True)
        ours.recv()  # it warms up
        sides.append(ours)

    def ask(side: Connection, goes_on: bool) -> Any:
        side.send(goes_on)
        return side.recv()

    rounds = [[ask(side, True) for side in sides] for _ in range(ROUNDS)]
    (plain_bytes, flops), (our_bytes, waiting, loading) = (ask(side, False) for side in sides)
    ratios = [plain / ours for plain, ours in rounds]
    seconds = statistics.median(ours for _, ours in rounds)
    speed = f"{seconds / STEPS:.2f} | {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    shares = f"{flops / seconds / peak_flops:.0%} | {waiting:.1%} | {loading:.1%}"
    return f"| {name}-small | {speed} | {shares} | {our_bytes / 2**20:,.0f} | {our_bytes / plain_bytes:.2f} |"


def peak_flops() -> float:
    """Of a large matrix product, in the precision that `auto` picks."""
    matrix, times = torch.randn(2048, 2048).to(torch.bfloat16 if has_bf16(torch.device("cpu")) else torch.float32), []
    for _ in range(10):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


if __name__ == "__main__":
    peak = peak_flops()
    print(f"{usable_cores()} cores of {processor()}, with a peak of {peak / 1e9:.0f} GFLOP/s\n")
    print("| | seconds | speed ratio | of the peak | waiting for data | loading alone | peak MiB | memory ratio |")
    print("|---|" + "---:|" * 7)
    with tempfile.TemporaryDirectory() as folder:
        for task in sys.argv[1:] or DATA:
            print(row(task, Path(folder), peak), flush=True)
