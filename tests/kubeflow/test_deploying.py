"""KServe's endpoint follows a schedule's promotion and a rollback, while a pod sends it requests without a pause."""

import base64
import json
import time
from itertools import groupby
from pathlib import Path

import pytest
from kubeflow.kubeflow_site import slowly
from kubeflow.results import OVERRIDES, as_options, parameters, submit, versions
from mlflow import MlflowClient

from doc_commands import follow
from helpers import kfvision, kfvision_json, wait_for
from s3_server import upload

pytestmark = pytest.mark.kubeflow

# One caller keeps its connection, and the other opens a new one each time. Neither tries again.
_CALLERS = """
import base64, json, os, sys, threading, time, requests
def call(name, client):
    headers = {"Authorization": "Bearer " + os.environ["TOKEN"]}
    while True:
        try:
            answer = client.post(sys.argv[1], base64.b64decode(sys.argv[2]), headers=headers, timeout=30)
            outcome = answer.json()["model"]["version"] if answer.status_code == 200 else answer.text
        except Exception as error:
            outcome = repr(error)
        os.write(1, (json.dumps([name, time.time(), outcome]) + "\\n").encode())
        time.sleep(0.1)
for caller in {"kept": requests.Session(), "new": requests}.items():
    threading.Thread(target=call, args=caller).start()
"""


class Callers:
    def __init__(self, site, service, photo):
        self._site, self._name = site, f"{service['metadata']['name']}-callers"
        predictor = service["spec"]["predictor"]
        (server,) = predictor["containers"]
        (token,) = (one for one in server["env"] if one["name"] == "KFVISION_SERVE_TOKEN")
        words = [f"{service['status']['address']['url']}/predict", base64.b64encode(photo).decode()]
        container = {key: server[key] for key in ("image", "securityContext")} | {
            "name": "callers",
            "command": ["python3", "-c", _CALLERS, *words],
            "env": [token | {"name": "TOKEN"}],
        }
        spec = {key: predictor.get(key) for key in ("securityContext", "imagePullSecrets")}
        spec |= {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
        metadata = {"name": self._name, "labels": {"sidecar.istio.io/inject": "false"}}
        site.kubectl("create", "-f", "-", body={"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        site.kubectl("wait", "--for=condition=Ready", f"pod/{self._name}", "--timeout=300s")

    def answers(self):
        return list(map(json.loads, self._site.kubectl("logs", self._name).splitlines()))

    def first_time_of(self, version, since):
        return slowly(lambda: [at for _, at, one in self.answers() if one == version and at > since], 600)[0]

    def wait_for_more(self):
        count = len(self.answers())
        slowly(lambda: len(self.answers()) > count + 40, 120)


def champion(name):
    return int(MlflowClient().get_model_version_by_alias(name, "champion").version)


@pytest.fixture
def endpoint(site, name):
    if "endpoint" not in site.settings:
        pytest.skip("needs KServe")
    yield
    site.kubectl("delete", f"pod/{name}-callers", f"inferenceservice/{name}", "--ignore-not-found")


def test_no_request_fails_and_damaged_weights_never_answer(site, folder, name, shapes, endpoint, tmp_path):
    data, overrides = upload(shapes, f"{folder}/photos"), [*OVERRIDES, "deploy.target=kserve"]
    poor = parameters(data, folder, name, [*overrides, "train.max_steps=1", "gate.policy=always"], nodes=1)
    assert submit(site, poor).finish() == "SUCCEEDED"
    callers = Callers(site, site.get("inferenceservice", name), next(shapes.rglob("*.png")).read_bytes())
    callers.first_time_of(1, since=0)
    assert not site.get("ingresses", "-l", f"serving.kserve.io/inferenceservice={name}")

    good = parameters(data, folder, name, [*overrides, "train.epochs=12"], nodes=1)
    made = kfvision_json("schedule", "create", *as_options(site, good), "--cron", "* * * * *")["schedules"][0]
    try:
        listed = {"page_size": 100, "sort_by": "created_at desc", "namespace": site.kfp_namespace}
        fired = slowly(lambda: [one for one in site.kfp.list_runs(**listed).runs if one.recurring_run_id == made["id"]])
        run = site.run(fired[0].run_id)
        kfvision("schedule", "pause", name, "--namespace", site.namespace)
        run.said("register", "Registering a new version")
        wait_for(lambda: champion(name) == 2 or time.sleep(0.5), 600)
        promoted_at = time.time()
        assert run.finish() == "SUCCEEDED" and versions(name)[1]["promoted.by"] == "the gate"
    finally:
        kfvision("schedule", "delete", name, "--namespace", site.namespace)
    print(f"From the promotion to the first new answer: {callers.first_time_of(2, 0) - promoted_at:.0f} s")
    callers.wait_for_more()

    asked_at = time.time()
    (moved,) = kfvision_json("rollback", name)["deployments"]
    rolled_back_at = time.time()
    assert moved["version"] == 1
    print(f"From `rollback` to the first old answer: {callers.first_time_of(1, asked_at) - asked_at:.0f} s")

    client, place = MlflowClient(), "model/data/bundle"
    run_id = client.get_model_version(name, "2").run_id
    weights = Path(client.download_artifacts(run_id, f"{place}/weights.safetensors", str(tmp_path)))
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    client.log_artifact(run_id, str(weights), place)
    client.set_registered_model_alias(name, "champion", "2")  # `promote` would refuse it
    said = kfvision("deploy", name, "--namespace", site.namespace, status=2).stderr
    assert "weights.safetensors is damaged" in said and "Version 1 goes on answering" in said

    def pods():
        found = site.get("pods", "-l", f"serving.kserve.io/inferenceservice={name}")
        return {pod["metadata"]["uid"] for pod in found}

    before = pods()
    follow("docs/deploying.md", "restarted-at", {"pets -n team": f"{name} -n {site.namespace}"})
    slowly(lambda: not before & pods(), 600)
    callers.wait_for_more()

    answers = callers.answers()
    print(f"{len(answers):,} requests in {answers[-1][1] - answers[0][1]:.0f} s")
    assert {one for *_, one in answers} == {1, 2}
    assert {one for _, at, one in answers if at > rolled_back_at} == {1}
    assert [one for one, _ in groupby(one for caller, _, one in answers if caller == "kept")] == [1, 2, 1]
