"""A training as a PyTorchJob or a TrainJob, and which of the two a cluster takes.

The chart supplies the pod. This adds what differs between trainings.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kfvision.errors import InputError
from kfvision.identity import content_id
from kfvision.launch.kubernetes.api_server import NETWORK_POLICIES, Api, Object, Refused, Resource
from kfvision.launch.kubernetes.pod import EXIT_MARGIN_S, UID_VARIABLE
from kfvision.launch.kubernetes.rendezvous import RENDEZVOUS_PORT
from kfvision.launch.kubernetes.resources import size_worker
from kfvision.launch.kubernetes.site import NAME, ChartSettings, Site

OWNER_LABEL = "kfvision.io/workflow"
DIGEST_ANNOTATION = "kfvision.io/digest"
RUNTIMES = Resource("trainer.kubeflow.org/v1alpha1", "trainingruntimes")
TRAINER_TOO_OLD = "Kubeflow Trainer 2.0"
UPGRADE_TRAINER = f"{TRAINER_TOO_OLD} is too old. Upgrade it to 2.1 or later, or install the Training Operator 1.9."


@dataclass(frozen=True)
class JobRequest:
    training_uri: str
    nodes: int
    gpus_per_node: int
    grace_s: float
    image: str
    owner: Object | None
    shards_gb: float = 0  # what each pod is to cache, unless the chart gives a number

    @property
    def name(self) -> str:
        """It holds no text of the user's, and leaves room for the suffixes of thousands of pods."""
        return f"kfvision-{self.training_uri.rpartition('/')[2][:10]}-{content_id(self.training_uri)[:6]}"

    @property
    def workers_per_node(self) -> int:
        return max(1, self.gpus_per_node)

    @property
    def pod_grace_s(self) -> int:
        return math.ceil(self.grace_s) + EXIT_MARGIN_S

    def min_nodes(self, settings: ChartSettings) -> int:
        return min(settings.min_nodes or self.nodes, self.nodes)


class JobKind(NamedTuple):
    name: str
    resource: Resource
    pod_label: str  # its value is the job's name
    container: str
    spec: Callable[[JobRequest, ChartSettings], Object]

    def manifest(self, request: JobRequest, settings: ChartSettings) -> Object:
        labels = {"app.kubernetes.io/managed-by": NAME}
        if settings.queue:
            labels["kueue.x-k8s.io/queue-name"] = settings.queue
        if request.owner:
            labels[OWNER_LABEL] = request.owner["uid"]
        spec = self.spec(request, settings)
        metadata = {
            "name": request.name,
            "labels": labels,
            "annotations": {DIGEST_ANNOTATION: content_id(labels, spec), "kfvision.io/training": request.training_uri},
            "ownerReferences": [request.owner] if request.owner else [],
        }
        return {"apiVersion": self.resource.api_version, "kind": self.name, "metadata": metadata, "spec": spec}

    def network_policy(self, job: Object) -> Object:
        """It admits only the job's own pods to each other, and goes with the job. The step talks through storage."""
        name, uid = job["metadata"]["name"], job["metadata"]["uid"]
        own_pods = {"podSelector": {"matchLabels": {self.pod_label: name}}}
        owner = {"apiVersion": self.resource.api_version, "kind": self.name, "name": name, "uid": uid}
        return {
            "apiVersion": NETWORK_POLICIES.api_version,
            "kind": "NetworkPolicy",
            # An earlier job of this name may have left one that is about to be collected.
            "metadata": {"name": f"{name}-{uid[:8]}", "ownerReferences": [owner]},
            "spec": own_pods | {"policyTypes": ["Ingress"], "ingress": [{"from": [own_pods]}]},
        }


def _pytorch_job(request: JobRequest, settings: ChartSettings) -> Object:
    template, ours = copy.deepcopy(settings.pod_template), _container(request, settings)
    container = template["spec"]["containers"][0]
    container |= ours | {"name": "pytorch", "env": [*container.get("env", ()), *ours["env"]]}
    template["spec"]["terminationGracePeriodSeconds"] = request.pod_grace_s
    return {
        "nprocPerNode": str(request.workers_per_node),
        "elasticPolicy": {
            "rdzvBackend": "c10d",
            "rdzvPort": RENDEZVOUS_PORT,
            "minReplicas": request.min_nodes(settings),
            "maxReplicas": request.nodes,
        },
        "runPolicy": {
            "activeDeadlineSeconds": settings.deadline_seconds,
            "ttlSecondsAfterFinished": settings.ttl_seconds,
            "backoffLimit": settings.max_pod_restarts,
            "cleanPodPolicy": "Running",
            "schedulingPolicy": {"minAvailable": request.min_nodes(settings)},  # for an operator that schedules gangs
        },
        # No Master: it brings an init container that the "restricted" level refuses.
        "pytorchReplicaSpecs": {
            "Worker": {"replicas": request.nodes, "restartPolicy": "OnFailure", "template": template}
        },
    }


def _train_job(request: JobRequest, settings: ChartSettings) -> Object:
    """Each release of Trainer patches pods by another field. So the grace period and the volumes are the runtime's."""
    trainer = _container(request, settings)
    trainer["resourcesPerNode"] = trainer.pop("resources")
    return {
        "runtimeRef": {"apiGroup": RUNTIMES.group, "kind": "TrainingRuntime", "name": NAME},
        "trainer": trainer | {"numNodes": request.nodes, "numProcPerNode": request.workers_per_node},
    }


