"""The real `kfp` command line and ours, against a stand-in for KFP's API."""

import os
import re
import shlex
import subprocess

import pytest
import yaml

from helpers import KFVISION, REPOSITORY, free_port, kfvision
from kfp_api import KfpApi
from kfvision.errors import InputError, KfvisionError, Unavailable
from kfvision.recipe.settings import split_overrides
from kfvision.tasks import load_task
from kfvision_pipelines.chart_jobs import upload
from kfvision_pipelines.client import RunRequest, submit
from kfvision_pipelines.kfp_server import Release, Server, fitted
from kfvision_pipelines.pipeline import as_yaml

pytestmark = pytest.mark.shared_data

COMPILED = REPOSITORY / "pipelines/compiled/pipeline.yaml"


@pytest.fixture
def api():
    with KfpApi().serving() as served:
        yield served


def request(recipe="digits", data="s3://bucket/photos", overrides=()):
    return RunRequest(recipe, data, "", "", list(overrides), nodes=2, procs=0)


def parameters_of(api):
    return [run["runtime_config"]["parameters"] for run in api.runs]


def follow_kfp_lines(page, file, api, tmp_path):
    lines = re.findall(r"^kfp .*(?:\\\n.*)*(?<!\\)$", (REPOSITORY / page).read_text(), re.MULTILINE)
    (tmp_path / file).write_bytes(COMPILED.with_name(file).read_bytes())
    settings = os.environ | {
        "HOST": api.address,
        "NAMESPACE": "team",
        "HOME": str(tmp_path),
        "PATH": f"{KFVISION.parent}:/usr/bin:/bin",
    }
    for line in lines:
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return lines, settings


def test_the_documented_kfp_lines_start_and_schedule_a_prediction(api, tmp_path):
    follow_kfp_lines("docs/predict-pipeline.md", "predict.yaml", api, tmp_path)
    (once,), (nightly,) = parameters_of(api), api.schedules
    assert once.items() >= {"model": "models:/pets@champion", "drift_level": 0.01, "parts": 4}.items()
    assert (nightly["mode"], nightly["trigger"]["cron_schedule"]["cron"]) == ("ENABLE", "0 0 2 * * *")
    assert nightly["runtime_config"]["parameters"]["data"] == "s3://bucket/inbox/{yesterday}"


def test_the_documented_kfp_lines_work_as_typed(api, tmp_path):
    lines, settings = follow_kfp_lines("docs/submitting.md", "pipeline.yaml", api, tmp_path)
    everything = {
        "data": "s3://bucket/photos",
        "recipe": "classify-small",
        "workspace": "s3://bucket/kfvision",
        "name": "2024",
        "overrides": "train.epochs=30 optimizer.lr=1e-4",
        "nodes": 2,
        "gpus_per_node": 8,
    }
    assert parameters_of(api) == [{"data": "s3://bucket/photos"}, everything]
    assert [type(parameters_of(api)[1][name]) for name in ("nodes", "gpus_per_node")] == [int, int]

    unquoted = lines[1].replace("""'name="2024"'""", "name=2024")
    refused = subprocess.run(unquoted, shell=True, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert "name requires type STRING" in refused.stderr and len(api.runs) == 2


def test_submit_runs_the_newest_upload_and_keeps_text_as_text(api):
    server, overrides = Server(api.address), ["name=1.10", "model.freeze=['conv1', \"bn1\"]"]
    with pytest.raises(InputError, match="no pipeline 'kfvision'"):
        submit(request(), server, "mine", "", wait=False)
    said = [upload(server, str(COMPILED), version) for version in ("v1", "v1", "v2", "v1")]
    assert ["already" in text for text in said] == [False, True, False, False]

    result, _ = submit(request(overrides=overrides), server, "mine", "", wait=True)
    (run,), (values,) = api.runs, parameters_of(api)
    assert result["run"] == {
        "id": run["run_id"],
        "state": "SUCCEEDED",
        "url": f"{api.address}/#/runs/details/{run['run_id']}",
    }
    assert run["pipeline_version_reference"]["pipeline_version_id"] == api.versions[-1]["pipeline_version_id"]
    assert split_overrides(values["overrides"]) == overrides and (values["nodes"], values["gpus_per_node"]) == (2, 0)


def test_a_recipe_file_travels_as_text_and_an_image_sends_the_pipeline_along(api, tmp_path):
    (tmp_path / "größe 2.yaml").write_text("extends: digits\noptimizer: {lr: 1e-5, groups: [{match: fc, lr_scale: 3}]}")
    asked = request(str(tmp_path / "größe 2.yaml"), overrides=["checkpoint.every_steps=null"])
    submit(asked, Server(api.address), "mine", "registry.example/kfvision:7", wait=False)
    assert load_task(parameters_of(api)[0]["recipe"]).recipe == load_task(asked.recipe, asked.overrides).recipe
    executors = api.runs[0]["pipeline_spec"]["pipeline_spec"]["deploymentSpec"]["executors"]
    assert {executor["container"]["image"] for executor in executors.values()} == {"registry.example/kfvision:7"}


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (request(overrides=["train.epoch=3"]), "Did you mean 'train.epochs'"),
        (request(overrides=["model.name=resnet500"]), "not a timm model"),
        (request(overrides=["train.batch_size=1"]), "too few for 2 workers"),
        (request(data="photos"), "pods cannot read"),
        (request("classify", None), "No data is given"),
    ],
)
def test_bad_input_submits_nothing(api, asked, expected):
    with pytest.raises(InputError, match=expected):
        submit(asked, Server(api.address), "mine", "image", wait=False)
    assert not api.runs and not api.experiments


