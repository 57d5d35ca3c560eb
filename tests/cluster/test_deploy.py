"""Endpoints, with KServe's CRD, the chart's rights and real pods. Only KServe's controller is a stand-in."""

import base64
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
from cluster import kserve_controller
from cluster.operators import running_operators
from mlflow.exceptions import MlflowException

from helm import EVERYTHING, rendered, settings_of
from helpers import SHARED_CRDS, SMALL_NET, kfvision, kfvision_json, wait_for
from kfvision import api
from kfvision.errors import InputError, KfvisionError
from kfvision.inference.agreement import CHECK_SAMPLES
from kfvision.launch.kubernetes.api_server import Api, Refused
from kfvision.launch.kubernetes.endpoint import INFERENCE_SERVICES, Endpoint, Pin
from kfvision.launch.kubernetes.site import Site
from kfvision.registry.check_samples import store_check_samples
from kfvision.registry.client import connect
from kfvision.registry.versions import BUNDLE_IN_MODEL, CHAMPION, Registry
from kfvision.steps.deploy import check_can_deploy, remove_endpoint
from stored_version import add_version, unpack_first_release
from tiny_tasks import untrained

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def kserve(installed):
    from cluster.node import crds

    site = Site.read(Api(installed.namespace))
    with pytest.raises(InputError, match="has no KServe"):
        check_can_deploy(site, "pets", site.settings.workspace)
    crds.install(crds.read(SHARED_CRDS / "serving.kserve.io_inferenceservices.yaml.gz"))
    wait_for(lambda: site.api.serves(INFERENCE_SERVICES))
    with pytest.raises(InputError, match="not set up for serving"):
        check_can_deploy(site, "pets", site.settings.workspace)
    installed.install()
    with running_operators(installed.namespace, {"InferenceService": kserve_controller.reconcile}):
        yield
    installed.kubectl("delete", "crd", "inferenceservices.serving.kserve.io")


class Model:
    """Its first version is the champion, and is the one that release 0.1.0 packaged."""

    def __init__(self, site, registry, old):
        self.site, self.registry, self.old, self.name = site, registry, old, registry.name
        self.workspace = old.workspace.store.uri
        registry.set_alias(CHAMPION, add_version(registry, old.workspace, old.model))
        secret = site.kubectl("get", "secret", "kfvision-serving", "-o", "jsonpath={.data.KFVISION_SERVE_TOKEN}")
        self.token = base64.b64decode(secret).decode()

    def deploy(self, **keywords):
        return api.deploy(self.name, namespace=self.site.namespace, workspace=self.workspace, **keywords).deployment

    def with_wrong_samples(self, folder):
        """A second version, whose weights are whole, but are not those that gave its stored answers."""
        store_check_samples(self.registry, self.registry.get(number=1), [self.workspace])
        second, client = add_version(self.registry, self.old.workspace, folder, check_samples=3), self.registry.client
        runs = [client.get_model_version(self.name, number).run_id for number in "12"]
        client.log_artifact(runs[1], client.download_artifacts(runs[0], CHECK_SAMPLES, str(folder)))
        return second

    def service(self):
        (found,) = self.site.api.call("GET", "InferenceService")["items"]
        return found

    def ready_pods(self):
        pods = self.site.api.call("GET", "Pod", labelSelector="app.kubernetes.io/component=endpoint")["items"]
        conditions = ((pod, pod["status"].get("conditions", ())) for pod in pods)
        return [pod for pod, some in conditions if ("Ready", "True") in [(one["type"], one["status"]) for one in some]]

    def ask(self, token=None):
        (pod,) = self.ready_pods()
        headers = {"Authorization": f"Bearer {token or self.token}"}
        return requests.post(f"http://{pod['status']['podIP']}:8080/predict", self.old.photo, headers=headers)


