"""The pipeline and ModelArts' entry point, against a stand-in for OBS."""

import json
import os
import signal
import subprocess

import boto3
import pytest

from helpers import (
    KFVISION,
    SMALL_NET,
    TINY,
    free_port,
    kfvision,
    kfvision_json,
    options,
    prepared,
    tiny_task,
    wait_for,
    write_files,
    write_shapes,
)
from kfvision.errors import InputError
from kfvision.storage import open_store
from kfvision.training.checkpoint_files import saved_steps
from real_workers import WITH_TESTS, Training
from s3_proxy import Obs
from s3_server import BUCKET, DOMAIN, KEYS, upload

pytestmark = pytest.mark.tools


@pytest.fixture
def obs(s3_root, minio, shapes, tmp_path, monkeypatch):
    """Gives the folder, whose `python3 photos` holds the shapes. kfp.local rewrites that word."""
    upload(shapes, f"{s3_root}/python3 photos")
    with Obs(minio["AWS_ENDPOINT_URL"], tmp_path) as server:
        for name in minio:
            monkeypatch.delenv(name)
        for name, value in server.settings.items():
            monkeypatch.setenv(name, value)
        server.root = s3_root.replace("s3://", "obs://")
        yield server
        assert not server.broken_rules


def test_the_stand_in_refuses_boto3_as_it_comes_and_path_style(obs, monkeypatch):
    keys = {name.lower(): value for name, value in KEYS.items()}
    config = boto3.session.Config(s3={"addressing_style": "virtual"})
    client = boto3.client("s3", endpoint_url=f"https://{DOMAIN}", config=config, **keys)
    with pytest.raises(client.exceptions.ClientError, match="XAmzContentSHA256Mismatch"):
        client.put_object(Bucket=BUCKET, Key="a", Body=b"1")
    monkeypatch.setenv("KFVISION_S3_ADDRESSING", "path")
    with pytest.raises(InputError, match=r"VirtualHostDomainRequired.*KFVISION_S3_ADDRESSING"):
        open_store(obs.root).write("a", b"1")
    obs.broken_rules.clear()


def test_both_clients_go_by_the_proxy_and_trust_only_the_given_certificates(obs, tmp_path, monkeypatch):
    store = open_store(obs.root)
    store.write("a", b"123")
    assert store.read_range("a", 1, 1) == b"2" and [one.client for one in obs.requests] == ["Boto3", "object_store"]
    monkeypatch.delenv("AWS_CA_BUNDLE")
    monkeypatch.setattr("kfvision.storage.retries._is_known_to_work", False)
    with pytest.raises(InputError, match=r"CERTIFICATE_VERIFY_FAILED.*AWS_CA_BUNDLE"):
        open_store(obs.root).read_range("a", 1, 1)
    assert len(obs.requests) == 2


def test_the_certificates_may_be_a_folder(obs, tmp_path, monkeypatch):
    folder = write_files(tmp_path / "certificates", {"0123abcd.0": (tmp_path / "obs.pem").read_bytes()})
    monkeypatch.setenv("AWS_CA_BUNDLE", str(folder))
    (store := open_store(obs.root)).write("a", b"123")
    assert store.read_range("a", 1, 1) == b"2" and [one.client for one in obs.requests] == ["Boto3", "object_store"]


