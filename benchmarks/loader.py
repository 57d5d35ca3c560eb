"""Images per CPU-second from prepared shards, against ImageFolder with Pillow and DALI's own file reader.

    python benchmarks/loader.py [FOLDER_OF_CLASS_FOLDERS]

Every row reads the same photos on one thread, takes the same kind of crop (8% to 100% of the area, bilinear, to
176 px, mirrored half of the time) and ends with a uint8 batch. Our rows include making the sample plan.
"""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from kfvision.data.loading.feed import Feed, LoaderName, Loading
from kfvision.data.loading.plan import StepPlan, TrainingOrder
from kfvision.data.prepared.manifest import Dataset
from kfvision.system.machine import has_dali, peak_resident_bytes
from kfvision.tasks import load_task
from kfvision.tasks.protocol import Task
from measuring import compare, processor
from photos import lay_out_photos, prepared

SIDE, BATCH_SIZE, BATCHES, ROUNDS = 176, 50, 20, 7


def images_per_cpu_second(batches: Iterator[torch.Tensor], side: int = SIDE) -> Callable[[], float]:
    def measure() -> float:
        started = time.process_time()
        for images in itertools.islice(batches, BATCHES):
            assert images.shape == (BATCH_SIZE, 3, side, side) and images.dtype == torch.uint8
        time.sleep(1)  # so that what it loads ahead counts as its own
        return BATCHES * BATCH_SIZE / (time.process_time() - started)

    return measure


def peer_batches(folder: Path) -> Iterator[torch.Tensor]:
    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    dataset = ImageFolder(folder, transforms.Compose(steps))
    sampler = RandomSampler(dataset, num_samples=BATCH_SIZE * BATCHES * (ROUNDS + 1))
    return (images for images, _ in DataLoader(dataset, BATCH_SIZE, sampler=sampler))


def dali_batches(folder: Path) -> Iterator[torch.Tensor]:
    """DALI's own ImageNet pipeline, which decodes only the crop."""
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(BATCH_SIZE, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        files, _ = fn.readers.file(file_root=str(folder), random_shuffle=True, initial_fill=BATCH_SIZE)
        images = fn.resize(fn.decoders.image_random_crop(files), size=(SIDE, SIDE))
        pipeline.set_outputs(fn.flip(images, horizontal=fn.random.coin_flip()))
    while True:
        yield torch.from_numpy(pipeline.run()[0].as_array()).permute(0, 3, 1, 2)


def our_batches(task: Task, dataset: Dataset, loader: LoaderName) -> Iterator[torch.Tensor]:
    split, method = dataset.split("train"), task.method(dataset.classes)
    order = TrainingOrder(len(split), BATCH_SIZE, seed=0)
    plan = StepPlan(split, order, order.slots(0, 1), 1, method.plan_training, task.recipe.mix)
    loading = Loading(loader, task.recipe.data.interpolation, torch.device("cpu"), processes=0)
    return (inputs.micro_batches[0].images for inputs in Feed(split, plan, range(1, 10**6), loading))


def shrink(folder: Path, target: Path, short_side: int) -> Path:
    for path in folder.glob("*/*.jpg"):
        (target / path.parent.name).mkdir(parents=True, exist_ok=True)
        image = Image.open(path).convert("RGB")
        image = transforms.Resize(min(short_side, *image.size))(image)
        image.save(target / path.parent.name / path.name, quality=90)
    return target


def main(scratch: Path) -> None:
    torch.set_num_threads(1)
    lay_out_photos(scratch)
    rivals = {"ImageFolder, original files": peer_batches(scratch / "data/train")}
    if has_dali():
        rivals["DALI's file reader, original files"] = dali_batches(scratch / "data/train")
    for encoding, label in (("compressed", "JPEG shards"), ("raw", "raw shards")):
        overrides = [f"data.size={SIDE}", "augment.min_area=0.08", "data.val_share=0", f"data.encoding={encoding}"]
        task = load_task("classify-resnet", overrides)
        dataset = prepared(task, scratch)
        if encoding == "compressed":
            shrunk = shrink(scratch / "data/train", scratch / "shrunk", dataset.form.short_side)
            rivals[f"ImageFolder, files shrunk to {dataset.form.short_side} px"] = peer_batches(shrunk)
        rivals[f"torch loader, {label}"] = our_batches(task, dataset, "torch")
        if has_dali():
            rivals[f"DALI loader, {label}"] = our_batches(task, dataset, "dali")
    print(f"{dataset.split_sizes['train']} photos, {processor()}, torch {torch.__version__}\n")
    measures = {name: images_per_cpu_second(batches) for name, batches in rivals.items()}
    compare(measures, ROUNDS, "images per CPU-second", peers=2 if has_dali() else 1)
    print(f"The peak of this process, which holds all of them, is {peak_resident_bytes() / 2**20:,.0f} MiB.\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