@pytest.fixture
def model(site, kserve, tmp_path):
    old, name = unpack_first_release(tmp_path), f"模型 {uuid.uuid4().hex[:6]}.cats"
    with connect(old.workspace) as client:
        yield Model(site, Registry(client, name), old)
    site.kubectl("delete", "inferenceservices", "--all", "--cascade=foreground", "--wait=false")
    site.kubectl("delete", "deployments,pods", "-l", "app.kubernetes.io/component=endpoint", "--grace-period=1")
    wait_for(lambda: not site.api.call("GET", "InferenceService")["items"])


def test_the_crd_knows_every_field_and_anothers_service_is_left_alone(site, kserve):
    steps = Api(site.namespace, as_account="pipeline-runner")
    endpoint = Endpoint(SimpleNamespace(api=steps, settings=settings_of(rendered(EVERYTHING))), "theirs")
    endpoint.rehearse()
    made = endpoint.manifest(Pin(1, "a", "", True, ""))
    with pytest.raises(Refused, match=r'unknown field "spec\.invented"'):
        endpoint.apply(made | {"spec": made["spec"] | {"invented": 1}}, None)
    assert not any(steps.allows(verb, INFERENCE_SERVICES) for verb in ("delete", "patch", "list"))
    with pytest.raises(InputError, match="may not get or create or update"):
        Endpoint(
            SimpleNamespace(api=Api(site.namespace, "kfvision-watchdog"), settings=Site.read(steps).settings), "a"
        ).rehearse()

    site.kubectl("create", "namespace", "others")
    (others := Api("others")).create(INFERENCE_SERVICES, made | {"metadata": {"name": "theirs"}})
    with pytest.raises(InputError, match="leaves it alone"):
        Endpoint(SimpleNamespace(api=others, settings=Site.read(steps).settings), "theirs").rehearse()


def test_the_champion_answers_and_one_that_fails_its_check_never_does(site, model, tmp_path):
    deployment = model.deploy()
    first, (pod,), answer = model.service(), model.ready_pods(), model.ask().json()
    assert (deployment.version, deployment.url) == (1, first["status"]["address"]["url"])
    assert answer["model"] == {"name": model.name, "version": 1} and model.ask("wrong").status_code == 401
    assert answer["predictions"][0]["score"] == pytest.approx(model.old.prediction["score"], abs=0.01)
    assert model.deploy() == deployment and model.service()["metadata"]["generation"] == 1

    untrained("classify", tmp_path / "other" / BUNDLE_IN_MODEL)
    model.registry.set_alias(CHAMPION, model.with_wrong_samples(tmp_path / "other"))
    run = site.new_run()
    step = run.workflow.start("deploy", run.pod("deploy", {"model": f"models:/{model.name}/2"}))
    assert run.workflow.finish(step) == 2
    said = run.workflow.log(step)
    assert "version 2 does not answer its test samples" in said and "Version 1 goes on answering" in said
    assert model.service()["spec"] == first["spec"] and model.ask().json()["model"]["version"] == 1
    assert [one["metadata"]["uid"] for one in model.ready_pods()] == [pod["metadata"]["uid"]]

    moved = kfvision_json("rollback", model.name, "--to", 1)["deployments"]
    assert moved == [deployment.to_dict()] and model.ready_pods()[0]["metadata"]["uid"] == pod["metadata"]["uid"]


@pytest.mark.long
def test_promote_and_rollback_move_it_and_say_so_if_they_cannot(site, model):
    model.deploy()
    add_version(model.registry, model.old.workspace, model.old.model)
    failed = kfvision("promote", f"models:/{model.name}/2", status=1).stderr
    assert "version 2 is the champion" in failed and "Give the --workspace of its run" in failed
    kfvision("promote", f"models:/{model.name}/2", "--workspace", model.workspace)
    assert model.ask().json()["model"]["version"] == 2
    kfvision("rollback", model.name)
    assert model.ask().json()["model"]["version"] == 1

    (here,) = model.registry.endpoints()
    model.registry.set_endpoints([here, f"{site.namespace}/another"])
    failed = kfvision("promote", f"models:/{model.name}/1", status=1).stderr
    assert "version 1 answers at" in failed and "not in this cluster" in failed and "--remove" not in failed
    model.registry.set_endpoints([here])

    site.kubectl("delete", "inferenceservices", "--all")
    assert "--remove" in kfvision("promote", f"models:/{model.name}/2", status=1).stderr
    assert not kfvision_json("deploy", model.name, "--namespace", site.namespace, "--remove")["removed"]
    assert kfvision_json("rollback", model.name)["deployments"] == []


