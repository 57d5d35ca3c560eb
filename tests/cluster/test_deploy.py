"""Endpoints, with KServe's CRD, the chart's rights and real pods. Only KServe's controller is a stand-in."""

import base64
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
from cluster import kserve_controller
from cluster.operators import running_operators

from helm import EVERYTHING, rendered, settings_of
from helpers import SHARED_CRDS, kfvision, kfvision_json, wait_for
from kfvision import api
from kfvision.errors import InputError, KfvisionError
from kfvision.inference.agreement import CHECK_SAMPLES
from kfvision.launch.kubernetes.api_server import Api, Refused
from kfvision.launch.kubernetes.endpoint import INFERENCE_SERVICES, Endpoint, Pin
from kfvision.launch.kubernetes.site import Site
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
    made = endpoint.manifest(Pin(1, "a", "", ""))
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

    # Whole weights, but not those that gave the stored answers.
    untrained("classify", tmp_path / "other" / BUNDLE_IN_MODEL)
    second = add_version(model.registry, model.old.workspace, tmp_path / "other", check_samples=3)
    client = model.registry.client
    runs = [client.get_model_version(model.name, number).run_id for number in "12"]
    client.log_artifact(runs[1], client.download_artifacts(runs[0], CHECK_SAMPLES, str(tmp_path)))
    model.registry.set_alias(CHAMPION, second)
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

    site.kubectl("delete", "inferenceservices", "--all")
    assert "--remove" in kfvision("promote", f"models:/{model.name}/2", status=1).stderr
    assert not kfvision_json("deploy", model.name, "--namespace", site.namespace, "--remove")["removed"]
    assert kfvision_json("rollback", model.name)["deployments"] == []


@pytest.mark.long
def test_a_rollback_during_a_deployment_wins(site, model):
    model.deploy()
    model.registry.set_alias(CHAMPION, add_version(model.registry, model.old.workspace, model.old.model))
    with ThreadPoolExecutor(1) as threads:
        deploying = threads.submit(model.deploy)
        wait_for(lambda: model.service()["metadata"]["generation"] == 2)
        model.registry.set_alias(CHAMPION, model.registry.get(number=1))
        assert model.deploy().version == deploying.result().version == 1
    assert model.ask().json()["model"]["version"] == 1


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
    assert remove_endpoint(Site.read(Api(site.namespace)), model.name).summary["removed"]
    assert not site.api.call("GET", "InferenceService")["items"] and model.registry.endpoints() == []
