"""The manual's commands for a cluster, as they stand there, in a new namespace."""

import os

import pytest
from cluster.step_pods import kubectl

from doc_commands import follow
from kfp_api import SHARED_CRDS, KfpApi
from s3_server import KEYS, upload

pytestmark = pytest.mark.cluster

NAMESPACE = "newcomer"


@pytest.fixture
def kfp(site, tmp_path):
    """KFP under its usual name, an empty namespace, and a volume that a storage class would make."""
    node, api, crd = os.environ["NODE_ADDRESS"], KfpApi(), SHARED_CRDS / "scheduled-workflow-crd.yaml"
    service = {"name": "ml-pipeline", "namespace": "kubeflow", "labels": {"kubernetes.io/service-name": "ml-pipeline"}}
    volume = {"capacity": {"storage": "50Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": str(tmp_path)}}
    tmp_path.chmod(0o777)
    objects = [
        *({"kind": "Namespace", "metadata": {"name": name}} for name in ("kubeflow", NAMESPACE)),
        {"kind": "PersistentVolume", "metadata": {"name": NAMESPACE}, "spec": volume},
        {"kind": "Service", "metadata": service, "spec": {"clusterIP": "None"}},
        {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": service}
        | {"addressType": "IPv4", "endpoints": [{"addresses": [node]}]},
    ]
    made = {"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1"} | one for one in objects]}
    kubectl("apply", "-f", crd, "-f", "-", body=made)
    kubectl("wait", "--for=jsonpath={.status.acceptedNames.kind}=ScheduledWorkflow", "-f", crd)
    with api.serving(node, 8888):
        yield api
    kubectl("delete", "-f", crd)
    kubectl("delete", "--wait=false", "--ignore-not-found", "-f", "-", body=made)


def test_the_chart_installs_and_a_run_and_a_schedule_are_made(kfp, folder, shapes):
    image, _, tag = os.environ["NODE_IMAGE"].partition(":")
    own_values = {f"{name}=…": f"{name}={value}" for name, value in KEYS.items() if name.endswith(("_ID", "_KEY"))}
    own_values |= {"-n team": f"-n {NAMESPACE}", "registry.example/kfvision": f"{image},image.tag={tag}"}
    own_values |= {"s3://bucket": folder, "https://s3.example": os.environ["AWS_ENDPOINT_URL"]}
    assert follow("docs/cluster.md", "helm install", own_values).count("\nok ") == 5

    data = upload(shapes, f"{folder}/photos")
    follow("README.md", "kfvision schedule", {"http://localhost:8080": kfp.address, "s3://bucket/photos": data})
    (run,), (schedule,) = kfp.runs, kfp.schedules
    (version,) = (one for one in kfp.versions if one["display_name"].startswith("kfvision-0-"))
    for made in (run, schedule):
        assert made["pipeline_version_reference"]["pipeline_version_id"] == version["pipeline_version_id"]
        assert made["runtime_config"]["parameters"]["data"] == data
    assert (schedule["mode"], schedule["trigger"]["cron_schedule"]["cron"]) == ("ENABLE", "0 0 2 * * *")
