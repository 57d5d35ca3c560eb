"""What the chart renders, and the jobs that follow from it. tests/cluster has the API server's word on them."""

import json
import re

import pytest
import yaml
from kfp import dsl, kubernetes

from helm import CHART, EVERYTHING, helm, rendered, settings_of
from kfp_api import check_documents
from kfvision import __version__
from kfvision.cluster.manifests import PYTORCH_JOB, TRAIN_JOB, JobRequest
from kfvision_pipelines import components
from kfvision_pipelines.compiling import MessageToDict

pytestmark = pytest.mark.tools

OWNER = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "name": "run", "uid": "1234"}
REQUEST = JobRequest("s3://bucket/$(HOME)/trainings/0123456789abcdef0123", 4, 8, 90.5, "ours:1", OWNER)


@pytest.fixture(scope="module")
def objects():
    return rendered(EVERYTHING)


def test_it_renders_with_its_defaults_and_has_the_packages_version():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART)
    assert settings_of(rendered({})).pod_template["spec"]["containers"][0]["image"] == f"kfvision:{__version__}"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"trainig": {}}, "trainig"),
        ({"training": {"kind": "MPIJob"}}, "training/kind"),
        ({"workspace": "relative/folder"}, "workspace"),
        ({"mlflow": {"trackingUri": "https://me:password@mlflow"}}, "trackingUri"),
        ({"mlflow": {"trackingUri": "http://a", "server": {"enabled": True}}}, "Keep one"),
        ({"argo": {"enabled": True, "cron": "0 2 * * *"}}, "argo.parameters.data"),
    ],
)
def test_a_wrong_value_is_refused(values, expected):
    with pytest.raises(AssertionError, match=expected):
        rendered(values)


def test_the_role_reads_only_the_named_secrets_and_workers_get_none_of_mlflows(objects):
    rules = objects["Role", "kfvision"]["rules"]
    named = {rule["resources"][0]: set(rule["resourceNames"]) for rule in rules if "resourceNames" in rule}
    assert named["secrets"] == {"s3-keys", "mlflow-login", "hub"} and named["configmaps"] == {"kfvision", "our-ca"}
    assert not any("secrets" in rule["resources"] for rule in rendered({})["Role", "kfvision"]["rules"])
    subjects = {subject["name"] for subject in objects["RoleBinding", "kfvision"]["subjects"]}
    assert subjects == {"pipeline-runner", "default-editor", "kfvision-steps"}
    settings = settings_of(objects)
    assert settings.workspace == EVERYTHING["workspace"] and "MLFLOW" not in str(settings.pod_template)


