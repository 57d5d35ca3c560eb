"""The whole pipeline as pods, from a bucket to a version in the MLflow server, with two pods that train."""

import os

import pytest
from cluster.argo_controller import run_template
from mlflow import MlflowClient

from helpers import TINY, kfvision_json, options
from kfvision.storage import open_store
from kfvision.training.training_folder import TrainingFolder
from s3_server import KEYS, upload

pytestmark = pytest.mark.cluster

OVERRIDES = [*TINY, "data.decoder=pillow", "train.epochs=5"]  # the CPU image has no DALI


@pytest.fixture(scope="module")
def local(shapes, tmp_path_factory):
    words = [
        "--data",
        shapes,
        "--workspace",
        tmp_path_factory.mktemp("local"),
        *options(*OVERRIDES, "train.device=cpu"),
    ]
    settings = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    return kfvision_json("train", "digits", *words, "--procs", 2, env=settings | {"OMP_NUM_THREADS": "1"})["training"]


def check_result(site, folder, name, local):
    result = TrainingFolder(open_store(f"{folder}/ws/trainings/{local['id']}")).read_result()
    assert (result["workers"], result["plan_sha256"]) == (2, local["plan_sha256"])
    assert result["val_metrics"]["top1"] == pytest.approx(local["val_metrics"]["top1"], abs=0.1)
    client = MlflowClient()
    champion = client.get_model_version_by_alias(name, "champion")
    assert champion.tags["kfvision.training"] == local["id"] and "loss" in client.get_run(champion.run_id).data.metrics
    assert result["weights_sha256"] == local["weights_sha256"]
    site.wait_until_no_job()


def check_steps(workflow, kind):
    steps = [pod.split("-")[2] for pod in workflow.pods]
    assert " ".join(steps) == "snapshot prepare prepare commit train place evaluate gate register deploy cleanup"
    said = "".join(workflow.logs.values())
    assert f"Created the {kind}" in said and "] Attempt 1: node 0 of 2" in said and "Restarting" not in said
    assert KEYS["AWS_SECRET_ACCESS_KEY"] not in said


@pytest.mark.parametrize("kind", ["PyTorchJob", pytest.param("TrainJob", marks=pytest.mark.long)])
def test_a_submitted_run_matches_a_local_one(site, folder, shapes, local, kind):
    site.install(f"training.kind={kind}")
    name, data = f"kfvision-test-{folder[-8:]}", upload(shapes, f"{folder}/photos")
    words = ["--data", data, "--workspace", f"{folder}/ws", "--name", name, "--namespace", site.namespace]
    kfvision_json("submit", "digits", *words, *options(*OVERRIDES), "--nodes", 2, "--gpus-per-node", 0, "--wait")
    check_result(site, folder, name, local)
    (run,) = site.runs
    check_steps(run.workflow, kind)
    (metrics, _), (matrix, _), (_, report) = (run.artifacts[key] for key in ("metrics", "confusion_matrix", "report"))
    rows = [row["row"] for row in matrix["confusionMatrix"]["rows"]]
    assert sum(row[place] for place, row in enumerate(rows)) / sum(map(sum, rows)) == metrics["top1"]
    assert metrics["version"] == 1 and name in report.read_text()
    assert "data:image/jpeg" in run.artifacts["preview"][1].read_text()


def test_the_argo_template_matches_a_local_run(site, folder, shapes, local):
    site.install()
    data, name = upload(shapes, f"""{folder}/it's "all" $(text) $$; too"""), "模型 2024.cats"
    values = {"data": data, "recipe": "digits", "workspace": f"{folder}/ws", "name": name}
    values |= {"overrides": " ".join(OVERRIDES), "nodes": 2, "gpus_per_node": 0}
    workflow, has_succeeded = run_template(site.api, "kfvision", values)
    assert has_succeeded
    check_result(site, folder, name, local)
    check_steps(workflow, "TrainJob")
