"""What is named within a minute, and how a run that ends early leaves no job."""

import gzip
import json
import subprocess

import pytest

from cluster.train_step import TrainStep
from support import SHARED_CRDS, kfvision, wait_for

pytestmark = pytest.mark.cluster


def first_step_says(site, account="pipeline-runner", **values):
    run = site.new_run(account)
    pod = run.workflow.start("snapshot", run.pod("snapshot", {"recipe": "digits", "data": site.root, **values}))
    assert run.workflow.finish(pod, seconds=60) == 2 and "Traceback" not in run.workflow.log(pod)
    return run.workflow.log(pod)


def test_an_unschedulable_pod_is_named_and_given_up_and_not_tried_again(site, folder, shapes):
    site.install("training.startTimeoutSeconds=5")
    step = TrainStep(site, shapes, folder, gpus_per_node=8)
    assert "cannot be scheduled" in step.said("Insufficient nvidia.com/gpu", seconds=60)
    assert step.finish() == 1 and "0 of the 2 pods" in step.workflow.log(step.pod)
    site.wait_until_no_job()
    step.start(attempt=1)
    assert step.finish() == 1 and "Created" not in step.said("Insufficient nvidia.com/gpu")


@pytest.mark.parametrize("end", ["signal", "exit task", "deleted run"])
def test_a_run_that_ends_leaves_no_job(site, folder, shapes, end):
    site.install(
        "training.kind=PyTorchJob,worker.image=localhost/absent:1,worker.podTemplate.spec.containers[0].name=worker,"
        "worker.podTemplate.spec.containers[0].imagePullPolicy=Never"
    )
    step = TrainStep(site, shapes, folder)
    step.said("cannot pull localhost/absent:1", seconds=60)
    if end == "signal":
        (job,), eviction = site.jobs(), {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": step.pod}}
        path = f"/api/v1/namespaces/{site.namespace}/pods/{step.pod}/eviction"
        subprocess.run(["kubectl", "create", "--raw", path, "-f", "-"], input=json.dumps(eviction).encode(), check=True)
        step.workflow.signal(step.pod, "SIGTERM")
        site.kubectl("wait", "--for=delete", f"pod/{step.pod}", "--timeout=25s")  # before the kubelet would kill it
        step.start(attempt=1)
        step.said("Attached to")
        assert [one["metadata"]["uid"] for one in site.jobs()] == [job["metadata"]["uid"]]
        step.workflow.kill(step.pod, how="SIGTERM")
    else:
        step.workflow.kill(step.pod)
        assert len(site.jobs()) == 1
    if end == "exit task":
        step.workflow.run("cleanup", step.run.pod("cleanup", {}), retries=0)
    if end == "deleted run":
        step.workflow.delete()
    site.wait_until_no_job()


def test_missing_rights_keys_and_volumes_are_named_by_the_first_step(site):
    site.install("training.queue=mistyped")
    assert "no LocalQueue 'mistyped'" in first_step_says(site)
    said = first_step_says(site, "outsider")
    assert "team:outsider" in said and "rbac.serviceAccounts" in said
    site.install("training.kind=PyTorchJob", "s3.endpoint=http://10.96.0.1:1")
    site.kubectl("patch", "role", "kfvision", "--type=json", '-p=[{"op": "remove", "path": "/rules/5/verbs/0"}]')
    said = first_step_says(site, data="/photos")
    assert 'cannot create resource "pytorchjobs"' in said and "/photos is on no volume" in said
    assert "cannot be reached" in said and "s3.endpoint" in said
    site.kubectl("delete", "role", "kfvision")  # so that helm makes it anew


def test_a_missing_crd_and_an_old_trainer_are_named(site):
    def established():  # `kubectl wait` fails on a CRD so new that its conditions are null
        status = json.loads(site.kubectl("get", "crd", "trainjobs.trainer.kubeflow.org", "-o", "json"))["status"]
        return any(one["type"] == "Established" and one["status"] == "True" for one in status.get("conditions") or [])

    def install_crd(content):
        subprocess.run(["kubectl", "create", "-f", "-"], input=content, check=True)
        wait_for(established, 60)

    def doctor_says(text):
        return text in kfvision("doctor", "--namespace", site.namespace, "--as", "pipeline-runner", status=2).stdout

    site.install("training.kind=TrainJob")
    site.kubectl("delete", "crd", "trainjobs.trainer.kubeflow.org")
    try:
        assert "no CRD trainjobs.trainer.kubeflow.org. Install" in first_step_says(site)
        install_crd((SHARED_CRDS / "older/trainer-v2.1/trainer.kubeflow.org_trainjobs.yaml").read_bytes())
        wait_for(lambda: doctor_says("older than 2.2"), 30)
    finally:
        site.kubectl("delete", "crd", "trainjobs.trainer.kubeflow.org", "--ignore-not-found")
        install_crd(gzip.decompress((SHARED_CRDS / "trainer.kubeflow.org_trainjobs.yaml.gz").read_bytes()))
