"""The small recipes learn, with their own settings. Together these take about 70 minutes on one core."""

import shutil

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from helpers import SHARED_DATA, kfvision_json, options
from kfvision.data.prepared.manifest import Dataset
from kfvision.tasks.layout.geometry import depths_of, floor_of
from kfvision.tasks.layout.task import overlaps
from synthetic_keypoints import write_figures
from synthetic_rooms import write_rooms
from synthetic_videos import write_motions

pytestmark = [pytest.mark.long, pytest.mark.pretrained]


def figures(*command):
    """Also printed, for `pytest -s`: docs/benchmarks.md quotes them."""
    result = kfvision_json(*command)
    print(result["metrics"], result["evaluation"])
    return result


def words(recipe, data, tmp_path, *overrides):
    return recipe, "--data", data, "--workspace", tmp_path / "ws", *options(*overrides)


@pytest.mark.shared_data
def test_detect_small_overfits_eight_images(tmp_path):
    bccd, data = SHARED_DATA / "bccd", tmp_path / "data"
    for at, image in enumerate(sorted((bccd / "JPEGImages").iterdir())[:9]):
        (folder := data / ("train" if at < 8 else "test")).mkdir(parents=True, exist_ok=True)
        for file in (image, bccd / f"Annotations/{image.stem}.xml"):
            shutil.copy(file, folder)
    bundle = kfvision_json(
        "train", *words("detect-small", data, tmp_path, "data.val_share=0", "select.step=last", "checkpoint.best_by=[]")
    )["training"]["bundle"]
    scored = figures("evaluate", bundle, "--data", data / "train")
    assert scored["metrics"]["ap50"] >= 0.9 and scored["evaluation"]["samples"] == 8


@pytest.mark.shared_data
def test_detect_small_learns_blood_cells(tmp_path):
    assert figures("run", *words("detect-small", SHARED_DATA / "bccd", tmp_path))["metrics"]["ap50"] >= 0.7


@pytest.mark.shared_data
def test_keypoints_small_fits_the_real_persons_that_it_trains_on(tmp_path):
    data = SHARED_DATA / "coco-tiny"
    bundle = kfvision_json("train", *words("keypoints-small", data, tmp_path, "data.val_share=0"))["training"]["bundle"]
    assert (
        figures("evaluate", bundle, "--data", data / "annotations/person_keypoints_train2017.json")["metrics"]["ap"]
        >= 0.8
    )


@pytest.mark.parametrize("differ_by", ["facing", "colours"])
def test_keypoints_small_tells_left_from_right_in_unseen_figures(tmp_path, differ_by):
    data = write_figures(tmp_path / "data", 1000, differ_by)
    assert figures("run", *words("keypoints-small", data, tmp_path, "train.max_steps=200"))["metrics"]["ap"] >= 0.6


@pytest.mark.shared_data
def test_video_small_beats_chance_on_unseen_clips_in_the_dark(tmp_path):
    """One seed says little with so few clips, so nine must beat chance together, at the usual level of 5%."""
    command = words("video-small", SHARED_DATA / "video", tmp_path)
    results = [figures("run", *command, *options(f"train.seed={seed}")) for seed in range(9)]
    chance = 1 / len(results[0]["dataset"]["classes"])
    assert ttest_1samp([one["metrics"]["top1"] for one in results], chance, alternative="greater").pvalue < 0.05


def test_video_small_learns_the_direction_of_motion(tmp_path):
    data = write_motions(tmp_path / "data", 150)
    assert figures("run", *words("video-small", data, tmp_path, "augment.flip=false"))["metrics"]["top1"] >= 0.95


def mean_rooms_iou(dataset):
    """Of always predicting the training rooms' mean depth in each direction, and their mean height."""
    rooms = list(dataset.labels_of("train"))
    depths = np.mean([depths_of(room["floor"], 256) for room in rooms], 0)
    mean = {"floor": floor_of(depths), "ratio": np.mean([room["ratio"] for room in rooms])}
    return np.mean([overlaps(mean, room)[1] for room in dataset.labels_of("test")])


def test_layout_small_measures_unseen_rooms(tmp_path):
    result = figures("run", *words("layout-small", write_rooms(tmp_path / "data", 1000), tmp_path))
    dataset = Dataset.open(str(tmp_path / "ws/datasets" / result["dataset"]["id"]))
    assert result["metrics"]["iou3d"] >= max(0.75, mean_rooms_iou(dataset) + 0.15)
