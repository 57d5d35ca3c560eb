"""A mark that is painted at a box's corner or at a joint is at its target after every augmentation, in both loaders."""

import json
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

from batch_loading import load_batch
from helpers import DALI, encoded, prepared, write_files
from kfvision.data.loading.plan import PlannedSample
from kfvision.data.prepared.samples import Sample
from kfvision.tasks import load_task
from kfvision.tasks.keypoints import method as heatmaps
from kfvision.tasks.keypoints.method import Crop

JOINTS = ["left_hand", "right_hand", "nose"]
LOADERS = pytest.mark.parametrize("loader", ["torch", DALI])


def write_marks(folder, has_joints):
    """Each channel holds one mark: a box that is filled to its corners, or a dot on a joint."""
    random, files, images, annotations = Random(0), {}, [], []
    for number in range(10):
        width, height = random.randint(200, 420), random.randint(200, 420)
        pixels, points = np.zeros((height, width, 3), np.uint8), []
        for channel in range(3):
            x, y = random.randint(60, width - 100), random.randint(60, height - 100)
            box = [x, y, 10, 10] if has_joints else [x - 60, y - 60, random.randint(50, 160), random.randint(50, 160)]
            pixels[box[1] : box[1] + box[3], box[0] : box[0] + box[2], channel] = 255
            points += [x + 5, y + 5, 2]
            annotations += [] if has_joints else [{"image_id": number, "category_id": channel, "bbox": box}]
        if has_joints:
            annotations.append(
                {"image_id": number, "category_id": 0, "bbox": [50, 50, width - 120, height - 120], "keypoints": points}
            )
        files[f"{number}.png"] = encoded(Image.fromarray(pixels))
        images.append({"id": number, "file_name": f"{number}.png", "width": width, "height": height})
    categories = [{"id": channel, "name": str(channel), "keypoints": JOINTS} for channel in range(3)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_files(folder, files | {"a.json": json.dumps(content).encode()})


def augmented(tmp_path, recipe, loader, *overrides):
    settings = ["data.stored_size=180", "data.encoding=raw", "data.test_share=0.3", *overrides]
    task = load_task(recipe, settings)
    dataset, _ = prepared(task, write_marks(tmp_path / "data", task.extra_input is not None), tmp_path / "ws")
    task = load_task(
        recipe, [*settings, *(f"data.{key}={json.dumps(value)}" for key, value in dataset.defined.items())]
    )
    method, split = task.method(dataset.classes), dataset.split("train")
    rows = split.rows(list(range(len(split))) * 20)
    planned = [PlannedSample(row, method.plan_training(row.sample, Random(seed))) for seed, row in enumerate(rows)]
    images = load_batch(split, planned, loader).images
    return zip(images.numpy() / 255, (plan for _, plan in planned), strict=True)


@LOADERS
def test_boxes(tmp_path, loader):
    cut = 0
    for image, plan in augmented(tmp_path, "detect", loader, "data.size=160", "augment.crop=0.7"):
        height, width = plan.views[0].size
        for channel, (x, y, across, down) in zip(plan.targets["classes"], plan.targets["boxes"], strict=True):
            corners = np.array([x - across / 2, y - down / 2, x + across / 2, y + down / 2]) * (
                width,
                height,
                width,
                height,
            )
            if min(across * width, down * height) > 3:
                rows, columns = np.nonzero(image[channel] > 0.5)
                assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == pytest.approx(
                    corners, abs=1.01
                )
                cut += corners.min() < 1e-3
        assert all(image[channel].max() < 0.6 for channel in {0, 1, 2} - set(plan.targets["classes"]))
        assert (plan.targets["boxes"][:, 2:] > 0).all()
    assert cut > 10


@LOADERS
def test_joints(tmp_path, loader):
    seen = {False: 0, True: 0}
    for image, plan in augmented(tmp_path, "keypoints", loader, "data.size=128", "data.width=96"):
        is_mirrored = np.linalg.det(np.array(plan.views[0].warp.to_input)[:, :2]) < 0
        for mark, (x, y) in zip(image[[1, 0, 2]] if is_mirrored else image, plan.targets["points"][0], strict=True):
            if 8 < x < 88 and 8 < y < 120:
                centre = [np.average(np.arange(len(sums)) + 0.5, weights=sums) for sums in (mark.sum(0), mark.sum(1))]
                assert centre == pytest.approx([x, y], abs=0.25)
                seen[is_mirrored] += 1
    assert min(seen.values()) > 40


@pytest.mark.parametrize(
    ("pairs", "expected"), [("[[left,right]]", {(True, False), (False, True)}), ("null", {(True, False)})]
)
def test_a_flip_swaps_visibility_and_needs_known_pairs(pairs, expected):
    method = load_task("keypoints-small", ["data.joints=[left,right]", f"data.flip_pairs={pairs}"]).method(["a"])
    sample = Sample(
        {"objects": [{"label": "a", "box": [0, 0, 25, 25], "joints": {"left": [24.5, 24.5, 2]}}]}, (25, 25), (25, 25)
    )
    plans = [method.plan_training(sample, Random(seed)) for seed in range(20)]
    for plan in plans:
        assert (np.linalg.det(np.array(plan.views[0].warp.to_input)[:, :2]) < 0) == plan.targets["is_labelled"][0, 1]
    assert {tuple(plan.targets["is_labelled"][0].tolist()) for plan in plans} == expected


def test_a_joint_at_the_edge_is_mirrored_inside_and_comes_back():
    sample, point = Sample(None, (25, 25), (25, 25)), np.array([[24.5, 24.5]])
    plain, mirrored = (Crop.around([0, 0, 25, 25], sample, (32, 32), flip=flip) for flip in (False, True))
    once = plain.in_source(mirrored.in_crop(point))
    assert once == pytest.approx(np.array([[0.5, 24.5]])) and plain.in_source(mirrored.in_crop(once)) == pytest.approx(
        point
    )


def test_heat_maps_decode_to_within_a_quarter_cell_with_the_flip_test_too():
    points = torch.rand(1, 200, 2, generator=torch.Generator().manual_seed(0)) * 60 + 16
    maps = heatmaps.gaussians(points, (32, 24), 2, exact_peaks=True)
    assert (heatmaps.peaks(maps)[..., :2] - points).abs().max() <= 1.001
    mirrored = heatmaps.gaussians(points * torch.tensor([-1, 1]) + torch.tensor([96, 0]), (32, 24), 2, exact_peaks=True)
    errors = heatmaps.peaks(maps + heatmaps.mirrored_back(mirrored, list(range(200))))[..., :2] - points
    assert errors.abs().max() < 1.6 and errors.mean().abs() < 0.5
