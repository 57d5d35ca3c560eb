"""The InferenceService that the chart describes, and the rights and the token that go with it."""

import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from helm import EVERYTHING, rendered, settings_of
from kfvision.errors import InputError
from kfvision.launch.kubernetes.endpoint import REVISION, Endpoint, Pin, annotation, endpoint_name

WITH_KSERVE = "--api-versions", "serving.kserve.io/v1beta1/InferenceService"
PIN = Pin(3, "f" * 64, "", True, "")


def endpoint_of(objects):
    return Endpoint(SimpleNamespace(api=SimpleNamespace(namespace="team"), settings=settings_of(objects)), "pets")


def secrets_of(container):
    return {one.get("valueFrom", {}).get("secretKeyRef", {}).get("name") for one in container["env"]} - {None}


@pytest.mark.tools
def test_without_kserve_nothing_of_it_is_installed():
    objects = rendered({})
    assert "kserve.io" not in json.dumps(list(objects.values())) and ("Secret", "kfvision-serving") not in objects


@pytest.mark.tools
def test_by_default_it_stays_in_the_cluster_asks_for_a_token_and_its_server_has_no_other_secret():
    objects = rendered({key: value for key, value in EVERYTHING.items() if key != "serving"}, *WITH_KSERVE)
    made = endpoint_of(objects).manifest(PIN)
    predictor = made["spec"]["predictor"]
    (fetch,), (server,) = predictor["initContainers"], predictor["containers"]
    assert made["metadata"]["labels"]["networking.kserve.io/visibility"] == "cluster-local"
    assert secrets_of(server) == {"kfvision-serving"} and secrets_of(fetch) >= {"mlflow-login", "s3-keys"}
    assert predictor["automountServiceAccountToken"] is False and "--no-token" not in server["args"]
    assert [one["name"] for one in server["volumeMounts"]] == ["tmp", "model"]
    assert server["resources"]["limits"] == server["resources"]["requests"] == {"cpu": "2", "memory": "3Gi"}
    assert fetch["args"] == ["models:/pets/3", "f" * 64, "/model"]
    assert objects["Role", "kfvision-deploy"]["rules"] == [
        {"apiGroups": ["serving.kserve.io"], "resources": ["inferenceservices"], "verbs": ["create", "get", "update"]},
        {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"], "resourceNames": ["kube-root-ca.crt"]},
    ]
    subjects = {one["name"] for one in objects["RoleBinding", "kfvision-deploy"]["subjects"]}
    assert subjects == {"pipeline-runner", "default-editor", "kfvision-steps"}


@pytest.mark.tools
def test_the_values_reach_the_pod_and_each_change_is_a_new_revision():
    endpoint = endpoint_of(rendered(EVERYTHING))
    predictor = endpoint.manifest(PIN._replace(workspace="/mnt/$(HOME)"))["spec"]["predictor"]
    (fetch,), (server,) = predictor["initContainers"], predictor["containers"]
    assert server["args"] == ["--keep=s3://bucket/inputs/$(ENDPOINT)", "--keep-share=0.05"]
    assert secrets_of(server) == {"kfvision-serving", "s3-keys"} and fetch["args"][-1] == "/mnt/$$(HOME)"
    assert "example.com/gpu" in server["resources"]["limits"].keys() - fetch["resources"]["limits"].keys()
    assert predictor["labels"] == {"team": "vision", "sidecar.istio.io/inject": "false"}

    values = EVERYTHING | {"serving": {"enabled": True, "expose": True, "noToken": True}}
    exposed = endpoint_of(objects := rendered(values)).manifest(PIN)
    assert "visibility" not in str(exposed) and "kfvision-serving" not in str(objects)
    others = map(endpoint.manifest, [PIN, PIN, PIN._replace(version=4), PIN._replace(decision_id="a")])
    assert len({annotation(one, REVISION) for one in (exposed, *others)}) == 4


@pytest.mark.tools
def test_the_server_mounts_only_its_code_and_what_it_keeps_and_kserve_sees_no_pythonpath():
    claims = [{"name": name, "mountPath": f"/mnt/{name}"} for name in ("code", "co", "seen", "photos")]
    values = {"claims": claims, "env": [{"name": "PYTHONPATH", "value": "/opt/own:/mnt/code"}]}
    made = endpoint_of(rendered(values | {"serving": {"enabled": True, "keep": "/mnt/seen/in"}})).manifest(PIN)
    (server,) = made["spec"]["predictor"]["containers"]
    assert (
        "PYTHONPATH" not in str(made) and {"name": "KFVISION_CODE_PATH", "value": "/opt/own:/mnt/code"} in server["env"]
    )
    mounts = {one["mountPath"]: one["readOnly"] for one in server["volumeMounts"][2:]}
    assert mounts == {"/mnt/code": True, "/mnt/seen": False}


@pytest.mark.tools
def test_a_request_above_its_limit_is_refused():
    objects = rendered({"serving": {"enabled": True, "resources": {"limits": {"memory": "2500Mi"}}}})
    with pytest.raises(InputError, match="more memory than their limit"):
        endpoint_of(objects).manifest(PIN)


@settings(max_examples=200, derandomize=True, database=None)
@given(
    st.lists(st.text("aZ9-_. é模", min_size=1, max_size=70), min_size=2, max_size=2, unique=True), st.integers(1, 44)
)
@example(["Pets", "pets"], 4)
@example(["a" * 60 + "b", "a" * 60 + "c"], 8)
def test_each_model_gets_a_name_of_its_own_that_kserve_takes(models, length):
    names = {endpoint_name(model, "n" * length) for model in models}
    assert len(names) == 2 and endpoint_name("pets", "n" * length) == "pets"
    for name in names:
        assert re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name) and len(f"{name}-predictor-{'n' * length}") <= 63