TRAIN_JOB = JobKind(
    "TrainJob", Resource(RUNTIMES.api_version, "trainjobs"), "jobset.sigs.k8s.io/jobset-name", "node", _train_job
)
PYTORCH_JOB = JobKind(
    "PyTorchJob", Resource("kubeflow.org/v1", "pytorchjobs"), "training.kubeflow.org/job-name", "pytorch", _pytorch_job
)
KINDS = (TRAIN_JOB, PYTORCH_JOB)  # in the order that `auto` prefers


def choose_kind(site: Site, request: JobRequest) -> JobKind:
    """The first for which the server, with its webhooks, accepts the job in a dry run."""
    wanted = [kind for kind in KINDS if site.settings.kind in ("auto", kind.name)]
    obstacles = []
    for kind in wanted:
        if site.api.serves(kind.resource):
            obstacle = _obstacle(site, kind, request)
            if obstacle is None:
                return kind
            obstacles.append(obstacle)
    missing = " or ".join(f"{kind.resource.plural}.{kind.resource.group}" for kind in wanted)
    raise InputError(
        "\n".join(obstacles)
        or f"The cluster has no CRD {missing}. Install Kubeflow Trainer 2.1 or later for TrainJobs, or the Training "
        "Operator for PyTorchJobs, and check the chart's training.kind."
    )


def operator_of(api: Api, kind: JobKind) -> str:
    """Its name and release. The fields of its CRD tell the release, and need no rights to read."""
    schemas = [one for name, one in api.schemas(kind.resource).items() if name.endswith(f".{kind.name}")]
    spec = schemas[0].get("properties", {}).get("spec", {}) if schemas else {}
    if kind is not TRAIN_JOB:
        if not _has_field(spec, "runPolicy"):
            return "Training Operator"
        return f"Training Operator {'1.9' if _has_field(spec, 'managedBy') else '1.8 or older'}"
    if _has_field(spec, "podSpecOverrides"):
        return TRAINER_TOO_OLD
    if _has_field(spec, "podTemplateOverrides"):
        return "Kubeflow Trainer 2.1"
    if _has_field(spec, "runtimePatches"):
        return f"Kubeflow Trainer {'2.3 or later' if _has_field(spec, 'terminationGracePeriodSeconds') else '2.2'}"
    return "Kubeflow Trainer"


def list_jobs(site: Site, label_selector: str) -> list[tuple[JobKind, Object]]:
    kinds = [kind for kind in KINDS if site.api.serves(kind.resource) and site.api.allows("list", kind.resource)]
    return [(kind, job) for kind in kinds for job in site.api.list(kind.resource, labelSelector=label_selector)]


def condition(job: Object, *types: str) -> Object | None:
    """One that has ceased to hold stays in the list, as False."""
    conditions = job.get("status", {}).get("conditions", ())
    return next((one for one in conditions if one["type"] in types and one["status"] == "True"), None)


def worker_resources(request: JobRequest, settings: ChartSettings) -> tuple[Object, dict[str, str]]:
    """What each pod asks for, and the variables that tell its workers of that."""
    container, workers = settings.pod_template["spec"]["containers"][0], request.workers_per_node
    resources, variables = size_worker(container, workers, settings.per_gpu, request.shards_gb, settings.scratch_gb)
    if request.gpus_per_node:
        rdma = settings.rdma_resources if request.nodes > 1 else {}
        devices = {settings.gpu_resource: request.gpus_per_node} | rdma
        resources["limits"] = resources.get("limits", {}) | {name: str(count) for name, count in devices.items()}
        variables["KFVISION_ACCELERATOR"] = settings.gpu_resource
        if rdma:
            variables["KFVISION_RDMA"] = ", ".join(rdma)
    return resources, variables


def _container(request: JobRequest, settings: ChartSettings) -> Object:
    """The fields that a training sets."""
    resources, variables = worker_resources(request, settings)
    env: list[Object] = [{"name": UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]
    env += [{"name": name, "value": value} for name, value in variables.items()]
    arguments = [
        request.training_uri.replace("$", "$$"),  # the kubelet would expand $(NAME)
        f"--workers={request.workers_per_node}",
        f"--grace-s={request.grace_s:g}",
        f"--orphan-after-s={settings.orphan_after_seconds}",
    ]
    command = ["python3", "-m", "kfvision.launch.kubernetes.pod"]
    return {"image": request.image, "command": command, "args": arguments, "env": env, "resources": resources}


def _has_field(schema: Object, name: str) -> bool:
    """At any depth."""
    fields = schema.get("items", schema).get("properties", {})
    return name in fields or any(_has_field(field, name) for field in fields.values())


def _obstacle(site: Site, kind: JobKind, request: JobRequest) -> str | None:
    try:
        obstacle = _trainers_obstacle(site, request) if kind is TRAIN_JOB else None
        if obstacle:
            return obstacle
        site.api.create(kind.resource, kind.manifest(request, site.settings), dry_run=True)
    except Refused as error:
        if error.status != 409:  # the job is there already
            return f"No {kind.name} can be created. {error}"
    return None


def _trainers_obstacle(site: Site, request: JobRequest) -> str | None:
    if operator_of(site.api, TRAIN_JOB) == TRAINER_TOO_OLD:
        return UPGRADE_TRAINER
    if site.api.get(RUNTIMES, NAME) is None:
        return f"The TrainingRuntime '{NAME}' is missing. Run `helm upgrade` now that Kubeflow Trainer is installed."
    if request.grace_s > site.settings.max_grace_seconds:
        return (
            f"faults.grace_s is {request.grace_s:g}, but a TrainJob's pods are killed after "
            f"{site.settings.max_grace_seconds} s. Lower it, or raise the chart's training.maxGraceSeconds."
        )
    return None
