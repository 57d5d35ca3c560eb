"""States that the test node cannot bring about, in the shapes of Kubernetes' PodStatus."""

import pytest

from kfvision.cluster.pods import as_member, why_it_ended, why_it_waits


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
