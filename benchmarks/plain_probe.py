"""The peer of against_a_probe.py: logistic regression on frozen DINOv2-S features, with nothing tuned.

    python benchmarks/plain_probe.py FOLDER WEIGHTS

FOLDER holds train/ and test/, each with class folders. It prints the test samples' classes and the predicted ones.
"""

import json
import sys

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

folder, weights = sys.argv[1:]
model = timm.create_model(
    "vit_small_patch14_dinov2.lvd142m", pretrained=True, pretrained_cfg_overlay={"file": weights}, img_size=154
).eval()
cutting = [transforms.Resize(176), transforms.CenterCrop(154), transforms.ToTensor()]
transform = transforms.Compose([*cutting, transforms.Normalize(*map(model.pretrained_cfg.get, ("mean", "std")))])


@torch.inference_mode()
def features_of(split):
    photos, parts = ImageFolder(f"{folder}/{split}", transform), []
    for images, _ in DataLoader(photos, 32):
        tokens = model.forward_features(images)
        parts.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
    return torch.cat(parts).numpy(), [photos.classes[number] for number in photos.targets]


classifier = LogisticRegression(C=0.01, max_iter=1000).fit(*features_of("train"))
features, labels = features_of("test")
print(json.dumps([labels, classifier.predict(features).tolist()]))
