"""What a training's pods ask for, from the chart's values, the GPUs and the dataset."""

import uuid
from datetime import UTC, datetime

import pytest

from helm import rendered, settings_of
from helpers import manifest, prepared, tiny_task
from kfvision.errors import KfvisionError
from kfvision.launch.kubernetes import group, training_job
from kfvision.launch.kubernetes.api_server import PODS
from kfvision.launch.kubernetes.group import is_surely_the_disk
from kfvision.launch.kubernetes.manifests import PYTORCH_JOB, TRAIN_JOB, JobRequest
from kfvision.launch.kubernetes.site import Site

DISK = "ephemeral-storage"


def request_for(gpus, shards_gb, nodes=1):
    return JobRequest("s3://bucket/trainings/0123456789abcdef0123", nodes, gpus, 60, "ours:1", None, shards_gb)


def pytorch_pod(made):
    return made["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]


def asked(worker, request):
    """The requests, the variables and /tmp's limit, which both kinds of job must agree on."""
    settings = settings_of(rendered({"worker": worker}))
    pod, trainer = pytorch_pod(PYTORCH_JOB.manifest(request, settings)), TRAIN_JOB.manifest(request, settings)
    container, trainer = pod["containers"][0], trainer["spec"]["trainer"]
    assert trainer["resourcesPerNode"] == container["resources"]
    assert [*settings.pod_template["spec"]["containers"][0]["env"], *trainer["env"]] == container["env"]
    variables = {one["name"].removeprefix("KFVISION_"): one.get("value") for one in container["env"]}
    assert len(variables) == len(container["env"])
    return container["resources"]["requests"], variables, pod["volumes"][0]["emptyDir"].get("sizeLimit")


@pytest.mark.tools
@pytest.mark.parametrize(
    ("worker", "gpus", "requests", "cores", "cache_gb", "tmp"),
    [
        ({}, 8, {"cpu": "32", "memory": "131072Mi", DISK: "111Gi"}, "32", "101", None),
        ({"perGpu": {"cpu": "6500m"}}, 0, {"cpu": "6.5", "memory": "16384Mi", DISK: "111Gi"}, "7", "101", None),
        (
            {"cacheGb": 20, "shmSize": "8Gi", "perGpu": None, "resources": {"requests": {"cpu": "4"}}},
            *(2, {"cpu": "4", DISK: "30Gi"}, "8", "20", "30Gi"),
        ),
        (
            {"resources": {"limits": {"cpu": 6, "memory": "40Gi", DISK: "50Gi"}}},
            *(2, {"cpu": 6, "memory": "32768Mi"}, None, "40", None),
        ),
        (
            {"env": [{"name": "KFVISION_CACHE_GB", "value": "5"}, {"name": "KFVISION_MAX_CORES", "value": "2"}]},
            *(1, {"cpu": "4", "memory": "16384Mi", DISK: "15Gi"}, "2", "5", None),
        ),
    ],
)
def test_a_pod_asks_by_its_gpus_and_its_shards_and_keeps_to_that(worker, gpus, requests, cores, cache_gb, tmp):
    found, variables, limit = asked(worker, request_for(gpus, shards_gb=100.2))
    assert (found, variables.get("MAX_CORES"), variables["CACHE_GB"], limit) == (requests, cores, cache_gb, tmp)


@pytest.mark.tools
def test_workers_are_told_of_their_accelerators_and_of_rdma_between_nodes():
    worker = {"rdmaResources": {"rdma/hca": 1}}
    told = (asked(worker, request_for(gpus, 1, nodes))[1] for nodes, gpus in [(2, 1), (1, 1), (2, 0)])
    assert [(one.get("ACCELERATOR"), one.get("RDMA")) for one in told] == [
        ("nvidia.com/gpu", "rdma/hca"),
        ("nvidia.com/gpu", None),
        (None, None),
    ]


def test_a_dataset_counts_the_whole_shards_that_it_reads_and_no_others(shapes, tmp_path):
    dataset, _ = prepared(tiny_task(), shapes, tmp_path, max_parts=3)
    pool = dataset.workspace.shards(dataset.form.id)
    pool.write("0" * 20 + ".tar", b"of another dataset")
    shards = {row["shard"] for row in manifest(dataset) if row["split"] != "test"}
    assert len(shards) > 1 and dataset.shard_bytes("train", "val") == sum(len(pool.read(name)) for name in shards)


class OneNode:
    """Stands in for the API server, the operator and the scheduler, with the scheduler's own words."""

    namespace = "team"

    def __init__(self, disk_gb, gpus=8):
        self._disk_gb, self._gpus, self.job, self.asked_gb = disk_gb, gpus, None, []

    def serves(self, resource):
        return resource == PYTORCH_JOB.resource

    def get(self, resource, name):
        return self.job

    def delete(self, resource, found):
        self.job = None

    def create(self, resource, body, dry_run=False):
        if resource == PYTORCH_JOB.resource and not dry_run:
            born = {"uid": uuid.uuid4().hex, "creationTimestamp": datetime.now(UTC).isoformat()}
            self.job = body | {"metadata": body["metadata"] | born}
            self.asked_gb.append(int(pytorch_pod(body)["containers"][0]["resources"]["requests"][DISK][:-2]))
        return self.job

    def list(self, resource, **selectors):
        if resource != PODS or self.job is None:
            return []
        status = {"podIP": "10.0.0.7", "containerStatuses": [{"name": "pytorch", "restartCount": 0}]}
        status["containerStatuses"][0]["state"] = {"running": {}}
        if lacking := DISK if self.asked_gb[-1] > self._disk_gb else "" if self._gpus else "nvidia.com/gpu":
            message = f"0/1 nodes are available: 1 Insufficient {lacking}."
            status = {"conditions": [{"type": "PodScheduled", "status": "False", "message": message}]}
        return [{"metadata": {"name": "worker-0", "uid": self.job["metadata"]["uid"]}, "status": status}]


@pytest.mark.tools
def test_shards_that_no_node_has_room_for_are_cached_in_part_and_a_retry_attaches(monkeypatch, capsys):
    monkeypatch.setattr(group, "_PODS_POLL_S", 0.01)
    monkeypatch.setattr(training_job, "_POLL_S", 0.01)
    settings = settings_of(rendered({}))

    def start(api):
        (started := training_job.ClusterJob(Site(api, settings), request_for(1, shards_gb=900))).create_or_attach()
        return group.wait_for_pods(started, range(1, 2), timeout_s=0.2, is_needed=lambda: True)

    assert start(large := OneNode(disk_gb=1000)) and large.asked_gb == [910]
    assert start(small := OneNode(disk_gb=100)) and start(small) and small.asked_gb == [910, 30]
    assert "no disk with room for all 900 GiB of shards. They now cache 20 GiB" in capsys.readouterr().err
    for api, asked_gb in ((OneNode(disk_gb=25), [910, 30]), (OneNode(disk_gb=1000, gpus=0), [910])):
        with pytest.raises(KfvisionError, match=r"(?s)0 of the 1 pods.*Insufficient.*cacheGb"):
            start(api)
        assert api.asked_gb == asked_gb


@pytest.mark.parametrize(
    ("obstacle", "is_sure"),
    [
        ("0/10 nodes are available: 8 Insufficient ephemeral-storage, 10 Insufficient nvidia.com/gpu.", False),
        ("0/10 nodes are available: 10 Insufficient ephemeral-storage, 8 Insufficient nvidia.com/gpu.", True),
        ("0/1 nodes are available: 1 Insufficient ephemeral-storage. preemption: 0/1 nodes are available", True),
        ("exceeded quota: team, requested: requests.ephemeral-storage=900Gi", True),
    ],
)
def test_busy_gpus_are_not_taken_for_small_disks(obstacle, is_sure):
    assert is_surely_the_disk(obstacle) == is_sure
