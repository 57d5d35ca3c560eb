"""What each release stored still opens. tests/stored_workspace.py wrote it, perhaps on another kind of CPU."""

import json
import math
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kfvision.datasets.manifest import Dataset
from kfvision.release.bundle import Bundle
from kfvision.release.predictor import Predictor
from kfvision.storage import open_store
from kfvision.tasks import load_task
from stored_workspace import STORED, first_samples
from support import curve, kfvision_json, train_here


@pytest.fixture(params=[folder.name for folder in sorted(STORED.glob("[0-9]*"))])
def home(request, tmp_path):
    with tarfile.open(STORED / request.param / "workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def answers(home):
    return json.loads((home / "answers.json").read_text())


@pytest.fixture
def bundle(home, answers):
    return home / "workspace/trainings" / answers["finished"]["id"] / "bundle"


@pytest.mark.parametrize("task", ["classify", "detect", "keypoints", "video", "layout"])
def test_a_dataset_gives_the_same_samples_and_can_be_trained_on(home, answers, task):
    stored = answers["datasets"][task]
    dataset = Dataset.open(str(home / "workspace/datasets" / stored["id"]))
    (labels, pixels), (stored_labels, stored_pixels) = first_samples(dataset), stored["first_samples"]
    assert labels == stored_labels and pixels == pytest.approx(stored_pixels, abs=2)
    run = train_here(load_task(str(home / f"{task}.yaml"), ["train.max_steps=1"]), dataset)
    assert math.isfinite(curve(run, "loss")[1])


def test_the_same_command_resumes_the_stopped_training_and_ends_as_the_unbroken_one(home, answers, bundle):
    command = "train", "classify.yaml", "--data", "shapes", "--workspace", "workspace"
    training = kfvision_json(*command, cwd=home)["training"]
    assert training["id"] == answers["stopped"]["id"]
    assert 0 < training["resumed_from_step"] == answers["stopped"]["step"] < training["steps"]
    assert training["plan_sha256"] == answers["finished"]["plan_sha256"]
    weights = [load_file(Path(folder, "weights.safetensors")) for folder in (training["bundle"], bundle)]
    torch.testing.assert_close(*weights, atol=0.01, rtol=0.01)


def test_the_bundle_predicts_what_it_did(home, answers, bundle):
    stored = answers["predictions"]
    predicted = Predictor(Bundle(open_store(str(bundle)))).predict((home / one["path"]).read_bytes() for one in stored)
    for now, then in zip(predicted, stored, strict=True):
        scores, stored_scores = ({one["label"]: one["score"] for one in side["top5"]} for side in (now, then))
        assert now["label"] == then["label"] and scores == pytest.approx(stored_scores, abs=0.01)
