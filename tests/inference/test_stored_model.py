"""An MLflow model that kfvision 0.1.0 packaged, with its own copy of the code, works beside this kfvision."""

import json
import sys
import tarfile

import mlflow.pyfunc
import pytest

from kfvision.launch.torchrun import worker_environment
from stored_workspace import STORED


def test_it_predicts_what_it_did_and_its_code_reaches_no_worker(tmp_path, monkeypatch):
    for name in ("workspace.tar.xz", "mlflow-model.tar.xz"):
        with tarfile.open(STORED / "0.1.0" / name) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.setattr(sys, "path", list(sys.path))
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"), suppress_warnings=True)

    stored = json.loads((tmp_path / "answers.json").read_text())["predictions"]
    for now, then in zip(model.predict({"image": [tmp_path / one["path"] for one in stored]}), stored, strict=True):
        assert now["label"] == then["label"] and now["score"] == pytest.approx(then["score"], abs=0.01)
    assert (tmp_path / "model/code/kfvision/release/serving.py").exists()
    assert str(tmp_path) not in worker_environment("cpu", 1)["PYTHONPATH"]