def test_a_pytorch_job_has_all_that_the_values_and_the_run_ask_for(objects):
    job = PYTORCH_JOB.manifest(REQUEST, settings_of(objects))
    ((role, replicas),) = job["spec"]["pytorchReplicaSpecs"].items()
    pod, (container,) = replicas["template"]["spec"], replicas["template"]["spec"]["containers"]
    assert (role, replicas["replicas"], job["spec"]["nprocPerNode"], container["name"]) == ("Worker", 4, "8", "pytorch")
    assert job["spec"]["elasticPolicy"].items() >= {"rdzvBackend": "c10d", "minReplicas": 2, "maxReplicas": 4}.items()
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "gpus"
    assert job["metadata"]["ownerReferences"] == [OWNER]
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,39}", job["metadata"]["name"])
    assert container["resources"]["limits"] == {"example.com/gpu": "8", "rdma/hca": "1"}
    assert container["args"][0] == "s3://bucket/$$(HOME)/trainings/0123456789abcdef0123"
    assert "--grace-s=90.5" in container["args"] and pod["terminationGracePeriodSeconds"] == 101
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/tmp", "/mnt/photos", "/dev/shm", "/extra"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}} in pod["volumes"]
    assert container["securityContext"]["readOnlyRootFilesystem"] is False and container["image"] == "ours:1"
    assert {"NCCL_DEBUG", "AWS_SECRET_ACCESS_KEY", "KFVISION_CA_PEM"} <= {one["name"] for one in container["env"]}
    assert (pod["nodeSelector"], pod["priorityClassName"], pod["runtimeClassName"]) == (
        {"pool": "spot"},
        "low",
        "nvidia",
    )
    assert pod["imagePullSecrets"] == [{"name": "pull"}] and pod["tolerations"][0]["key"] == "spot"
    assert replicas["template"]["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"


def test_a_train_job_has_the_same_pod_in_its_runtime(objects):
    settings, jobset = settings_of(objects), objects["TrainingRuntime", "kfvision"]["spec"]["template"]["spec"]
    (job,) = (one["template"]["spec"] for one in jobset["replicatedJobs"])
    assert (job["backoffLimit"], job["template"]["spec"].pop("restartPolicy")) == (0, "Never")
    job["template"]["spec"]["containers"][0]["name"] = "worker"
    assert job["template"] == settings.pod_template and jobset["failurePolicy"] == {"maxRestarts": 100}
    trainer = TRAIN_JOB.manifest(REQUEST, settings)["spec"]["trainer"]
    assert (trainer["numNodes"], trainer["numProcPerNode"]) == (4, 8)
    assert trainer["resourcesPerNode"]["limits"]["example.com/gpu"] == "8"


def test_the_sites_pipeline_has_what_kfps_sdk_would_write(objects):
    @dsl.pipeline
    def by_the_sdk():
        task = components.evaluate(model="", dataset="").set_cpu_request("500m").set_memory_request("2Gi")
        task.set_accelerator_type("example.com/gpu").set_accelerator_limit(1)
        task.set_retry(2, "10s", backoff_max_duration="8760h", policy="Always")
        kubernetes.add_node_selector(task, "pool", "spot")
        kubernetes.add_toleration(task, "spot", "Exists")
        kubernetes.set_security_context(task, run_as_non_root=True)
        kubernetes.mount_pvc(task, "photos", "/mnt/photos")
        kubernetes.set_image_pull_secrets(task, ["pull"])
        kubernetes.set_image_pull_policy(task, "Always")

    text = objects["ConfigMap", "kfvision-pipeline"]["data"]["pipeline.yaml"]
    (pipeline, platform), theirs = check_documents(*yaml.safe_load_all(text)), MessageToDict(by_the_sdk.pipeline_spec)
    pods = (
        one["platforms"]["kubernetes"]["deploymentSpec"] for one in (platform, MessageToDict(by_the_sdk.platform_spec))
    )
    assert next(pods)["executors"]["exec-evaluate"] == next(pods)["executors"]["exec-evaluate"]
    retries = pipeline["components"]["comp-exit-handler-1"]["dag"]["tasks"]["evaluate"]["retryPolicy"]
    assert retries == theirs["root"]["dag"]["tasks"]["evaluate"]["retryPolicy"]

    resources = {label: one["container"]["resources"] for label, one in pipeline["deploymentSpec"]["executors"].items()}
    expected = theirs["deploymentSpec"]["executors"]["exec-evaluate"]["container"]["resources"]
    assert resources["exec-evaluate"].pop("accelerator").items() <= expected["accelerator"].items()
    assert resources["exec-evaluate"].items() <= expected.items() and "accelerator" not in str(resources)
    assert resources["exec-prepare"] == {"resourceCpuRequest": "8", "resourceMemoryLimit": "9Gi"}


def test_under_argo_too_only_evaluate_asks_for_a_gpu(objects):
    steps = [one for one in objects["WorkflowTemplate", "kfvision"]["spec"]["templates"] if "container" in one]
    assert [step["name"] for step in steps if "gpu" in str(step["container"]["resources"])] == ["evaluate"]
    assert [step["name"] for step in steps if "tolerations" in step and step["nodeSelector"]] == ["evaluate"]
    assert {step["container"]["image"] for step in steps} == {"registry.example/vision:7"}


def test_the_charts_schedule_reaches_its_hook_as_it_was_written():
    schedule = {"cron": "0 2 * * *", "parameters": {"data": "s3://b/$(HOME) 'x'", "nodes": 2}, "paused": True}
    objects = rendered({"pipeline": {"upload": "api", **schedule}})
    command = objects["Job", "kfvision-upload"]["spec"]["template"]["spec"]["containers"][0]["command"]
    assert "$$(HOME)" in command[-1] and json.loads(command[-1].replace("$$", "$")) == schedule


def test_steps_are_told_which_folders_they_all_share():
    claims = [{"name": name, "mountPath": f"/mnt/{name}"} for name in ("photos", "models")]
    assert settings_of(rendered({"claims": claims})).env[0] == {
        "name": "KFVISION_SHARED_FOLDERS",
        "value": "/mnt/photos:/mnt/models",
    }
    assert "KFVISION_SHARED_FOLDERS" not in str(settings_of(rendered({})).env)
