"""Detection and keypoints beyond their files and figures: batches, given boxes, and real workers."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import kfvision_json, manifest, options, prepared, train_here
from kfvision.api import evaluate, load_model
from kfvision.data.loading.batch import assemble
from kfvision.data.loading.plan import TrainingOrder
from kfvision.data.prepared.samples import Sample
from kfvision.errors import InputError
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.storage import open_store
from kfvision.tasks import load_task
from kfvision.tasks.keypoints.boxes import Boxes
from simulated_coco import by_pycocotools
from tiny_tasks import TINY_TASKS

DETECT, KEYPOINTS = TINY_TASKS["detect"], TINY_TASKS["keypoints"]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 60), st.integers(1, 9), st.integers(0, 99))
def test_groups_share_batches_and_each_epoch_still_has_each_sample_once(samples, batch_size, seed):
    groups = np.random.RandomState(seed).randint(3, size=samples)
    order = TrainingOrder(samples, batch_size, seed, groups)
    batches = [order.row_numbers(step, range(batch_size)) for step in range(1, 3 * samples // batch_size + 2)]
    assert all(sorted(epoch) == list(range(samples)) for epoch in np.ravel(batches)[: 3 * samples].reshape(3, -1))
    assert sum(len(set(groups[batch])) > 1 for batch in batches[: samples // batch_size]) <= 2


def test_a_batch_of_empty_images_has_a_finite_loss_that_reaches_every_parameter():
    method, sample = DETECT.task().method(["a"]), Sample({"objects": []}, (96, 96), (96, 96))
    plan, model = method.plan_training(sample, Random(0)), method.build_model()
    images = torch.randint(256, (2, 3, *plan.views[0].size), dtype=torch.uint8)
    batch = assemble(images, [sample] * 2, [method.fit_to_batch(plan, [plan] * 2, Random(0))] * 2, torch.device("cpu"))
    sum((losses := method.losses(model, batch)).values()).backward()
    assert losses["class"] > 0 and losses["l1"] == 0 and not any(method.counts(batch).values())
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())  # or DDP would wait for it


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    """The data, and a barely trained bundle of each task."""
    data, tasks = (
        KEYPOINTS.write(tmp_path_factory.mktemp("figures")),
        (tiny.task("train.max_steps=1") for tiny in (KEYPOINTS, DETECT)),
    )
    return data, *(train_here(task, prepared(task, data, f"{data}-ws")[0]).folder.bundle.uri for task in tasks)


def test_keypoints_look_at_given_boxes_a_detectors_or_the_whole_image(figures, tmp_path, monkeypatch):
    data, model, detector = figures
    monkeypatch.setattr("kfvision.tasks.keypoints.boxes._LEAST_SCORE", 0)

    def boxes_of(boxes="", detector=""):
        result = load_model(model).predict([data / "0.jpg", data / "1.jpg"], boxes=boxes or None, detector=detector)
        return [sorted(person["box"] for person in one["persons"]) for one in result]

    assert boxes_of() == [[[0, 0, 192, 160]]] * 2
    (file := tmp_path / "boxes.json").write_text(
        '{"0.jpg": [[1, 2, 30, 40], {"box": [90, 80, 150, 160]}], "1.jpg": []}'
    )
    assert boxes_of(file) == [[[1, 2, 30, 40], [90, 80, 150, 160]], []]
    found = load_model(detector).predict([data / "0.jpg", data / "1.jpg"])
    file.write_text(json.dumps({"predictions": found}))
    assert boxes_of(file) == boxes_of(detector=detector) and len(boxes_of(file)[0]) > 1
    for text, words in (
        ('{"0.jpg": []}', "no entries for .*1.jpg"),
        ('{"0.jpg": [[5, 5, 1, 9]]}', "is not a box"),
        ("[", "is not JSON"),
        ("3", "neither"),
        ('{"0.jpg": [[0.1, 0.1, 0.5, 1]]}', "in pixels"),
    ):
        file.write_text(text)
        with pytest.raises(InputError, match=words):
            boxes_of(file)


def test_an_evaluation_names_where_its_boxes_came_from(figures, tmp_path):
    data, model, detector = figures
    assert evaluate(model, data=data, workspace=tmp_path)["evaluation"]["boxes_from"] == "the labels"
    assert evaluate(model, data=data, workspace=tmp_path, detector=detector)["evaluation"]["boxes_from"] == detector
    with pytest.raises(InputError, match="takes no boxes"):
        evaluate(detector, data=data, workspace=tmp_path, detector=detector)


@pytest.mark.long
@pytest.mark.parametrize(("tiny", "kind"), [(DETECT, "bbox"), (KEYPOINTS, "keypoints")], ids=["bbox", "keypoints"])
def test_three_workers_validate_to_the_figures_of_pycocotools(tiny, kind, tmp_path):
    """Raw shards hold the files' own pixels, so the bundle predicts what the workers scored."""
    own = (
        "data.encoding=raw",
        "data.decoder=pillow",
        "data.val_share=0.4",
        "train.max_steps=80",
        "validation.every_steps=80",
    )
    data, own = tiny.write(tmp_path / "data"), (*own, "optimizer.lr=0.003", "checkpoint.every_steps=80")
    words = tiny.recipe, "--data", data, "--workspace", tmp_path / "ws", *options(*tiny.settings, *own)
    training = kfvision_json("train", *words, "--procs", 3)["training"]
    bundle, content = Bundle(open_store(training["bundle"])), json.loads(next(data.glob("*.json")).read_text())
    rows = [row for row in manifest(prepared(tiny.task(*own), data, tmp_path / "ws")[0]) if row["split"] == "val"]
    files, boxes = (
        ((data / row["path"]).read_bytes() for row in rows),
        (bundle.task.extra_of(json.loads(row["label"])) for row in rows),
    )
    truths, found = [], []
    for number, (row, prediction) in enumerate(zip(rows, Predictor(bundle).predict(files, boxes), strict=True)):
        image = int(Path(row["path"]).stem)
        for one in (one for one in content["annotations"] if one["image_id"] == image):
            area = one["bbox"][2] * one["bbox"][3] * (0.53 if kind == "keypoints" else 1)
            truths.append(
                one | {"id": len(truths) + 1, "image_id": number, "area": area, "iscrowd": 0, "num_keypoints": 13}
            )
        for one in prediction.get("boxes") or prediction["persons"]:
            x1, y1, x2, y2 = one["box"]
            place = (
                {"keypoints": np.ravel(list(one["joints"].values())).tolist()}
                if "joints" in one
                else {"bbox": [x1, y1, x2 - x1, y2 - y1]}
            )
            found.append({"image_id": number, "category_id": one["category_id"], "score": one["score"], **place})
    content |= {"annotations": truths, "images": [{"id": number} for number in range(len(rows))]}
    expected = by_pycocotools(content, found, kind, getattr(bundle.task.recipe.data, "sigmas", None))
    assert [training["val_metrics"].get(name, -1) for name in bundle.task.metric_names] == pytest.approx(
        expected, abs=1e-6
    )
    assert training["workers"] == 3 and 0 < expected[0] < 1


@pytest.mark.parametrize(("name", "first_trained"), [("resnet18", "layer2.0"), ("mobilenetv3_large_100", "blocks.2.0")])
def test_two_frozen_stages_end_at_stride_four(name, first_trained):
    with torch.device("meta"):
        backbone = load_task("detect", [f"model.name={name}"]).method(["a"]).build_model().backbone
    assert next(key for key, one in backbone.named_parameters() if one.requires_grad).startswith(first_trained)


def test_a_backbone_that_starts_anew_trains_its_norms():
    assert DETECT.task("model.backbone_bn=false").method(["a"]).build_model().backbone.bn1.weight.requires_grad


def test_boxes_from_cocos_list_of_results(tmp_path):
    results = [{"image_id": 42, "category_id": kind, "bbox": [1, 2, 30, 40], "score": 0.5} for kind in (1, 2)]
    (tmp_path / "a.json").write_text(json.dumps(results))
    find = Boxes().from_file(str(tmp_path / "a.json"), ["person"])
    assert [find(f"val/{number:012}.jpg") for number in (42, 7)] == [[{"box": [1, 2, 31, 42], "score": 0.5}], []]
