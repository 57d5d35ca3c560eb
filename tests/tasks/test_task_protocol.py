"""A task shaped like detection passes through the shared code: pictures of varied size, and any number of boxes."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from helpers import prepared, train_here
from kfvision.api import ExtraInput, Found, InputError, LabelledFile, Method, Model, Region, SamplePlan, Task, View
from kfvision.inference.bundle import Bundle
from kfvision.release.serving import ServedModel
from kfvision.steps.evaluate import evaluate
from kfvision.tasks import load_task


class Unit(ExtraInput):
    """The pixels that count as one, in a prediction."""

    name = "unit"

    def from_label(self, label):
        return 1

    def from_json(self, value, where):
        if not isinstance(value, int):
            raise InputError(f"{where} is no whole number.")
        return value


class BoxedArea(Task, Method):
    """Predicts how many of the source file's pixels lie in boxes."""

    metric_names = ("close",)
    extra_input = Unit()

    def find_files(self, source):
        labels = json.loads(source.store.read("boxes.json"))
        return Found([LabelledFile(e, labels[e.key], None) for e in source.entries if e.key in labels], "boxes.json")

    def classes_in(self, label):
        return ["box"] * len(label)

    def stored_sides(self):
        return 40, 80

    def score(self, prediction, label):
        return {"close": abs(prediction["area"] - sum(side * side for *_, side in label)) < 100}

    def metrics(self, scores):
        return {"close": float(scores["close"].to_numpy().mean())}

    def method(self, classes):
        return self

    def build_model(self):
        return torch.nn.Conv2d(3, 1, 1, bias=False)

    def plan_training(self, sample, random):
        scale = random.uniform(0.4, 0.8)
        size = tuple(round(side * scale) for side in sample.source_size)
        shrink = size[0] * size[1] / (sample.source_size[0] * sample.source_size[1])
        areas = np.array([side * side * shrink for *_, side in sample.label], np.float32)
        return SamplePlan((View(Region(0, 0, *sample.size), size, flip=random.random() < 0.5),), {"areas": areas})

    def plan_inference(self, sample):
        return SamplePlan((View(Region(0, 0, *sample.size), tuple(side // 2 for side in sample.source_size)),), {})

    def counts(self, batch):
        return {"area": sum(len(plan.targets["areas"]) for plan in batch.plans)}

    def losses(self, model, batch):
        areas = batch.targets["areas"].split([len(plan.targets["areas"]) for plan in batch.plans])
        truth = torch.stack([boxes.sum() for boxes in areas])
        return {"area": (model(batch.images / 255).sum((1, 2, 3)) - truth).abs().sum()}

    def predict(self, model, batch):
        areas = model(batch.images / 255).sum((1, 2, 3)).tolist()
        return [{"area": 4 * area / sample.extra} for area, sample in zip(areas, batch.samples, strict=True)]


def test_a_task_with_boxes_needs_no_change_to_shared_code(tmp_path):
    (tmp_path / "data").mkdir()
    labels = {f"{n}.png": [[4 + 24 * box, 6, 16 + n % 5] for box in range(n % 4)] for n in range(60)}
    for number, (name, boxes) in enumerate(labels.items()):
        image = Image.new("RGB", (80 + 2 * number, 60 + 4 * (number % 7)))
        for left, top, side in boxes:
            ImageDraw.Draw(image).rectangle((left, top, left + side - 1, top + side - 1), fill="white")
        image.save(tmp_path / "data" / name)
    (tmp_path / "data/boxes.json").write_text(json.dumps(labels))
    (tmp_path / "boxes.yaml").write_text(
        f"task: {__name__}:BoxedArea\nmodel.name: linear\ntrain.batch_size: 4\noptimizer.lr: 0.05"
    )

    task = load_task(str(tmp_path / "boxes.yaml"), ["data.test_share=0.2"])
    dataset, summary = prepared(task, tmp_path / "data", tmp_path / "ws")
    run = train_here(task, dataset)
    assert summary["class_counts"] == {"box": 90} and run.folder.read_result()["val_metrics"]["close"] == 1
    assert evaluate(run.folder.bundle.uri, dataset.store.uri).summary["metrics"] == {"close": 1}

    bundle, file = Bundle(run.folder.bundle), tmp_path / "data/3.png"
    with Model(bundle) as model:
        in_pixels, in_tens = (answer["area"] for answer in model.predict([file, file], boxes=[1, 10]))
        with pytest.raises(InputError, match=r"boxes\[0\] is no whole number"):
            model.predict([file], boxes=["ten"])
    (served,) = ServedModel(bundle).predict({"image": [file], "unit": ["10"]})
    assert in_tens == pytest.approx(in_pixels / 10) == served["area"]
