"""Samples per second of the whole loop on one GPU, loader included, against a well-set plain script.

    python benchmarks/gpu_loop.py [FOLDER_OF_PHOTOS]

The peer reads the original files with ImageFolder, in a DataLoader process for each core, and trains in bf16 and
channels-last with fused AdamW. Both take the same kind of crop.
"""

import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from kfvision.launch.job import describe_job
from kfvision.machine import has_dali, usable_cores
from kfvision.tasks import load_task
from kfvision.training.curves import read_curves
from kfvision.training.folder import TrainingFolder
from kfvision.training.loop import train
from kfvision.training.run import Run
from kfvision.training.world import World
from measuring import compare, processor
from photos import lay_out_photos, prepared

MODELS, SIDE, BATCH_SIZE, WARM_STEPS, STEPS, ROUNDS = ("resnet50", "resnet18"), 224, 256, 20, 40, 3
DEVICE = torch.device("cuda", 0)


def plain_script(name: str, scratch: Path) -> Callable[[], float]:
    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    dataset = ImageFolder(scratch / "data/train", transforms.Compose(steps))
    model = timm.create_model(name, num_classes=2).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def measure() -> float:
        # Twice the steps, so that the workers are as busy at the end of the timed ones as at their start.
        sampler = RandomSampler(dataset, num_samples=BATCH_SIZE * 2 * (WARM_STEPS + STEPS))
        loader = DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=usable_cores(), pin_memory=True)
        times = []
        for step, (images, labels) in zip(range(WARM_STEPS + STEPS), loader, strict=False):
            images = images.to(DEVICE, non_blocking=True).contiguous(memory_format=torch.channels_last) / 255
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels.to(DEVICE, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step + 1 in (WARM_STEPS, WARM_STEPS + STEPS):
                torch.cuda.synchronize()
                times.append(time.perf_counter())
        return STEPS * BATCH_SIZE / (times[1] - times[0])

    return measure


def our_loop(name: str, scratch: Path, *overrides: str) -> Callable[[], float]:
    settings = [
        *(f"model.name={name}", "model.pretrained=false", f"data.size={SIDE}", "augment.min_area=0.08"),
        *(f"train.batch_size={BATCH_SIZE}", "train.epochs=1000000", f"train.max_steps={2 * (WARM_STEPS + STEPS)}"),
        *("data.val_share=0", "validation.every_epochs=null", *overrides),
    ]
    attempts = itertools.count()

    def measure() -> float:
        task = load_task("classify", [*settings, f"train.attempt={next(attempts)}"])
        dataset = prepared(task, scratch)
        job = describe_job(task, dataset)
        folder = TrainingFolder(dataset.workspace.training(job.id))
        folder.write_job(job)
        run = Run(folder, World(device=DEVICE))
        train(run, lambda: run.history.step == WARM_STEPS + STEPS)
        timed = (point for point in read_curves(folder.curves) if point["step"] > WARM_STEPS)
        return statistics.harmonic_mean(point["samples_per_second"] for point in timed)

    return measure


def main(scratch: Path) -> None:
    lay_out_photos(scratch)
    torch.backends.cudnn.benchmark = True
    for name in MODELS:
        rivals = {"plain script": plain_script(name, scratch)}
        for loader in ("torch", "dali") if has_dali() else ("torch",):
            rivals[f"kfvision, {loader} loader"] = our_loop(name, scratch, f"data.loader={loader}")
        rivals["kfvision, `train.compile=inductor`"] = our_loop(name, scratch, "train.compile=inductor")
        hardware = f"{torch.cuda.get_device_name()}, {usable_cores()} cores of {processor()}"
        print(f"{name} at {SIDE} px, batch {BATCH_SIZE}, {hardware}, torch {torch.__version__}\n")
        compare(rivals, ROUNDS, "samples per second")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
