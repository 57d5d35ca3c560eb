"""kfvision-predict gives the table that a laptop would, and does nothing twice."""

import json

import pytest
from kubeflow.kubeflow_site import slowly
from kubeflow.results import OVERRIDES, submit_to_argo

from helpers import kfvision, options, write_shapes
from kfvision.storage import open_store
from s3_server import upload

pytestmark = pytest.mark.kubeflow


@pytest.fixture
def given(name, folder, shapes, tmp_path):
    """The parameters, with a model that is registered in the site's MLflow."""
    words = "--data", upload(shapes, f"{folder}/shapes"), "--workspace", f"{folder}/ws", "--name", name
    kfvision("run", "digits", *words, *options(*OVERRIDES, "gate.policy=always"))
    data = upload(write_shapes(tmp_path / "new", 100, first_seed=1000), f"{folder}/it's $$5 & new")
    return {"model": f"models:/{name}@champion", "data": data, "workspace": f"{folder}/ws", "parts": 2}


def start(site, engine, name, given):
    if engine == "argo":
        if not site.kubectl("get", "workflowtemplate", "kfvision-predict", "--ignore-not-found"):
            pytest.skip("needs the chart's argo.enabled")
        return submit_to_argo(site, name, given, "kfvision-predict")
    pipeline = site.kfp.get_pipeline_id("kfvision-predict", site.kfp_namespace)
    (newest,) = site.kfp.list_pipeline_versions(pipeline, page_size=1, sort_by="created_at desc").pipeline_versions
    experiment = site.kfp.create_experiment("kfvision", namespace=site.kfp_namespace).experiment_id
    ids = {"pipeline_id": pipeline, "version_id": newest.pipeline_version_id}
    return site.run(site.kfp.run_pipeline(experiment, name, params=given, **ids).run_id)


def labels_in(table):
    return [(row["path"], row["label"]) for row in map(json.loads, table.splitlines())]


@pytest.mark.parametrize("engine", ["kfp", "argo"])
def test_two_parts_and_then_a_quiet_night(site, folder, name, given, tmp_path, engine):
    given |= {"output": folder + "/tables/{time}.jsonl", "gpus_per_part": 0}
    for night, parts, counts in (("a", 2, '"predicted": 300, "failed": 0'), ("b", 1, '"failed": 0, "reused": 300')):
        run = start(site, engine, f"{name}-{night}", given)
        assert run.finish() == "SUCCEEDED" and not run.notices()
        assert len(run.pods("predict_part")) == parts and counts in run.log("write_predictions")
        assert '"samples": 300' in run.log("check_drift")

    words = "--data", given["data"], "--output", tmp_path / "laptop.jsonl", "--workspace", tmp_path / "ws"
    kfvision("predict", given["model"], *words)
    tables, expected = open_store(f"{folder}/tables"), labels_in((tmp_path / "laptop.jsonl").read_text())
    assert [labels_in(tables.read(one.key)) for one in tables.walk()] == [expected] * 2


@pytest.mark.parametrize("engine", ["kfp", "argo"])
def test_a_part_asks_for_a_gpu(site, folder, name, given, engine):
    """The run is deleted once the pod is made, so the site needs no GPU."""
    if not site.is_the_test_node:
        pytest.skip("needs the test node's values, under which predict.gpus is auto")
    run = start(site, engine, name, given | {"output": f"{folder}/tables/"})
    try:
        pod, *_ = slowly(lambda: run.pods("predict_part"))
    finally:
        site.kubectl("delete", "workflow", run.name)
    (main,) = (one for one in pod["spec"]["containers"] if one["name"] == "main")
    assert main["resources"]["limits"][site.settings["gpuResource"]] == "1" and "{{" not in main["image"]