def test_a_notebook_finds_its_server_namespace_and_token(monkeypatch, tmp_path):
    for name, content in (("token", "for-kubernetes"), ("namespace", "team-a"), ("kfp-token", "for-kfp\n")):
        (tmp_path / name).write_text(content)
    with KfpApi(token="for-kfp").serving() as api:
        with pytest.raises(InputError, match="Give your --namespace"):
            submit(request(), Server(api.address, token="for-kfp"), "mine", "image", wait=False)
        monkeypatch.setattr("kfvision.launch.kubernetes.api_server._ACCOUNT", tmp_path)
        monkeypatch.setattr("kfvision_pipelines.kfp_server.IN_CLUSTER", api.address)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KF_PIPELINES_SA_TOKEN_PATH", str(tmp_path / "kfp-token"))
        submit(request(), Server(), "mine", "image", wait=False)
        with pytest.raises(KfvisionError, match=r"401.*Check --token"):  # a typed host is not sent the pod's token
            submit(request(), Server(api.address), "mine", "image", wait=False)
    assert [(one["display_name"], one["namespace"]) for one in api.experiments] == [("mine", "team-a")]
    assert len(api.runs) == 1


def test_a_server_that_is_not_there_is_named(api):
    with pytest.raises(Unavailable, match="cannot be reached"):
        submit(request(), Server(f"http://127.0.0.1:{free_port()}"), "mine", "image", wait=False)
    with pytest.raises(InputError, match="404"):
        submit(request(), Server(f"{api.address}/wrong"), "mine", "image", wait=False)


def test_the_command_exits_1_when_the_run_fails():
    with KfpApi(lambda *_: False, token="t0ken").serving() as api:
        words = shlex.split(f"submit digits --host {api.address} --namespace a --image i --wait")
        done = kfvision(*words, status=1, env=os.environ | {"KFVISION_KFP_TOKEN": "t0ken"})
    assert "The run ended as FAILED, in: train. " in done.stderr and "t0ken" not in done.stderr + str(api.runs)


@pytest.mark.parametrize(
    ("version", "is_non_root", "retries_all", "said"),
    [
        ("2.15.0", False, False, "none whose pod vanishes"),
        ("2.16.1", True, False, "none whose pod vanishes"),
        ("2.17.0", True, False, "none that fails"),
        ("2.18.0", True, True, "fails or whose pod vanishes"),
    ],
)
def test_the_upload_has_all_that_the_server_takes_and_nothing_else(tmp_path, version, is_non_root, retries_all, said):
    everything = tmp_path / "pipeline.yaml"
    everything.write_text(as_yaml(*fitted(tuple(yaml.safe_load_all(COMPILED.read_text())), Release(2, 18))))
    for file in (COMPILED, everything):
        with KfpApi(version=version).serving() as api:
            assert said in upload(Server(api.address), str(file), "v1")
        text = str(api.documents[api.versions[-1]["pipeline_version_id"]])
        assert (text.count("runAsNonRoot"), text.count("POLICY_ALWAYS")) == (10 * is_non_root, 8 * retries_all)


def test_a_kfp_that_cannot_run_it_is_named_before_anything_is_uploaded():
    with KfpApi(version="2.3.0").serving() as api, pytest.raises(InputError, match=r"Pipelines 2\.3 cannot run"):
        upload(Server(api.address), str(COMPILED), "v1")
    assert not api.pipelines


def test_a_refused_upload_keeps_its_cause():
    with KfpApi(token="right").serving() as api:
        expected = "400: Failed to create a pipeline due to authorization error. .* may not create pipelines"
        with pytest.raises(InputError, match=expected), Server(api.address, "team", "wrong").connect() as (client, _):
            client.upload_pipeline(str(COMPILED), "kfvision", namespace="team")


def test_the_api_server_alone_gets_no_link_to_a_page_and_rewritten_text_is_escaped():
    with KfpApi(version="2.15.0", has_pages=False).serving() as api:
        result, text = submit(request(data="s3://kfp-workspace/x"), Server(api.address), "mine", "image", wait=False)
    assert "#/runs" not in text + result["run"]["url"] and result["run"]["id"] in text
    assert parameters_of(api)[0]["data"] == "s3+quoted://%6Bfp-workspace/x"
