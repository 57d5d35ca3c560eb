"""What every task must do, by the same tests. Those that start processes for each task are too slow for CI."""

import base64
import io
import json
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import requests
import torch
from PIL import Image
from safetensors.torch import load_file

from batch_loading import step_inputs
from helpers import (
    DALI,
    KFVISION,
    curve,
    environment_without_kfvision,
    free_port,
    kfvision_json,
    options,
    prepared,
    serving,
    start_run,
    train_here,
    wait_for,
)
from kfvision.data.prepared.manifest import Dataset
from kfvision.inference.bundle import Bundle
from kfvision.inference.evaluation import evaluate_folder
from kfvision.inference.export import to_onnx
from kfvision.inference.predictor import Predictor
from kfvision.inference.weights import read_weights
from kfvision.steps.register import register
from kfvision.storage import open_store
from release_steps import run_steps
from tiny_detectors import tiny_detector
from tiny_tasks import TINY_TASKS, Tiny


class Case(NamedTuple):
    tiny: Tiny
    data: Path
    workspace: Path
    result: dict

    @property
    def bundle(self):
        return Bundle(open_store(self.result["training"]["bundle"]))

    @property
    def dataset(self):
        return Dataset.open(str(self.workspace / "datasets" / self.result["dataset"]["id"]))

    @property
    def files(self):
        return sorted(path for path in self.data.rglob("*") if path.suffix in (".png", ".jpg", ".mp4"))[:3]

    def words(self, workspace, *overrides):
        return (
            self.tiny.recipe,
            "--data",
            self.data,
            "--workspace",
            workspace,
            *options(*self.tiny.settings, *overrides),
        )

    def train(self, workspace, *overrides, **keywords):
        task = self.tiny.task(*overrides)
        return train_here(task, prepared(task, self.data, workspace)[0], **keywords)


HUB_DETECTORS = (
    pytest.param("detr", marks=pytest.mark.slow),
    *(pytest.param(kind, marks=pytest.mark.long) for kind in ("d_fine", "rt_detr", "rf_detr")),
)


@pytest.fixture(scope="module", params=[*TINY_TASKS, *HUB_DETECTORS])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    tiny = TINY_TASKS.get(request.param) or tiny_detector(request.param, folder / "checkpoint")
    data, task = tiny.write(folder / "data"), tiny.task("gate.policy=always")
    return Case(tiny, data, folder / "ws", run_steps(task, data, folder / "ws", register=register))


def test_the_steps_give_a_champion_and_a_report_with_pictures(case):
    assert case.result["gate"]["promoted"]
    assert case.result["evaluation"]["samples"] == case.result["dataset"]["splits"]["test"]
    assert "data:image/jpeg" in Path(case.result["report"]).read_text()


def test_the_reported_metric_is_that_of_the_bundles_predictions_on_test(case):
    task, originals = case.bundle.task, list(case.dataset.test_originals())
    with Predictor(case.bundle) as predictor:
        predictions = predictor.predict((one.content for one in originals), (task.extra_of(o.label) for o in originals))
        rows = [task.score(prediction, one.label) for prediction, one in zip(predictions, originals, strict=True)]
    expected = task.metrics(pa.Table.from_pylist(rows))[task.main_metric]
    assert case.result["metrics"][task.main_metric] == pytest.approx(expected) and 0 <= expected <= 1


def test_the_bundle_fits_the_batches_that_it_trained_on_better_than_its_starting_weights(case):
    run = start_run(case.tiny.task("train.attempt=1"), case.dataset)  # the same start and batches, under another id
    learner, batches = run.learner, [batch for (batch,), _ in step_inputs(run, range(1, 9))]

    @torch.no_grad()
    def loss():
        counts = learner.counts(batches)
        sums = (learner.loss_sums(learner.model, batch) for batch in batches)
        return sum(float(total) / counts[name] for one in sums for name, total in one.items())

    at_the_start = loss()
    learner.model.load_state_dict(read_weights(case.bundle))
    assert loss() < at_the_start


