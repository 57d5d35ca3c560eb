"""What is named within a minute, and how a run that ends early leaves no job."""

import gzip
import json
import subprocess
import time
from functools import partial

import pytest
from cluster.train_step import TrainStep

from helpers import SHARED_CRDS, wait_for
from kfvision.launch.kubernetes.api_server import Api
from kfvision.launch.kubernetes.doctor import check_job, diagnose
from kfvision.launch.kubernetes.site import Site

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


def test_a_train_job_ends_at_its_deadline_and_its_runtime_says_what_cannot_change(site, folder, shapes):
    site.install("training.kind=TrainJob,training.deadlineSeconds=3")
    step = TrainStep(site, shapes, folder, gpus_per_node=8)
    assert step.finish() == 1 and "the 3 s of the chart's training.deadlineSeconds" in step.workflow.log(step.pod)
    site.wait_until_no_job()
    for restarts in (7, 100):
        with pytest.raises(AssertionError, match="kubectl delete trainingruntime kfvision -n team"):
            site.install(f"training.maxPodRestarts={restarts}")
        site.kubectl("delete", "trainingruntime", "kfvision")
        site.install(f"training.maxPodRestarts={restarts}")


def test_a_suspended_pytorch_job_is_waited_for_beyond_the_start_timeout(site, folder, shapes):
    site.install("training.kind=PyTorchJob,training.startTimeoutSeconds=8")
    step = TrainStep(site, shapes, folder, gpus_per_node=8)
    (job,) = wait_for(site.jobs, 60)
    site.api.patch("PyTorchJob", job["metadata"]["name"], {"spec": {"runPolicy": {"suspend": True}}})
    step.said("is suspended, and waits for its queue")
    time.sleep(10)
    assert step.workflow.exit_status(step.pod) is None
    (policy,) = (one for one in site.api.call("GET", "NetworkPolicy")["items"] if "ownerReferences" in one["metadata"])
    assert policy["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]


@pytest.mark.parametrize("end", ["signal", "exit task", "terminated run", "deleted run"])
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
        step.workflow.run("cleanup", step.run.pod("cleanup", {}))
    if end == "terminated run":
        step.workflow.api.patch(
            "Workflow", step.workflow.object["metadata"]["name"], {"spec": {"activeDeadlineSeconds": 0}}
        )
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


def test_a_missing_crd_and_each_release_of_trainer_are_named(site):
    def established():  # `kubectl wait` fails on a CRD so new that its conditions are null
        status = json.loads(site.kubectl("get", "crd", "trainjobs.trainer.kubeflow.org", "-o", "json"))["status"]
        return any(one["type"] == "Established" and one["status"] == "True" for one in status.get("conditions") or [])

    def install_crd(folder):
        (file,) = (SHARED_CRDS / folder).glob("trainer.kubeflow.org_trainjobs.*")
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        site.kubectl("delete", "crd", "trainjobs.trainer.kubeflow.org", "--ignore-not-found")
        subprocess.run(["kubectl", "create", "-f", "-"], input=content, check=True)
        wait_for(established, 60)

    def doctor_says(text):
        ours = Site.read(Api(site.namespace, "pipeline-runner"))
        return text in diagnose("job", lambda: check_job(ours, 2, 1, 120)).message

    site.install("training.kind=TrainJob")
    site.kubectl("delete", "crd", "trainjobs.trainer.kubeflow.org")
    try:
        assert "no CRD trainjobs.trainer.kubeflow.org. Install" in first_step_says(site)
        for release, said in [
            ("2.0", "2.0 is too old. Upgrade"),
            ("2.1", "deleted, with Kubeflow Trainer 2.1"),
            ("2.2", "deleted, with Kubeflow Trainer 2.2"),
        ]:
            install_crd(f"older/trainer-v{release}")
            wait_for(partial(doctor_says, said), 30)
    finally:
        install_crd(".")
