"""Samples per second of a training step under each choice that `auto` makes, against a plain eager loop.

    python benchmarks/step.py

It runs on the GPU if there is one. The batch is made up and already on the device, so no loader is timed.
"""

import time
from collections.abc import Callable
from random import Random

import timm
import torch

from kfvision.data.loading.batch import assemble
from kfvision.data.prepared.samples import Sample
from kfvision.system.devices import has_bf16
from kfvision.system.machine import usable_cores
from kfvision.tasks import load_task
from kfvision.training.auto_settings import choose
from kfvision.training.distributed import World
from kfvision.training.learner import Learner
from measuring import compare, processor

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
MODEL, SIDE, BATCH_SIZE, STEPS = ("resnet50", 224, 256, 20) if ON_GPU else ("resnet18", 160, 32, 3)
CLASSES, ROUNDS = 10, 5


def samples_per_second(step: Callable[[], object]) -> Callable[[], float]:
    def measure() -> float:
        started = time.perf_counter()
        for _ in range(STEPS):
            step()
        if ON_GPU:
            torch.cuda.synchronize()
        return STEPS * BATCH_SIZE / (time.perf_counter() - started)

    return measure


def plain_step() -> Callable[[], object]:
    model = timm.create_model(MODEL, num_classes=CLASSES).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    images = torch.randn(BATCH_SIZE, 3, SIDE, SIDE, device=DEVICE)
    labels = torch.arange(BATCH_SIZE, device=DEVICE) % CLASSES

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def our_step(*overrides: str) -> tuple[str, Callable[[], object]]:
    task = load_task("classify", [f"model.name={MODEL}", "model.pretrained=false", f"data.size={SIDE}", *overrides])
    method, choices = task.method([str(number) for number in range(CLASSES)]), choose(task.recipe, DEVICE)
    learner = Learner(method, method.build_model(), choices, World(device=DEVICE))
    samples = [Sample(str(number % CLASSES), (SIDE, SIDE), (SIDE, SIDE)) for number in range(BATCH_SIZE)]
    images = torch.randint(256, (BATCH_SIZE, 3, SIDE, SIDE), dtype=torch.uint8)
    batch = assemble(images, samples, [method.plan_training(sample, Random(0)) for sample in samples], DEVICE)
    return f"{choices.precision}, {choices.memory_format}", lambda: learner.step(1, [batch], method.counts(batch), 1e-3)


def main() -> None:
    torch.backends.cudnn.benchmark = True
    rivals = {"plain loop, fp32": samples_per_second(plain_step())}
    auto, _ = our_step()
    for precision in ("fp32", "bf16") if has_bf16(DEVICE) else ("fp32",):
        for memory_format in ("contiguous", "channels_last"):
            name, step = our_step(f"train.precision={precision}", f"train.memory_format={memory_format}")
            rivals[f"kfvision, {name}" + " (`auto`)" * (name == auto)] = samples_per_second(step)
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{usable_cores()} cores of {processor()}"
    print(f"{MODEL} at {SIDE} px, batch {BATCH_SIZE}, {hardware}, torch {torch.__version__}\n")
    compare(rivals, ROUNDS, "samples per second")


if __name__ == "__main__":
    main()
