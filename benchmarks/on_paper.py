"""What ResNet-50 on ImageNet would ask of storage, loaders and network, from sizes and rates measured here.

    python benchmarks/on_paper.py [FOLDER_OF_PHOTOS]

The GPU's rate and the links' are assumptions.
"""

import statistics
import tempfile
from pathlib import Path

import torch

from kfvision.tasks import load_task
from loader import images_per_cpu_second, our_batches
from photos import lay_out_photos, prepared

IMAGENET_IMAGES, PER_GPU_SECOND, BATCH_PER_GPU, GPUS_PER_NODE = 1_281_167, 2800, 256, 8
NVLINK_BYTES_PER_S, NETWORK_BYTES_PER_S = 450e9, 100e9 / 8  # one way: an H100's, and a node's


def ring_seconds(size: float, members: int, bytes_per_s: float) -> float:
    return 2 * (members - 1) / members * size / bytes_per_s


def main(scratch: Path) -> None:
    torch.set_num_threads(1)
    lay_out_photos(scratch)
    task = load_task("resnet50-imagenet", ["data.val_share=0"])
    dataset = prepared(task, scratch)
    split = dataset.split("train")
    image_bytes = statistics.mean(row.position.length for row in split.rows(range(len(split))))
    measure = images_per_cpu_second(our_batches(task, dataset, "torch"), task.recipe.data.size)
    per_core = statistics.median(measure() for _ in range(3))
    model = task.method([str(number) for number in range(1000)]).build_model()
    gradient_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
    print(f"{image_bytes / 1e3:.0f} kB an image, so {image_bytes * IMAGENET_IMAGES / 1e9:.0f} GB of shards.")
    print(f"{per_core:.0f} images per CPU-second. {gradient_bytes / 1e6:.0f} MB of gradients.\n")
    print("| GPUs | images/s | epoch, s | storage, GB/s | loader cores | all-reduce, of a step |\n|" + "---:|" * 6)
    for gpus in (8, 64):
        rate = gpus * PER_GPU_SECOND
        reducing_s = ring_seconds(gradient_bytes, GPUS_PER_NODE, NVLINK_BYTES_PER_S)
        reducing_s += ring_seconds(gradient_bytes, gpus // GPUS_PER_NODE, NETWORK_BYTES_PER_S)
        needs = f"{rate * image_bytes / 1e9:.1f} | {rate / per_core:.0f}"
        share = reducing_s * PER_GPU_SECOND / BATCH_PER_GPU
        print(f"| {gpus} | {rate:,} | {IMAGENET_IMAGES / rate:.0f} | {needs} | {share:.1%} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
