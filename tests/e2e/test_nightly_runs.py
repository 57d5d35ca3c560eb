"""A week of nightly runs on real photos in an unsplit folder, with a real S3 and MLflow server."""

import shutil
import signal
import subprocess
import sys

import pytest

from helpers import SHARED_DATA, kfvision
from kfvision.api import sync
from kfvision.tasks import load_task
from release_steps import run_steps

pytestmark = [pytest.mark.shared_data, pytest.mark.pretrained, pytest.mark.long]

SMALL = "data.size=96", "data.test_share=0.3", "train.epochs=3", "retrain.start=champion"
KILLED_REGISTER = """
import os, sys
from kfvision.steps import register

register.check_package = lambda *_: os.kill(os.getpid(), 9)
register.register(*sys.argv[1:])
"""


def test_a_week(s3_root, mlflow_server, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    client, photos = MlflowClient(mlflow_server, mlflow_server), tmp_path / "photos"
    *known, newcomer = sorted(path for path in (SHARED_DATA / "flowers").iterdir() if path.is_dir())

    def add(folders, count):
        for folder in folders:
            (photos / folder.name).mkdir(parents=True, exist_ok=True)
            for path in sorted(folder.iterdir())[:count]:
                shutil.copyfile(path, photos / folder.name / path.name)

    def swap():
        first, second = (photos / folder.name for folder in known[:2])
        for old, new in ((first, photos / "x"), (second, first), (photos / "x", second)):
            old.rename(new)

    def run(seed=0, **keywords):
        sync(photos, f"{s3_root}/photos", delete=True)
        task = load_task("classify-resnet-small", [*SMALL, f"train.seed={seed}"], f"week {seed}")
        return run_steps(task, f"{s3_root}/photos", f"{s3_root}/ws", **keywords)

    def state(seed=0):
        name = f"week {seed}"
        return int(client.get_model_version_by_alias(name, "champion").version), len(
            client.search_model_versions(f"name = '{name}'")
        )

    add(known, 15)
    assert all(run(seed)["gate"]["promoted"] for seed in range(3))
    unchanged = run()
    assert (unchanged["trained"], unchanged["dataset"]["processed"], state()) == (False, 0, (1, 1))
    assert unchanged["training"]["reused"] and unchanged["model"]["reused"]

    add(known, 300)
    for seed in range(3):
        assert (verdict := run(seed)["gate"])["promoted"] and state(seed) == (2, 2), verdict["reason"]

    swap()
    assert run()["gate"]["outcome"] == "held" and state() == (2, 3)
    swap()

    add([newcomer], 300)
    arguments = run(registers=False)
    assert subprocess.run([sys.executable, "-c", KILLED_REGISTER, *arguments]).returncode == -signal.SIGKILL
    assert state() == (2, 4)
    verdict = run()["gate"]
    assert list(verdict["comparison"]["new_classes"]) == [newcomer.name] and state() == (4, 4), verdict["reason"]

    kfvision("rollback", "week 0", "--reason", "a test", "--workspace", f"{s3_root}/ws")
    again = run()
    assert (again["trained"], again["gate"]["outcome"], state()) == (False, "held", (2, 4))
