"""A real MLflow server that freezes, or is down, while a training runs."""

import os
import signal
import sys

import pytest
from mlflow import MlflowClient

from helpers import free_port, serving, wait_for
from real_workers import Training

pytestmark = pytest.mark.faults


@pytest.mark.long
def test_a_frozen_or_absent_server_stalls_no_step_and_loses_no_metric(shapes, tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    settings = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    overrides = "train.epochs=150", "log.every_steps=2", "validation.every_epochs=10"
    training = Training(shapes, tmp_path, *overrides, FORWARD_SECONDS="0.02", **settings)
    client = MlflowClient(settings["MLFLOW_TRACKING_URI"])
    command = [sys.executable, "-m", "mlflow", "server", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", "sqlite:///server.db"]

    def runs():
        return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])

    with serving(command, port, "/health", cwd=tmp_path) as server:
        process = training.start()
        wait_for(lambda: any("loss" in run.data.metrics for run in runs()))
        os.killpg(server.pid, signal.SIGSTOP)
        try:
            training.wait_for_step(process, training.status()["step"] + 300)  # longer than between two sends
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    _, said = process.communicate()
    assert process.returncode == 0 and said.count("go to MLflow when it is back") == 1

    with serving(command, port, "/health", cwd=tmp_path):
        result, _ = training.run(procs=2)
        (run,) = runs()
        steps = {
            name: [point.step for point in client.get_metric_history(run.info.run_id, name)]
            for name in ("loss", "val_top1")
        }
    assert result["reused"] and run.info.status == "FINISHED" and len(steps["val_top1"]) == 15
    assert set(steps["loss"]) >= set(range(2, result["steps"] + 1, 2)) and len(set(steps["loss"])) == len(steps["loss"])
