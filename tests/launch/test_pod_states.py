"""States that the test node cannot bring about, in the shapes of Kubernetes' PodStatus."""

import os
from pathlib import Path

import pytest

from kfvision.errors import InputError
from kfvision.launch.kubernetes.api_server import Api
from kfvision.launch.kubernetes.site import Site
from kfvision.launch.kubernetes.training_job import as_member, why_it_ended, why_it_waits
from kfvision.system.machine import usable_cores


def pod(state, last=None, **status):
    container = {"name": "node", "image": "ours:1", "restartCount": 1, "state": state, "lastState": last or {}}
    return {
        "metadata": {"name": "w-0", "uid": "u"},
        "status": {"podIP": "10.0.0.7", "containerStatuses": [container], **status},
    }


OOM = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (pod(OOM), "w-0 ran out of memory (OOMKilled). Raise"),
        (pod({"waiting": {"reason": "CrashLoopBackOff"}}, OOM), "w-0 ran out of memory"),
        (pod({}, reason="Evicted", message="The node was low on ephemeral-storage."), "Evicted: The node was low"),
        (
            pod({"waiting": {"reason": "CreateContainerConfigError", "message": 'secret "s3" not found'}}),
            '"s3" not found',
        ),
        (pod({"waiting": {"reason": "ImagePullBackOff", "message": "Back-off"}}), "w-0 cannot pull ours:1: Back-off."),
    ],
)
def test_a_pod_that_cannot_take_part_says_why(given, expected):
    assert as_member(given, "node") is None and expected in why_it_waits(given, "node")


def test_a_container_that_runs_again_is_a_new_member_and_its_end_is_still_known():
    again = pod({"running": {}}, OOM)
    assert as_member(again, "node") == ("10.0.0.7", "w-0", "u", 1) and why_it_waits(again, "node") is None
    assert "OOMKilled" in why_it_ended(again, "node")
    assert why_it_waits(pod({"waiting": {"reason": "ContainerCreating"}}), "node") is None


def test_a_pod_on_a_silent_node_still_says_running_and_is_no_member():
    def with_ready(**ready):
        conditions = [{"type": "ContainersReady", "status": "True"}, {"type": "Ready", **ready}]
        return pod({"running": {}}, conditions=conditions) | {"spec": {"nodeName": "gpu-7"}}

    assert as_member(with_ready(status="False"), "node") is None
    assert "w-0 is on the node gpu-7, which has stopped" in why_it_waits(with_ready(status="False"), "node")
    assert as_member(with_ready(status="True"), "node")
    assert as_member(with_ready(status="False", reason="ReadinessGatesNotReady"), "node")


@pytest.mark.parametrize(
    "text", ["users: [\n  token: hush", "just words", "clusters: 3\ncontexts: 4\ncurrent-context: a"]
)
def test_a_broken_kubeconfig_is_named_and_not_quoted(text, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with pytest.raises(InputError, match=r"(?i)kubeconfig") as raised:
        Api()
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("resources", "cores", "cache_gb"),
    [
        ({"requests": {"cpu": "500m"}}, 4, "2"),
        (
            {"requests": {"cpu": "11500m", "ephemeral-storage": "1Gi"}, "limits": {"ephemeral-storage": "9Gi"}},
            12,
            "0.5",
        ),
        ({"limits": {"cpu": "96", "ephemeral-storage": "100Gi"}}, 96, "50"),
    ],
)
def test_on_a_large_node_a_step_keeps_to_what_it_asked_for(resources, cores, cache_gb, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(Path, "read_text", lambda _: "max 100000")  # this machine's own cgroup
    monkeypatch.setattr(Site, "_own_pod", {"spec": {"containers": [{"name": "main", "resources": resources}]}})
    Site(api=None, settings=None).keep_to_requests()
    assert (usable_cores(), os.environ["OMP_NUM_THREADS"]) == (cores, str(cores))
    assert os.environ["KFVISION_CACHE_GB"] == cache_gb
