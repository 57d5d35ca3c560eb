"""`kfvision run digits` as a new user meets it, and all that can be done with its model."""

import base64
import contextlib
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest
import requests
from mlflow import MlflowClient
from PIL import Image

from helpers import (
    KFVISION,
    TINY,
    environment_without_kfvision,
    free_port,
    kfvision,
    kfvision_json,
    needs_dali,
    options,
    serving,
)

MODEL = "models:/digits@champion"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Its path holds all that kfp.local would rewrite, and a file that would shadow a library."""
    folder = tmp_path_factory.mktemp("digits") / "python3 {{$}} $$ ${local_rank}/kfp-workspace"
    folder.mkdir(parents=True)
    (folder / "timm.py").write_text("raise SystemExit('the wrong timm')")
    return folder


@pytest.fixture(scope="module")
def first_run(home):
    """Its JSON, and what a terminal was shown."""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "140"}
    command = [KFVISION, "run", "digits", "--json"]
    process = subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE, stderr=terminal)
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while chunk := file.read(65536):
            shown += chunk
    output, _ = process.communicate()
    assert process.returncode == 0, shown.decode()
    return json.loads(output), re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())


@pytest.fixture(scope="module")
def result(first_run):
    return first_run[0]


@pytest.fixture(scope="module")
def client(home, result):
    return MlflowClient(f"sqlite:///{home}/kfvision-workspace/mlflow/mlflow.db")


def test_it_learns_the_digits_and_registers_version_1(result):
    assert result["metrics"]["top1"] >= 0.96 and result["metrics"]["top5"] >= result["metrics"]["top1"]
    assert (result["model"]["name"], result["model"]["version"], result["gate"]["promoted"]) == ("digits", 1, True)
    assert result["dataset"]["classes"] == list("0123456789") and result["dataset"]["processed"] == 1797
    assert result["evaluation"]["samples"] == result["dataset"]["splits"]["test"]
    assert f"{result['metrics']['top1']:.4f}" in Path(result["report"]).read_text()


@needs_dali
def test_ids_stay_what_stored_workspaces_hold(result):
    assert (result["dataset"]["id"], result["training"]["id"]) == ("f911d7d119dd0726ce08", "8492a8c255b15b9deaf7")


def test_a_terminal_sees_bars_and_no_log_noise(first_run):
    lines = [line for line in re.split(r"[\r\n]+", first_run[1]) if line.strip()]
    assert any(re.match(r"Training ━.* \d:\d\d:\d\d left .*samples/s", line) for line in lines)
    expected = {"Found", "Preparing", "Preview", "Training", "Evaluating", "Calibrating", "Registering"}
    others = [line for line in lines if not line.startswith("The rest of the training will take about")]
    assert {line.split()[0].rstrip(":") for line in others} == expected


def test_the_same_command_again_does_nothing_and_says_so(home, result, client):
    def stored():
        folders = ("shards", "datasets", "trainings", "evaluations", "mlflow/artifacts")
        paths = (path for name in folders for path in (home / "kfvision-workspace" / name).rglob("*.*"))
        return {path: path.stat().st_mtime_ns for path in paths}

    before, done = stored(), kfvision("run", "digits", cwd=home)
    for words in ("nothing decoded", "nothing trained", "nothing registered", f"kfvision predict {MODEL}"):
        assert words in done.stdout
    assert len(done.stderr.splitlines()) == 4 and "\x1b" not in done.stderr
    assert stored() == before and len(client.search_model_versions()) == 1


def test_mlflow_has_one_run_with_parameters_curves_and_artifacts(result, client):
    (run,) = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
    assert run.info.status == "FINISHED" and run.info.run_id == client.get_model_version("digits", "1").run_id
    assert run.data.params["train.batch_size"] == "64" and run.data.metrics["test_top1"] == result["metrics"]["top1"]
    steps = [point.step for point in client.get_metric_history(run.info.run_id, "loss")]
    assert len(steps) == len(set(steps)) > 30 and len(client.get_metric_history(run.info.run_id, "val_top1")) == 15
    assert {"samples_per_second", "data_wait_share", "memory_mb", "lr"} <= run.data.metrics.keys()
    artifacts = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert artifacts == {"model", "recipe.yaml", "per_class.json", "dataset.json", "verdict.json", "report.html"}


@pytest.mark.slow
def test_the_served_model_predict_and_evaluate_agree(home, result, tmp_path):
    import pyarrow.parquet as pq

    (scores,) = (pq.read_table(path).to_pylist() for path in home.glob("*/evaluations/*/scores.parquet"))
    files = []
    for row in scores:
        files.append(tmp_path / "data" / row["path"])
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        files[-1].symlink_to(home / "kfvision-workspace/examples/digits" / row["path"])
    Image.open(files[0]).resize((90, 70)).save(tmp_path / "large.jpg")
    files.append(tmp_path / "large.jpg")

    predictions = kfvision_json("predict", MODEL, *files, cwd=home)["predictions"]
    assert [prediction["path"] for prediction in predictions] == list(map(str, files))
    assert [prediction["label"] for prediction in predictions[:-1]] == [row["predicted"] for row in scores]
    evaluated = kfvision_json("evaluate", result["training"]["bundle"], "--data", tmp_path / "data")
    assert (evaluated["metrics"], evaluated["per_class"]) == (result["metrics"], result["per_class"])

    python, port = environment_without_kfvision(tmp_path / "venv"), free_port()
    environment = os.environ | {
        "PATH": f"{python.parent}{os.pathsep}{os.defpath}",
        "MLFLOW_TRACKING_URI": f"sqlite:///{home}/kfvision-workspace/mlflow/mlflow.db",
    }
    command = [python, "-m", "mlflow", "models", "serve", "-m", MODEL, "--env-manager", "local", "--port", port]
    images = [base64.b64encode(path.read_bytes()).decode() for path in files]
    with serving(command, port, "/ping", env=environment, cwd=tmp_path) as server:
        for count, body in [
            (1, {"dataframe_records": [{"image": images[-1]}]}),
            (len(images), {"dataframe_split": {"columns": ["image"], "data": [[image] for image in images]}}),
            (2, {"instances": [{"image": image} for image in images[-2:]]}),
            (5, {"inputs": {"image": images[-5:]}}),
        ]:
            served = requests.post(f"{server.address}/invocations", json=body).json()["predictions"]
            assert [one["label"] for one in served] == [one["label"] for one in predictions[-count:]]
            assert [one["score"] for one in served] == pytest.approx(
                [p["score"] for p in predictions[-count:]], abs=1e-4
            )
        refused = requests.post(f"{server.address}/invocations", json={"dataframe_records": [{"image": "aGVsbG8="}]})
        assert refused.status_code == 400 and "Image 0 cannot be read" in refused.json()["message"]


@pytest.mark.slow
def test_ui_serves_the_workspaces_registry(home, result):
    port = free_port()
    with serving([KFVISION, "ui", "--port", port], port, "/health", cwd=home) as server:
        models = requests.get(f"{server.address}/api/2.0/mlflow/registered-models/search").json()["registered_models"]
    assert [model["name"] for model in models] == ["digits"]


def test_a_run_on_unchanged_data_imports_no_torch(home, result, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    kfvision("run", "digits", "--require-promotion", cwd=home, env=os.environ | {"PYTHONPATH": str(tmp_path)})


@pytest.mark.faults
@pytest.mark.long
def test_two_runs_at_once_register_one_version_and_a_rejection_gives_3(shapes, tmp_path):
    words = [
        "run",
        "digits",
        "--data",
        shapes,
        *options(*TINY, "gate.floors={top5: 2}"),
        "--require-promotion",
        "--json",
    ]
    runs = [subprocess.Popen([KFVISION, *words], cwd=tmp_path, stdout=subprocess.PIPE) for _ in "12"]
    results = [json.loads(run.communicate()[0]) for run in runs]
    assert [run.returncode for run in runs] == [3, 3] and {one["model"]["version"] for one in results} == {1}
    assert sorted(one["training"]["reused"] for one in results) == [False, True]
