"""What the chart renders, and the jobs that follow from it. tests/cluster has the API server's word on them."""

import gzip
import json
import re

import pytest
import yaml
from kfp import dsl, kubernetes

from helm import CHART, EVERYTHING, helm, rendered, settings_of
from helpers import SHARED_CRDS
from kfp_api import check_documents
from kfvision import __version__
from kfvision.launch.kubernetes.manifests import PYTORCH_JOB, TRAIN_JOB, JobRequest
from kfvision_pipelines import components
from kfvision_pipelines.pipeline import MessageToDict

pytestmark = pytest.mark.tools

OWNER = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "name": "run", "uid": "1234"}
REQUEST = JobRequest("s3://bucket/$(HOME)/trainings/0123456789abcdef0123", 4, 8, 90.5, "ours:1", OWNER)


@pytest.fixture(scope="module")
def objects():
    return rendered(EVERYTHING)


def test_steps_get_a_registry_that_is_apart_and_workers_do_not_get_its_login():
    mlflow = {"trackingUri": "http://a", "registryUri": "databricks-uc", "existingSecret": "login"}
    settings = settings_of(rendered({"mlflow": mlflow}))
    variables = {one["name"]: one for one in settings.env}
    assert variables["MLFLOW_REGISTRY_URI"]["value"] == "databricks-uc"
    assert variables["DATABRICKS_TOKEN"]["valueFrom"]["secretKeyRef"]["name"] == "login"
    assert "DATABRICKS" not in str(settings.pod_template)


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
        ({"mlflow": {"trackingUri": "http://a", "registryUri": "https://me:password@b"}}, "registryUri"),
        ({"mlflow": {"registryUri": "databricks-uc"}}, "needs a place for the runs"),
        ({"gc": {"cron": "0 5 * * 0"}}, "gc.cron needs the chart's workspace"),
        ({"predict": {"gpus": 2}}, "predict/gpus"),
        ({"argo": {"ttlSeconds": None}}, "ttlSeconds"),
        ({"steps": {"deadlineSeconds": None}}, "deadlineSeconds"),
        ({"worker": {"cacheGb": "all"}}, "worker/cacheGb"),
        ({"image": {"digest": "latest"}}, "image/digest"),
        ({"claims": [{"name": "a.b", "mountPath": "/a"}]}, "KFP cannot mount 'a.b'"),
        ({"claims": [{"name": "a", "mountPath": path} for path in ("/a", "/b")]}, "'a' twice"),
        (
            {"steps": {"resources": {"requests": {"ephemeral-storage": "9Gi"}}}},
            "steps.resources.requests has ephemeral",
        ),
        (
            {"evaluate": {"gpus": 1, "resources": {"limits": {"ephemeral-storage": "9Gi"}}}},
            "evaluate.resources: .* ephemeral-storage and nvidia.com/gpu",
        ),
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
    assert subjects == {"pipeline-runner", "default-editor", "kfvision-steps", "kfvision-watchdog"}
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
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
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
    assert job["template"]["spec"].pop("terminationGracePeriodSeconds") == settings.max_grace_seconds + 10
    job["template"]["spec"]["containers"][0]["name"] = "worker"
    assert job["template"] == settings.pod_template
    assert jobset["failurePolicy"] == {"maxRestarts": 100}  # Trainer refuses an upgrade that changes this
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
        kubernetes.set_timeout(task, 24 * 3600)
        kubernetes.add_pod_label(task, "team", "vision")
        kubernetes.add_pod_annotation(task, "cost", "a: b")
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
    assert [step["name"] for step in steps if step["nodeSelector"] != {"pool": "steady"}] == ["evaluate"]
    assert {step["container"]["image"] for step in steps} == {"registry.example/vision:7"}


def test_each_pipeline_is_stored_in_kubernetes_under_its_own_name(objects):
    versions = [one["spec"] for (kind, _), one in objects.items() if kind == "PipelineVersion"]
    assert [one["pipelineName"] for one in versions] == ["kfvision", "kfvision-predict"]
    for version in versions:
        name = check_documents(version["pipelineSpec"], version["platformSpec"])[0]["pipelineInfo"]["name"]
        assert name == version["pipelineName"] == objects["Pipeline", name]["spec"]["displayName"]
        assert re.fullmatch(rf"{name}-[\d-]+-[0-9a-f]{{8}}", version["displayName"])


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


def kfp_documents(objects):
    return check_documents(*yaml.safe_load_all(objects["ConfigMap", "kfvision-pipeline"]["data"]["pipeline.yaml"]))


def kfp_pods(objects):
    return kfp_documents(objects)[1]["platforms"]["kubernetes"]["deploymentSpec"]["executors"]


def unknown_fields(value, schema, path=""):
    if isinstance(value, list):
        return [field for item in value for field in unknown_fields(item, schema["items"], path)]
    if not isinstance(value, dict) or "properties" not in schema:
        return []
    known = schema["properties"]
    inner = [field for key in value.keys() & known for field in unknown_fields(value[key], known[key], f"{path}.{key}")]
    return [f"{path}.{key}" for key in value.keys() - known] + inner