def test_a_second_model_is_compared_with_the_champion(case):
    second = run_steps(case.tiny.task("train.max_steps=1", "gate.policy=not_worse"), case.data, case.workspace)
    assert second["model"]["version"] == 2 and second["dataset"]["processed"] == 0
    assert second["gate"]["champion"] == 1 and second["gate"]["comparison"]


def test_a_first_model_that_has_learnt_nothing_is_held(case):
    task = case.tiny.task("train.max_steps=1")
    task = type(task)(task.recipe.model_copy(update={"name": "first"}))
    verdict = run_steps(task, case.data, case.workspace)["gate"]
    assert verdict["outcome"] == "held" and "a guess that never looks" in verdict["reason"]


def test_a_stopped_training_resumes_to_the_same_bits(case, tmp_path):
    case.train(tmp_path, stop_after=3)
    resumed = case.train(tmp_path).folder.read_result()
    assert resumed["resumed_from_step"] == 3 and resumed["weights_sha256"] == case.result["training"]["weights_sha256"]


@pytest.mark.parametrize("loader", [DALI])
def test_the_other_loader_gives_the_same_first_loss(case, tmp_path, loader):
    # Rounding changes which queries a random detector chooses and matches, so its loss needs more images.
    settings = "train.max_steps=1", *["train.batch_size=16"] * (case.tiny.recipe == "detect-pretrained")
    ours, other = (curve(case.train(tmp_path, *settings, f"data.loader={name}"), "loss") for name in ("torch", loader))
    assert other == pytest.approx(ours, rel=0.02)


def test_all_of_a_folder_is_scored_and_predictions_are_drawn(case):
    bundle, contents = case.bundle, [path.read_bytes() for path in case.files]
    scored = evaluate_folder(bundle, str(case.data))
    splits = case.result["dataset"]["splits"]
    assert scored["evaluation"]["samples"] == sum(splits.values())
    assert (scored["evaluation"]["trained_on"], scored["unseen"]["samples"]) == (
        splits["train"],
        splits["val"] + splits["test"],
    )
    for content, prediction in zip(contents, Predictor(bundle).predict(contents), strict=True):
        assert case.tiny.prediction_key in json.loads(json.dumps(prediction)) and bundle.task.describe(prediction)
        assert bundle.task.picture(content, prediction, None).mode == "RGB"


@pytest.mark.long
def test_a_training_after_a_budgets_trial_has_the_weights_of_one_without(case, tmp_path):
    timed = kfvision_json("train", *case.words(tmp_path / "timed", "train.max_steps=4", "train.time_budget_minutes=30"))
    plain = kfvision_json("train", *case.words(tmp_path / "plain", "train.max_steps=4"))
    assert timed["training"]["budget"]["limited_by"] == "max_steps"
    assert timed["training"]["weights_sha256"] == plain["training"]["weights_sha256"]


@pytest.mark.long
def test_the_command_runs_end_to_end(case, tmp_path):
    result = kfvision_json("run", *case.words(tmp_path / "ws", "gate.policy=always"))
    assert (result["dataset"]["id"], result["model"]["version"]) == (case.result["dataset"]["id"], 1)
    assert result["training"]["plan_sha256"] == case.result["training"]["plan_sha256"]
    words = (
        f"models:/{case.tiny.recipe}@champion",
        *case.files,
        "--workspace",
        tmp_path / "ws",
        "--draw",
        tmp_path / "drawn",
    )
    for prediction in kfvision_json("predict", *words)["predictions"]:
        assert (
            case.tiny.prediction_key in prediction
            and Image.open(io.BytesIO(Path(prediction["drawing"]).read_bytes())).width > 16
        )


