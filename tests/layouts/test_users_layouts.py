"""Layouts that users brought. The generators are in ../shared, and each one's docstring states its right result."""

import json
import runpy
import sys
from collections import Counter, defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

import pytest

from helpers import SHARED_DATA, manifest, prepared
from kfvision.tasks import load_task

pytestmark = pytest.mark.shared_data

GENERATORS = SHARED_DATA.parent / "findings/user-files"
BOX = [40, 30, 120, 90]


class Row(NamedTuple):
    path: PurePosixPath
    label: object
    split: str
    group: str | None


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Gives the samples, and the dataset's part of the JSON output."""

    def prepare(generator, recipe, *overrides, data=""):
        monkeypatch.setattr(sys, "argv", [generator, str(tmp_path / "data")])
        runpy.run_path(str(GENERATORS / f"{generator}.py"))
        task = load_task(recipe, ["data.decoder=pillow", *overrides])
        dataset, summary = prepared(task, tmp_path / "data" / data, tmp_path / "workspace")
        assert not summary["quarantined"] and not summary["conflicts"]
        return [
            Row(PurePosixPath(row["path"]), json.loads(row["label"]), row["split"], row.get("group"))
            for row in manifest(dataset)
        ], summary

    return prepare


def objects(row):
    return sorted((one["label"], one["box"]) for one in row.label["objects"])


def classes(rows):
    return Counter(row.label for row in rows)


def splits_by(rows, key_of):
    splits = defaultdict(set)
    for row in rows:
        splits[key_of(row)].add(row.split)
    return splits


def test_one_coco_file_keeps_the_splits_of_the_folders(prepare):
    rows, _ = prepare("coco_one_json_split_folders", "detect-small")
    assert Counter(row.split for row in rows) == {"train": 20, "val": 5, "test": 5}
    assert all(row.split == row.path.parts[0] and objects(row) == [("nut", [10, 20, 50, 80])] for row in rows)


def test_lists_are_joined_by_an_images_number(prepare):
    rows, _ = prepare("cub_numbered_lists", "classify-small")
    assert classes(rows) == {"001.Heron": 20, "002.Wren": 20, "003.Finch": 20}
    assert all(row.label == row.path.parent.name for row in rows)
    assert all((row.split == "test") == bool(int(row.path.stem[-4:]) % 2) for row in rows)


def test_a_skeleton_of_one_point_gets_a_usable_box(prepare):
    rows, _ = prepare("cvat_flat_skeleton", "keypoints-small")
    assert len(rows) == 30
    for row in rows:
        (needle,) = row.label["objects"]
        (x, y, *_), (left, top, right, bottom) = needle["joints"]["tip"], needle["box"]
        assert (x, y) == (40 + int(row.path.stem), 50) and len(needle["joints"]) == 1
        assert left < x < right and top < y < bottom and min(right - left, bottom - top) >= 16


def test_folds_are_no_classes(prepare):
    rows, _ = prepare("folds_above_classes", "classify-small")
    assert classes(rows) == {"healthy": 24, "sick": 24}
    assert all(row.label == row.path.parent.name for row in rows)


def test_a_table_for_each_class(prepare):
    rows, _ = prepare("gtsrb_class_tables", "classify-small")
    assert list(classes(rows).values()) == [12, 12, 12]
    assert all(int(row.label) == int(row.path.parent.name) for row in rows)


def test_label_studios_csv_beside_a_folder_of_its_uploads(prepare):
    rows, _ = prepare("label_studio_csv", "classify-small", "data.label_column=choice")
    assert classes(rows) == {"cat": 15, "dog": 15}
    assert all(row.label == ("cat", "dog")[int(row.path.stem[-1]) % 2] for row in rows)


def test_a_second_copy_of_the_class_folders(prepare):
    rows, _ = prepare("nested_second_copy", "classify-small")
    assert classes(rows) == {"blight": 12, "healthy": 12, "rust": 12}
    assert all(row.label == row.path.parent.name for row in rows)


def test_augmented_versions_of_a_photo_stay_on_one_side(prepare):
    rows, _ = prepare("roboflow_augmented_copies", "detect-small")
    assert len(rows) == 60 and all(len(objects(row)) == 1 for row in rows)
    splits = splits_by(rows, lambda row: row.path.name.partition("_jpg")[0])
    assert len(splits) == 20 and all(len(sides) == 1 for sides in splits.values())
    assert set.union(*splits.values()) >= {"train", "test"}


def test_mpeg_1_videos(prepare):
    rows, _ = prepare("video_mpg", "video-small")
    assert classes(rows) == {"biking": 10, "diving": 10}
    assert all(row.label == row.path.parts[0] for row in rows)
    assert all(len(sides) == 1 for sides in splits_by(rows, lambda row: row.path.parent).values())


def test_a_repeated_yolo_row_is_one_box(prepare):
    rows, summary = prepare("yolo_repeated_rows", "detect-small")
    assert [objects(row) for row in rows] == [[("nut", BOX)]] * 26
    assert [finding["count"] for name, finding in summary["annotations"].items() if "repeat" in name] == [13]


@pytest.mark.parametrize("data", ["", "data.yaml"])
def test_a_tools_predictions_are_no_samples(prepare, data):
    rows, _ = prepare("yolo_runs_folder", "detect-small", data=data)
    assert Counter(row.split for row in rows) == {"train": 20, "val": 5, "test": 5}
    assert all(row.split == row.path.parts[0] and objects(row) == [("nut", BOX)] for row in rows)


def test_each_yolo_export_has_its_own_class_list(prepare):
    rows, _ = prepare("yolo_two_class_lists", "detect-small")
    assert [objects(row) for row in rows] == [[("bolt", [100, 30, 140, 90]), ("nut", [20, 30, 60, 90])]] * 30