@pytest.mark.shared_data
@pytest.mark.parametrize("folder", ["older/trainer-v2.1", "older/trainer-v2.2", "."])
def test_each_release_of_trainer_knows_every_field(objects, folder):
    made = {"trainjobs": TRAIN_JOB.manifest(REQUEST, settings_of(objects))}
    made["trainingruntimes"] = rendered(EVERYTHING | {"training": {"gangScheduler": "volcano"}})[
        "TrainingRuntime", "kfvision"
    ]
    files = [(one, file) for plural, one in made.items() for file in (SHARED_CRDS / folder).glob(f"*_{plural}.*")]
    assert files
    for one, file in files:
        crd = yaml.load(
            gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes(), yaml.CSafeLoader
        )
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        assert unknown_fields(one, schema) == []
        assert unknown_fields({"spec": {"invented": 1}}, schema) == [".spec.invented"]


def test_by_default_the_pipeline_has_no_field_that_kfp_2_15_refuses():
    assert not any("securityContext" in pod for pod in kfp_pods(rendered({})).values())


def test_every_step_has_a_deadline_and_the_exit_task_needs_no_claim():
    values = {"steps": {"deadlineSeconds": 2_000_000}, "training": {"deadlineSeconds": 3_000_000}}
    objects = rendered(values | {"argo": {"enabled": True}, "claims": [{"name": "photos", "mountPath": "/photos"}]})
    argo = {
        one["name"]: one for one in objects["WorkflowTemplate", "kfvision"]["spec"]["templates"] if "container" in one
    }
    assert len(argo) == 10
    for label, pod in kfp_pods(objects).items():
        step = label.removeprefix("exec-")
        expected = 5_000_000 if step == "train" else 2_000_000
        assert (pod["activeDeadlineSeconds"], argo[step]["activeDeadlineSeconds"]) == (str(expected), expected)
        assert ("pvcMount" in pod, "/photos" in str(argo[step])) == (step != "cleanup",) * 2


def test_a_steps_disk_reaches_kfp_as_a_limit_and_plain_argo_takes_what_kfp_cannot():
    pipeline, _ = kfp_documents(rendered({"prepare": {"resources": {"limits": {"ephemeral-storage": "9Gi"}}}}))
    resources = pipeline["deploymentSpec"]["executors"]["exec-prepare"]["container"]["resources"]
    assert resources == {"accelerator": {"resourceType": "ephemeral-storage", "resourceCount": "9Gi"}}
    values = {"argo": {"enabled": True}, "steps": {"resources": {"requests": {"ephemeral-storage": "9Gi"}}}}
    values["claims"] = [{"name": "a.b", "mountPath": "/a"}]
    assert "'ephemeral-storage': '9Gi'" in str(rendered(values)["WorkflowTemplate", "kfvision"])


def test_workers_get_the_volumes_group(objects):
    pod = settings_of(objects).pod_template["spec"]
    argo = objects["WorkflowTemplate", "kfvision"]["spec"]
    assert pod["securityContext"]["fsGroup"] == argo["securityContext"]["fsGroup"] == 100
    assert "fsGroup" not in str(settings_of(rendered(EVERYTHING | {"fsGroup": None})).pod_template)


@pytest.mark.parametrize(
    ("served", "training", "policy", "scheduler"),
    [
        ("scheduling.volcano.sh/v1beta1", {}, ["volcano"], "volcano"),
        ("scheduling.x-k8s.io/v1alpha1", {}, ["coscheduling"], None),
        ("scheduling.volcano.sh/v1beta1", {"queue": "gpus"}, [], None),
        ("scheduling.volcano.sh/v1beta1", {"minNodes": 1}, [], None),
        ("other.example/v1", {}, [], None),
    ],
)
def test_gangs_are_scheduled_where_the_cluster_can(served, training, policy, scheduler):
    spec = rendered({"training": training}, "--api-versions", f"{served}/PodGroup")["TrainingRuntime", "kfvision"][
        "spec"
    ]
    pod = spec["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    assert (list(spec.get("podGroupPolicy", ())), pod.get("schedulerName")) == (policy, scheduler)


def test_the_roles_have_no_right_on_a_kind_that_the_cluster_lacks():
    def resources(*words):
        roles = [one for (kind, _), one in rendered({"pipeline": {"upload": "api"}}, *words).items() if kind == "Role"]
        return {resource for role in roles for rule in role["rules"] for resource in rule["resources"]}

    assert "trainjobs" in resources() and not {"pytorchjobs", "pipelines/versions"} & resources()
    assert {"pytorchjobs", "trainjobs"} <= resources("--api-versions", "kubeflow.org/v1/PyTorchJob")


def test_a_variant_of_the_image_follows_the_charts_version():
    text = json.dumps(list(rendered({"image": {"repository": "r.example/v", "variant": "cu12"}}).values()))
    assert set(re.findall(r"r\.example/v:[\w.-]+", text)) == {f"r.example/v:{__version__}-cu12"}


def test_a_digest_names_every_image():
    digest = "sha256:" + "0f" * 32
    text = json.dumps(list(rendered(EVERYTHING | {"image": {"repository": "r.example/v", "digest": digest}}).values()))
    assert set(re.findall(r"r\.example/v[@:][\w:]+", text)) == {f"r.example/v@{digest}"} and "kfvision:0" not in text


@pytest.mark.parametrize("kind", [PYTORCH_JOB, TRAIN_JOB])
def test_a_jobs_policy_admits_its_own_pods_alone(kind):
    policy = kind.network_policy({"metadata": {"name": "kfvision-a", "uid": "12345678-9"}})
    own = {"matchLabels": {kind.pod_label: "kfvision-a"}}
    assert policy["spec"] == {
        "podSelector": own,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": own}]}],
    }
    assert policy["metadata"]["ownerReferences"][0].items() >= {"kind": kind.name, "uid": "12345678-9"}.items()