@pytest.mark.long
def test_a_killed_worker_resumes_to_the_same_bits(case, tmp_path):
    settings, threads = (
        ("train.max_steps=60", "validation.every_steps=60"),
        {"OMP_NUM_THREADS": str(torch.get_num_threads())},
    )
    command = [KFVISION, "train", *case.words(tmp_path / "killed", *settings), "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | threads)
    wait_for(lambda: list(tmp_path.glob("killed/trainings/*/checkpoints/*.safetensors")))
    os.kill(json.loads(next(tmp_path.glob("killed/trainings/*/ranks/*.json")).read_text())["pid"], signal.SIGKILL)
    killed, unbroken = json.loads(process.communicate()[0])["training"], case.train(tmp_path / "whole", *settings)
    assert killed["restarts"] == 1 and 0 < killed["resumed_from_step"] < 60
    assert killed["weights_sha256"] == unbroken.folder.read_result()["weights_sha256"]


@pytest.mark.long
def test_three_uneven_workers_match_one(case, tmp_path):
    settings = (
        "train.sync_bn=true",
        "optimizer.name=SGD",
        "optimizer.options=null",
        "optimizer.lr=0.002",
        "train.max_steps=3",
        "train.batch_size=7",
        *case.tiny.without_noise,
    )
    alone = case.train(tmp_path / "alone", *settings).folder
    three, expected = (
        kfvision_json("train", *case.words(tmp_path / "three", *settings), "--procs", 3)["training"],
        alone.read_result(),
    )
    weights = [load_file(Path(bundle, "weights.safetensors")) for bundle in (three["bundle"], alone.bundle.uri)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-4)
    assert (three["workers"], three["plan_sha256"]) == (3, expected["plan_sha256"])
    assert three["val_metrics"] == pytest.approx(expected["val_metrics"], abs=1e-3)


@pytest.mark.long
def test_it_is_served_where_kfvision_is_not_installed(case, tmp_path):
    python, port, bundle = environment_without_kfvision(tmp_path / "venv"), free_port(), case.bundle
    settings = {
        "PATH": f"{python.parent}{os.pathsep}{os.defpath}",
        "MLFLOW_TRACKING_URI": f"sqlite:///{case.workspace}/mlflow/mlflow.db",
    }
    command = [
        python,
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        f"models:/{case.tiny.recipe}/1",
        "--env-manager",
        "local",
        "--port",
        port,
    ]
    contents = [path.read_bytes() for path in case.files]
    with serving(command, port, "/ping", env=os.environ | settings, cwd=tmp_path) as server:
        records = [{bundle.task.medium.noun: base64.b64encode(content).decode()} for content in contents]
        served = requests.post(f"{server.address}/invocations", json={"dataframe_records": records}).json()
    assert served == {"predictions": json.loads(json.dumps(list(Predictor(bundle).predict(contents))))}


# For each task, a figure of a prediction, and the same from the outputs of the ONNX graph for all of the file's views.
FIGURES = {
    "classify": (lambda one: one["score"], lambda probabilities: probabilities.max()),
    "multilabel": (lambda one: list(one["scores"].values()), lambda probabilities, _: probabilities[0].tolist()),
    "video": (lambda one: one["score"], lambda probabilities: probabilities.mean(0).max()),
    "detect": (lambda one: one["boxes"][0]["score"], lambda scores, boxes: scores.max()),
    "keypoints": (
        lambda one: [joint[2] for joint in one["persons"][0]["joints"].values()],
        lambda joints, heatmaps: joints[0, :, 2].tolist(),
    ),
    "layout": (lambda one: one["depths"], lambda depths, ratio: depths[0].tolist()),
}


@pytest.mark.long
def test_its_onnx_file_gives_what_is_predicted_for_a_real_file(case, monkeypatch):
    import onnxruntime

    bundle, batches = case.bundle, []
    method = type(bundle.task.method(bundle.classes))
    predict = method.predict
    monkeypatch.setattr(method, "predict", lambda *arguments: batches.append(arguments[-1]) or predict(*arguments))
    (prediction,) = Predictor(bundle).predict([case.files[0].read_bytes()])

    content, facts = to_onnx(bundle, batches[0].samples[0].source_size)
    session = onnxruntime.InferenceSession(content)
    assert [output.name for output in session.get_outputs()] == facts["outputs"]
    images = np.ascontiguousarray(batches[0].images.cpu()).reshape(-1, *session.get_inputs()[0].shape[1:])
    of_prediction, of_outputs = FIGURES[bundle.task.recipe.task]
    # 0.001 is what the manual promises.
    assert of_outputs(*session.run(None, {"images": images})) == pytest.approx(of_prediction(prediction), abs=1e-3)