def test_in_modelarts_one_dataset_comes_as_a_folder_as_obs_and_as_s3(obs, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("MA_JOB_DIR", str(tmp_path))
    forms = shapes, f"{obs.root}/python3 photos", f"{obs.root.replace('obs://', 's3://')}/python3 photos/"
    assert len({prepared(tiny_task(), form, tmp_path / "ws")[0].id for form in forms}) == 1


def test_the_whole_pipeline_runs_and_gc_after_it(obs, mlflow_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    data, workspace = f"{obs.root}/python3 photos", f"{obs.root}/python3"
    result = kfvision_json("run", "digits", "--data", data, "--workspace", workspace, *options(*TINY))
    assert result["model"]["version"] == 1 and result["report"].startswith(workspace)
    assert "checkpoints" in kfvision_json("gc", "--workspace", workspace, "--keep-days", 0)["gc"]["freed"]
    predicted = kfvision_json("predict", result["training"]["bundle"], f"{data}/red/1.png")
    assert predicted["predictions"][0]["label"] == "red"
    assert open_store(result["training"]["bundle"]).parent().exists("workers.log")


def start_nodes(folder, data, output, *overrides, fault=None):
    """Each gets a new disk."""
    port, settings = free_port(), {"MA_NUM_HOSTS": "2", "MA_NUM_GPUS": "0", "VC_WORKER_HOSTS": "127.0.0.1,127.0.0.1"}
    settings |= {"PYTHONPATH": WITH_TESTS, "GLOO_SOCKET_IFNAME": "lo", "FAULT": json.dumps(fault)}
    words = [f"--train_url={output}", "--recipe=digits", "--init_method", "tcp://x", "--port", str(port), "--json"]
    words += [f"--{override}" for override in (*TINY, SMALL_NET, *overrides)]
    return [
        subprocess.Popen(
            [KFVISION, "modelarts", "--data_url", data[node], *words, "--workspace", folder / f"disk-{node}"],
            env=os.environ | settings | {"VC_TASK_INDEX": str(node), "UPDATES": str(folder.parent / "updates")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(2)
    ]


def endings(nodes, status):
    said = [node.communicate(timeout=240) for node in nodes]
    assert [node.returncode for node in nodes] == [status] * 2, said
    return said


@pytest.mark.long
def test_two_nodes_send_results_as_they_go_and_go_on_from_them_on_new_disks(obs, shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    overrides = "train.epochs=12", "validation.every_epochs=null", "checkpoint.every_steps=7"
    data, output = [f"{obs.root}/python3 photos", str(shapes)], open_store(f"{obs.root}/output")

    nodes = start_nodes(
        tmp_path / "first", data, output.uri, *overrides, fault={"in": "step", "at": 18, "do": "sleep", "seconds": 8}
    )
    sent = wait_for(lambda: [entry.key for entry in output.walk() if "step-000000014" in entry.key])
    checkpoints = output.child(sent[0]).parent()
    for node in nodes:
        node.send_signal(signal.SIGTERM)
    endings(nodes, 143)
    assert (stopped_at := saved_steps(checkpoints)[-1]) > 14 and not output.exists("result.json")

    fault = {"in": "step", "at": 30, "rank": 1, "do": "SIGKILL", "once": str(tmp_path / "once")}
    (printed, said), _ = endings(start_nodes(tmp_path / "second", data, output.uri, *overrides, fault=fault), 0)
    assert f"Resuming after step {stopped_at}." in said and "Worker 1 was killed by SIGKILL" in said
    result, (local, _) = json.loads(printed), Training(shapes, tmp_path / "local", *overrides).run(procs=2)
    assert result == json.loads(output.read("result.json")) and "top1" in result["metrics"]
    assert (result["training"]["workers"], result["training"]["weights_sha256"]) == (2, local["weights_sha256"])
    assert output.exists("model/bundle.json") and checkpoints.parent().exists("result.json")


@pytest.mark.long
def test_all_nodes_take_more_micro_batches_when_the_second_runs_out_of_memory(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    overrides = "train.max_steps=6", "model.options.room=4", "faults.restarts=0"
    (printed, said), _ = endings(start_nodes(tmp_path / "job", [shapes, shapes], tmp_path / "output", *overrides), 0)
    by_hand, _ = Training(shapes, tmp_path / "local", *overrides, "train.accumulate=2").run(procs=2)
    assert "Worker 1 ran out of memory" in said and list(tmp_path.glob("output/trainings/*/limits.json"))
    assert json.loads(printed)["training"]["weights_sha256"] == by_hand["weights_sha256"]


@pytest.mark.long
def test_all_nodes_take_the_steps_of_a_time_budget_and_a_job_on_new_disks_has_no_trial(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    job = [shapes, shapes], tmp_path / "output", "train.epochs=1", "train.time_budget_minutes=10"
    (printed, said), _ = endings(start_nodes(tmp_path / "first", *job), 0)
    first = json.loads(printed)["training"]
    assert "Timing a short trial" in said and (first["workers"], first["steps"]) == (2, first["budget"]["steps"])
    assert [path.name for path in tmp_path.glob("output/trainings/*")] == [first["id"]]
    (printed, said), _ = endings(start_nodes(tmp_path / "second", *job), 0)
    assert "Timing a short trial" not in said and json.loads(printed)["training"] == first | {"reused": True}


def test_a_job_without_keys_is_told_where_to_set_them(obs, tmp_path):
    without = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    words = "--data_url", f"{obs.root}/python3 photos", "--train_url", tmp_path
    assert "ModelArts gives a job no keys" in kfvision("modelarts", *words, status=2, env=without).stderr
    obs.broken_rules.clear()  # the request was not signed


def test_nodes_with_different_data_and_an_empty_address_are_refused(shapes, tmp_path):
    assert "--data_url is empty" in kfvision("modelarts", "--data_url=", "--train_url=x", status=2).stderr
    nodes = start_nodes(tmp_path / "job", [shapes, write_shapes(tmp_path / "fewer", 30)], tmp_path / "output")
    assert all("have different data" in said for _, said in endings(nodes, 2))
