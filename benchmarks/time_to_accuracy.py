"""From raw photos to a trained model: `kfvision train classify-resnet-small` against plain_fine_tuning.py.

    python benchmarks/time_to_accuracy.py [FOLDER_OF_CLASS_FOLDERS]

Each side is a whole command, on the same training files and starting weights, with a new seed in each round. Ours
starts in an empty workspace, prepares all files and validates. Scoring comes after the clock has stopped.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from commands import KFVISION, Measured, class_folders, measure
from kfvision.data.prepared.manifest import Dataset
from kfvision.launch.starting_weights import pretrained_weights
from kfvision.models.layers import IMAGENET_STATISTICS
from kfvision.steps.evaluate import evaluate
from kfvision.system.devices import has_bf16
from kfvision.tasks import load_task
from kfvision.tasks.classify.method import training_side
from measuring import processor
from photos import prepared

ROUNDS = 3
TASK = load_task("classify-resnet-small")
RECIPE: Any = TASK.recipe
STAGES = ["conv1", "bn1", "layer1", "layer2", "layer3", "layer4"]
PEERS = {
    "plain script, all layers": {
        "side": 160,
        "test_side": 160,
        "epochs": 2,
        "batch_size": 32,
        "lr": 0.002,
        "min_area": 0.35,
        "frozen": [],
        "keeps_statistics": False,
        "zero_head": False,
        "quick_scale": 1,
        "cycle": {},
    },
    "plain script, our settings": {
        "side": training_side(RECIPE.data.size, RECIPE.augment.size_share),
        "test_side": RECIPE.data.size,
        "epochs": 1,
        "batch_size": RECIPE.train.batch_size,
        "lr": RECIPE.optimizer.lr,
        "min_area": RECIPE.augment.min_area,
        "frozen": STAGES[: -RECIPE.model.trained_stages],
        "keeps_statistics": RECIPE.model.keep_bn_statistics,
        "zero_head": RECIPE.model.zero_head,
        "quick_scale": RECIPE.optimizer.norm_lr_scale,
        "cycle": {"anneal_strategy": "linear"}
        | dict.fromkeys(("base_momentum", "max_momentum"), RECIPE.optimizer.momentum),
    },
}
OURS = {"kfvision": [], "kfvision, two epochs": ["train.epochs=2"]}


def lay_out(data: Path, scratch: Path) -> dict[str, Any]:
    """Links to the files of our splits, and the settings that all peers share."""
    dataset = prepared(TASK, scratch, data)
    for split, size in dataset.split_sizes.items():
        for path in dataset.paths(split, range(size)):
            (scratch / split / path).parent.mkdir(parents=True, exist_ok=True)
            (scratch / split / path).symlink_to(data / path)
    start = pretrained_weights(TASK, dataset.workspace)
    return {
        "model": RECIPE.model.name,
        "weights": str(dataset.workspace.weights().local_path(start.key)),
        "statistics": IMAGENET_STATISTICS,
        "bf16": has_bf16(torch.device("cpu")),
        "train": str(scratch / "train"),
        "result": str(scratch / "result.pt"),
    }


def by_peer(settings: dict[str, Any], scratch: Path, split: str = "test") -> tuple[Measured, float]:
    (scratch / "settings.json").write_text(json.dumps(settings))
    done = measure(sys.executable, Path(__file__).with_name("plain_fine_tuning.py"), scratch / "settings.json")
    cutting = [transforms.Resize(int(settings["test_side"] / 0.875)), transforms.CenterCrop(settings["test_side"])]
    ending = [transforms.ToTensor(), transforms.Normalize(*IMAGENET_STATISTICS)]
    photos = ImageFolder(scratch / split, transforms.Compose(cutting + ending))
    model = timm.create_model(settings["model"], num_classes=len(photos.classes)).eval()
    model.load_state_dict(torch.load(settings["result"], weights_only=True))
    with torch.no_grad():
        right = sum(int((model(images).argmax(1) == classes).sum()) for images, classes in DataLoader(photos, 32))
    return done, right / len(photos)


def by_us(data: Path, workspace: Path, seed: int, *overrides: str) -> tuple[Measured, float]:
    words = "train", "classify-resnet-small", "--data", data, "--workspace", workspace, f"-otrain.seed={seed}", "--json"
    done = measure(KFVISION, *words, *(f"-o{one}" for one in overrides))
    result = json.loads(done.output)
    dataset = Dataset.open(str(workspace / "datasets" / result["dataset"]["id"]))
    return done, evaluate(result["training"]["bundle"], dataset.store.uri).summary["metrics"]["top1"]


def main(data: Path, scratch: Path) -> None:
    shared, runs = lay_out(data, scratch), {name: [] for name in (*PEERS, *OURS)}
    for seed in range(ROUNDS):
        for name, settings in PEERS.items():
            runs[name].append(by_peer(shared | settings | {"seed": seed}, scratch))
        for number, (name, overrides) in enumerate(OURS.items()):
            runs[name].append(by_us(data, scratch / f"workspace-{seed}-{number}", seed, *overrides))
    print(
        f"{processor()}\n\n| | seconds | times sooner | test top-1: mean, and by seed | peak MiB |\n|---|" + "---:|" * 4
    )
    for name, own in runs.items():
        ratios = [
            peer.seconds / done.seconds for (peer, _), (done, _) in zip(runs[next(iter(PEERS))], own, strict=True)
        ]
        seconds, peak = statistics.median(done.seconds for done, _ in own), max(done.peak_mib for done, _ in own)
        sooner = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        scores = f"{statistics.mean(top1 for _, top1 in own):.3f} ({', '.join(f'{top1:.3f}' for _, top1 in own)})"
        print(f"| {name} | {seconds:.0f} | {sooner} | {scores} | {peak:,.0f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(class_folders(), Path(folder))
