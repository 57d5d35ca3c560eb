"""The peer of multilabel.py: a logistic regression for each label, on DINOv2-S's frozen features.

    python benchmarks/plain_one_against_rest.py WEIGHTS LABELS.csv SPLIT VIEW RESULT.npz

With the split `train`, it fits the regressions to all files that are not in test. With `test`, it only writes that
split's features. The view is `centre`, as in plain_probe.py, or `whole`.
"""

import csv
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer
from torchvision import transforms

weights, table, split, view, result = sys.argv[1:]
rows = list(csv.DictReader(Path(table).read_text().splitlines()))
rows = [row for row in rows if (row["split"] == "test") == (split == "test")]
model = timm.create_model(
    "vit_small_patch14_dinov2.lvd142m", pretrained=True, pretrained_cfg_overlay={"file": weights}, img_size=154
).eval()
statistics = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
cutting = [transforms.Resize(176), transforms.CenterCrop(154)] if view == "centre" else [transforms.Resize((154, 154))]
cut = transforms.Compose([*cutting, transforms.ToTensor(), transforms.Normalize(*statistics)])

parts = []
with torch.inference_mode():
    for start in range(0, len(rows), 32):
        photos = [Image.open(Path(table).parent / row["file"]).convert("RGB") for row in rows[start : start + 32]]
        tokens = model.forward_features(torch.stack(list(map(cut, photos))))
        parts.append(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))
features = torch.cat(parts).numpy()

if split == "train":
    names = MultiLabelBinarizer()
    marks = names.fit_transform(row["labels"].split(";") for row in rows)
    fitted = OneVsRestClassifier(LogisticRegression(C=0.01, max_iter=1000)).fit(features, marks).estimators_
    weight, bias = np.concatenate([one.coef_ for one in fitted]), np.concatenate([one.intercept_ for one in fitted])
    np.savez(result, weight=weight, bias=bias, classes=list(names.classes_))
else:
    np.savez(result, features=features)
