"""The peer of batch prediction: a plain DataLoader script for a timm classifier's bundle, in fp32.

python benchmarks/plain_predict.py BUNDLE FOLDER OUTPUT.csv
"""

import csv
import json
import os
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, at):
        return self.transform(Image.open(self.paths[at]).convert("RGB"))


if __name__ == "__main__":
    bundle, folder, output = map(Path, sys.argv[1:])
    record = json.loads((bundle / "bundle.json").read_text())
    section, data, classes = record["recipe"]["model"], record["recipe"]["data"], record["classes"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(section["name"], num_classes=len(classes)).eval().to(device)
    model.load_state_dict(load_file(bundle / "weights.safetensors"))
    steps = [
        transforms.Resize(int(data["size"] / data["crop_share"]), transforms.InterpolationMode(data["interpolation"])),
        transforms.CenterCrop(data["size"]),
        transforms.ToTensor(),
        transforms.Normalize(section["mean"], section["std"]),
    ]
    paths = sorted(folder.rglob("*.jpg"))
    workers = len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(Photos(paths, transforms.Compose(steps)), 32, num_workers=workers)
    with torch.inference_mode(), output.open("w", newline="") as file:
        labels = (classes[one] for images in loader for one in model(images.to(device)).argmax(1).tolist())
        csv.writer(file).writerows(
            [("path", "label"), *zip((one.relative_to(folder) for one in paths), labels, strict=True)]
        )
