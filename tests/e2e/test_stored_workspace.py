"""What each release stored still opens. tests/support/stored_workspace.py wrote it, perhaps on another kind of CPU."""

import json
import math
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from helpers import curve, kfvision_json, prepared, train_here
from kfvision import api
from kfvision.data.prepared.manifest import Dataset
from kfvision.inference.bundle import Bundle
from kfvision.inference.predictor import Predictor
from kfvision.launch.spec import describe_job
from kfvision.storage import open_store
from kfvision.tasks import load_task
from live_server import served
from stored_workspace import STORED, first_samples

# By task: the stored dataset's id, and that of its recipe's training. kfvision 0.1.0 computed them.
FIRST_IDS = {
    "classify": ("bf87731d6951325e445e", "609f2b3e89282be5a3e1"),
    "detect": ("77c8f924933c55e71158", "237252f3dfeff273fb3e"),
    "keypoints": ("37692648a9b3e2f6e83d", "6fc6a8a3dfd16eb93202"),
    "video": ("8278247dfbdcb5a7f8f1", "64312dfb2548d08a3a64"),
    "layout": ("c88606f7176412b860dd", "017e08f0dca0ab778efe"),
}


RELEASES = sorted(folder.name for folder in STORED.glob("[0-9]*"))


@pytest.fixture(params=RELEASES)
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


@pytest.mark.parametrize("home", RELEASES[1:], indirect=True)
def test_the_champion_is_checked_and_served_and_its_stored_predictions_are_reused(home, answers, capsys):
    model, workspace = "models:/shapes@champion", home / "workspace"
    with served(model, workspace) as client:
        for then in answers["champion"]:
            (now,) = client.post(data=(home / then["path"]).read_bytes()).json()["predictions"]
            assert (now["label"], now["accepted"]) == (then["label"], then["accepted"])
            assert now["confidence"] == pytest.approx(then["confidence"], abs=0.01)
    assert "test samples as it did" in capsys.readouterr().err
    batch = api.predict(model, data=home / "shapes", output=home / "again.csv", workspace=workspace).batch
    assert (batch.predicted, batch.reused) == (0, 18)
    (version,) = api.models(workspace=workspace).models
    assert version.aliases == ["champion"] and "top1" in version.metrics


@pytest.mark.parametrize("home", ["0.1.0"], indirect=True)
def test_the_first_releases_ids_stand(home, bundle):
    for name, (dataset_id, training_id) in FIRST_IDS.items():
        dataset = Dataset.open(str(home / "workspace/datasets" / dataset_id))
        assert (dataset.id, describe_job(load_task(str(home / f"{name}.yaml")), dataset).id) == (
            dataset_id,
            training_id,
        )
    task = load_task(str(home / "classify.yaml"), ["train.attempt=1"])
    for workspace in ("workspace", "new workspace"):
        dataset, _ = prepared(task, home / "shapes", home / workspace)
        assert (dataset.id, describe_job(task, dataset).id) == (FIRST_IDS["classify"][0], "94068b3aae6248f7ef51")
    assert Bundle(open_store(str(bundle))).id == "e234bd691fef79ae040d"
