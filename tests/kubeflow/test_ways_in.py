"""Each way to start a run ends in a registered version that a laptop would have made too."""

import pytest
from kubeflow.chart import helm
from kubeflow.kubeflow_site import slowly
from kubeflow.results import (
    OVERRIDES,
    as_options,
    check_is_the_laptops,
    on_a_laptop,
    parameters,
    submit,
    submit_to_argo,
    submit_with_kfp,
)

from helpers import SHARED_DATA, kfvision, kfvision_json, options
from s3_server import upload

pytestmark = pytest.mark.kubeflow

BRIEFLY = [*OVERRIDES[:-1], "train.epochs=1", "train.batch_size=64"]


@pytest.fixture(scope="session")
def photos(shapes):
    """Real ones, where the checkout has them beside it."""
    return SHARED_DATA / "flowers" if SHARED_DATA.is_dir() else shapes


@pytest.fixture
def laptop(photos, tmp_path):
    return on_a_laptop("train", photos, tmp_path / "ws", BRIEFLY, "--procs", 2)


def check_steps(site, run, photos):
    files = sum(path.suffix != ".txt" for path in photos.rglob("*.*"))
    assert len(run.pods("prepare")) == min(site.settings["maxParts"], -(-files // site.settings["filesPerPart"]))
    log = run.log("train")
    assert f"Created the {site.job_kind}" in log and "] Attempt 1: node 0 of 2" in log and "Restarting" not in log
    assert not run.jobs() and not run.notices()


def test_the_charts_own_test_names_the_versions(site):
    said = helm(site, "test", "kfvision", "--logs")
    assert "FAILED" not in said
    assert "Kubeflow Pipelines {}.{} retries".format(*site.kfp_version) in said or "as 2.15 does not" in said
    assert f"A {site.job_kind} can be created" in said
    print(said)


def test_kfp_run_submit(site, folder, name, photos, laptop, pipeline_file):
    given = parameters(upload(photos, f"{folder}/it's $$5 & $(KFP_POD_NAME)"), folder, name, BRIEFLY)
    run = submit_with_kfp(site, pipeline_file, given)
    assert run.finish() == "SUCCEEDED"
    check_is_the_laptops(site, given, laptop)
    check_steps(site, run, photos)


def test_kfvision_submit_waits_and_keeps_text_that_kfp_would_rewrite(site, folder, name, photos, laptop):
    folder = f"{folder}/kfp-workspace/{{{{workflow.name}}}} $$"
    given = parameters(upload(photos, f"{folder}/photos"), folder, name, BRIEFLY)
    result = kfvision_json("submit", *as_options(site, given), "--wait")["run"]
    assert result["state"] == "SUCCEEDED"
    check_is_the_laptops(site, given, laptop)
    check_steps(site, site.run(result["id"]), photos)


def test_argo_alone(site, folder, name, photos, laptop):
    if not site.kubectl("get", "workflowtemplate", "kfvision", "--ignore-not-found"):
        pytest.skip("needs the chart's argo.enabled")
    given = parameters(upload(photos, f"""{folder}/it's "all" $$ $(KFP_POD_NAME); too"""), folder, name, BRIEFLY)
    run = submit_to_argo(site, name.ljust(60, "x"), given)  # so its pods' names are longer than a host name
    run.said("train", "Created the")
    assert len(run.jobs()) == 1
    assert run.finish() == "SUCCEEDED"
    check_is_the_laptops(site, given, laptop)
    check_steps(site, run, photos)


@pytest.mark.parametrize("engine", ["kfp", "argo"])
def test_evaluate_asks_for_a_gpu_when_the_run_has_some(site, folder, name, shapes, engine):
    """The model is trained beforehand, so the site needs no GPU."""
    if not site.is_the_test_node:
        pytest.skip("needs the test node's values, under which evaluate.gpus is auto")
    given = parameters(upload(shapes, f"{folder}/shapes"), folder, name, nodes=1) | {"gpus_per_node": 1}
    kfvision("train", "digits", "--data", given["data"], "--workspace", given["workspace"], *options(*OVERRIDES))
    run = submit(site, given) if engine == "kfp" else submit_to_argo(site, name, given)
    try:
        (pod,) = slowly(lambda: run.pods("evaluate"))
    finally:
        site.kubectl("delete", "workflow", run.name)
    (main,) = (one for one in pod["spec"]["containers"] if one["name"] == "main")
    assert main["resources"]["limits"][site.settings["gpuResource"]] == "1" and "{{" not in main["image"]


def test_a_failed_step_is_named_and_told_once_in_its_own_words(site, folder, name):
    words = as_options(site, parameters(f"{folder}/absent", folder, name))
    said = kfvision("submit", *words, "--wait", status=1).stderr
    assert "The run ended as FAILED, in: snapshot. " in said
    runs = site.kfp.list_runs(page_size=50, sort_by="created_at desc", namespace=site.kfp_namespace).runs
    (run_id,) = (one.run_id for one in runs if one.display_name.startswith(name))
    (notice,) = site.run(run_id).notices()
    assert f"The step snapshot failed: The data {folder}/absent does not exist" in notice