@pytest.mark.long
def test_a_version_that_is_rolled_back_during_its_deployment_never_answers(site, model):
    model.deploy()
    (pod,) = model.ready_pods()
    model.registry.set_alias(CHAMPION, add_version(model.registry, model.old.workspace, model.old.model))
    with ThreadPoolExecutor(1) as threads:
        deploying = threads.submit(model.deploy)
        wait_for(lambda: model.service()["metadata"]["generation"] == 2)
        model.registry.set_alias(CHAMPION, model.registry.get(number=1))
        assert deploying.result().version == 1
    assert [one["metadata"]["uid"] for one in model.ready_pods()] == [pod["metadata"]["uid"]]


@pytest.mark.long
def test_a_version_is_set_back_also_if_mlflow_stops_answering_the_command(site, model, tmp_path, monkeypatch):
    model.deploy()
    first, get = model.service(), Registry.get
    untrained("classify", tmp_path / "other" / BUNDLE_IN_MODEL)
    model.registry.set_alias(CHAMPION, model.with_wrong_samples(tmp_path / "other"))

    def get_until_applied(*arguments, **keywords):
        if model.service()["spec"] != first["spec"]:
            raise MlflowException("Connection refused")
        return get(*arguments, **keywords)

    monkeypatch.setattr(Registry, "get", get_until_applied)
    with pytest.raises(InputError, match="Version 1 goes on answering"):
        model.deploy()
    assert model.service()["spec"] == first["spec"]


@pytest.mark.long
def test_own_code_that_has_changed_is_served_only_unchecked_and_an_ended_pod_is_no_obstacle(site, model, tmp_path):
    untrained("classify", tmp_path / "own" / BUNDLE_IN_MODEL, SMALL_NET)
    model.registry.set_alias(CHAMPION, model.with_wrong_samples(tmp_path / "own"))
    with pytest.raises(InputError, match=r"(?s)does not answer its test samples.*No version answers"):
        model.deploy()
    (pod,) = site.api.call("GET", "Pod", labelSelector="app.kubernetes.io/component=endpoint")["items"]
    labels = {key: value for key, value in pod["metadata"]["labels"].items() if key != "app"}
    spec = {"restartPolicy": "Never", "securityContext": pod["spec"]["securityContext"]}
    container = {key: pod["spec"]["containers"][0][key] for key in ("name", "image", "securityContext")}
    spec["containers"] = [container | {"command": ["true"]}]
    site.api.call("POST", "Pod", body={"metadata": {"name": "ended", "labels": labels}, "spec": spec})
    assert model.deploy(unchecked=True).version == 2 == model.ask().json()["model"]["version"]


@pytest.mark.long
def test_a_pod_without_room_fails_in_time_and_the_endpoint_can_be_removed(site, model):
    model.deploy()
    site.install("serving.resources.requests.cpu=900", "serving.startTimeoutSeconds=5")
    try:
        with pytest.raises(KfvisionError, match=r"(?s)not ready in 5 s.*Insufficient cpu.*Version 1 goes on"):
            model.deploy()
    finally:
        site.install()
    assert model.ask().status_code == 200
    assert remove_endpoint(Api(site.namespace), model.name).summary["removed"]
    assert not site.api.call("GET", "InferenceService")["items"] and model.registry.endpoints() == []
