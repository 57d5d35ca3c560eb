"""A training as a PyTorchJob or a TrainJob. The chart supplies the pod; this adds what differs between trainings."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kfvision.identity import content_id
from kfvision.launch.kubernetes.api import NETWORK_POLICIES, Object, Resource
from kfvision.launch.kubernetes.pod import EXIT_MARGIN_S, UID_VARIABLE
from kfvision.launch.kubernetes.rendezvous import RENDEZVOUS_PORT
from kfvision.launch.kubernetes.site import NAME, Settings, size_worker

OWNER_LABEL = "kfvision.io/workflow"
DIGEST_ANNOTATION = "kfvision.io/digest"
RUNTIMES = Resource("trainer.kubeflow.org/v1alpha1", "trainingruntimes")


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

    def min_nodes(self, settings: Settings) -> int:
        return min(settings.min_nodes or self.nodes, self.nodes)


class JobKind(NamedTuple):
    name: str
    resource: Resource
    pod_label: str  # its value is the job's name
    container: str
    spec: Callable[[JobRequest, Settings], Object]

    def manifest(self, request: JobRequest, settings: Settings) -> Object:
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


def condition(job: Object, *types: str) -> Object | None:
    """One that has ceased to hold stays in the list, as False."""
    conditions = job.get("status", {}).get("conditions", ())
    return next((one for one in conditions if one["type"] in types and one["status"] == "True"), None)


def worker_resources(request: JobRequest, settings: Settings) -> tuple[Object, dict[str, str]]:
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


def _container(request: JobRequest, settings: Settings) -> Object:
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


def _pytorch_job(request: JobRequest, settings: Settings) -> Object:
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


def _train_job(request: JobRequest, settings: Settings) -> Object:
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
